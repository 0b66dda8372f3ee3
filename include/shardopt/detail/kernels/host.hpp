#pragma once

// Chooses the CPU kernels. The CMake target defines SHARDOPT_TUNED_KERNELS and links them.

#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/detail/kernels/portable.hpp"
#include "shardopt/detail/kernels/tuned.hpp"

namespace shardopt::detail {

#ifdef SHARDOPT_TUNED_KERNELS
namespace host_kernels = tuned;
#else
namespace host_kernels = portable;
#endif

template <class Rule>
UpdateKernel update_kernel() {
  if constexpr (tuned::TunedRule<Rule>) {
    return {Rule::name, host_kernels::update<Rule>};
  } else {
    return {Rule::name, portable::update<Rule>};
  }
}

}  // namespace shardopt::detail
