#pragma once

// The SIMD kernels that kernels/cpu compiles. Each picks the best instruction set at run time.

#include <cstddef>
#include <cstdint>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/detail/ops/matrix_jobs.hpp"
#include "shardopt/detail/ops/quantize.hpp"
#include "shardopt/detail/ops/scalar.hpp"

namespace shardopt::detail {
namespace simd {

void reduce(const ReduceJob& job, Range tiles);
void add(const AddJob& job, Range elements);
void quantize(const QuantizeJob& job, Range blocks);
/// Writes past the cache: for what would not fit in it.
void copy(std::byte* target, const std::byte* source, std::int64_t bytes);
/// Unlike the others, its bits depend on the instruction set.
void multiply(const ProductJob& job, Range rows, Range columns);

/// For the library's own rules.
template <class Rule>
void update(const UpdateJob& job, Range tiles);

}  // namespace simd

#ifdef SHARDOPT_COMPILED
namespace cpu_kernels = simd;
#else
namespace cpu_kernels = scalar;
#endif

}  // namespace shardopt::detail
