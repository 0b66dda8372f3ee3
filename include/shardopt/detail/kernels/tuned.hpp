#pragma once

// The SIMD kernels that kernels/cpu compiles. Each picks the best instruction set at run time.

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "shardopt/detail/extent.hpp"
#include "shardopt/detail/kernels/jobs.hpp"

namespace shardopt {
struct Adam;
struct Adam8bit;
}  // namespace shardopt

namespace shardopt::detail::tuned {

void reduce(const ReduceJob& job, Extent tiles);
void add(const AddJob& job, Extent elements);
/// Writes past the cache: for what would not fit in it.
void copy(std::byte* target, const std::byte* source, std::int64_t bytes);

/// The rules that have a SIMD update. Any other runs on the portable one.
template <class Rule>
concept TunedRule = std::same_as<Rule, Adam> || std::same_as<Rule, Adam8bit>;

/// Unconstrained, because clang 18 puts a constraint into the symbol and g++ 12 does not.
template <class Rule>
void update(const UpdateJob& job, Extent tiles);
template <>
void update<Adam>(const UpdateJob& job, Extent tiles);
template <>
void update<Adam8bit>(const UpdateJob& job, Extent tiles);

}  // namespace shardopt::detail::tuned
