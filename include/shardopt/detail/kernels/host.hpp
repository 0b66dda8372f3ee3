#pragma once

// Chooses the CPU kernels. The tuned ones are in the compiled library.

#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/detail/kernels/portable.hpp"
#include "shardopt/detail/kernels/tuned.hpp"

namespace shardopt::detail {

#ifdef SHARDOPT_COMPILED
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
