#pragma once

// The SIMD kernels that kernels/cpu compiles. Each picks the best instruction set at run time.

#include <concepts>

#include "shardopt/detail/extent.hpp"
#include "shardopt/detail/kernels/jobs.hpp"

namespace shardopt {
struct Adam;
}

namespace shardopt::detail::tuned {

void reduce(const ReduceJob& job, Extent tiles);
void add(const AddJob& job, Extent elements);

/// The rules that have a SIMD update. Any other runs on the portable one.
template <class Rule>
concept TunedRule = std::same_as<Rule, Adam>;

template <TunedRule Rule>
void update(const UpdateJob& job, Extent tiles);
template <>
void update<Adam>(const UpdateJob& job, Extent tiles);

}  // namespace shardopt::detail::tuned
