#pragma once

// The kernels that kernels/cuda compiles. Each call enqueues one launch on the current device.

#include <cuda_runtime_api.h>

#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/detail/ops/matrix_jobs.hpp"
#include "shardopt/detail/ops/quantize.hpp"

namespace shardopt::detail::gpu {

/// If the job has no reports, each tile's sum of squares goes to `squares`. It launches at most
/// `max_blocks` blocks, and so takes at most as many multiprocessors, unless that is 0.
[[nodiscard]] cudaError_t launch_reduce(const ReduceJob& job, double* squares, cudaStream_t stream,
                                        int max_blocks = 0);

[[nodiscard]] cudaError_t launch_add(const AddJob& job, cudaStream_t stream);
[[nodiscard]] cudaError_t launch_quantize(const QuantizeJob& job, cudaStream_t stream);
[[nodiscard]] cudaError_t launch_normalize(const NormalizeJob& job, cudaStream_t stream);

// CUDA loads a kernel at its first launch, and may wait for the GPU to be idle. That can be never,
// while an NCCL kernel waits for this thread. These load all kernels onto the current GPU now.
[[nodiscard]] cudaError_t load_reduce_kernels();
[[nodiscard]] cudaError_t load_add_kernels();
[[nodiscard]] cudaError_t load_quantize_kernels();
[[nodiscard]] cudaError_t load_normalize_kernel();

/// Fills the tables of kernels of the library's own rules.
void register_update_kernels();

/// For those rules. If the job has no settings, all its tiles use `only`.
template <class Rule>
[[nodiscard]] cudaError_t launch_update(const UpdateJob& job, const ParamSetting<Rule>& only,
                                        cudaStream_t stream);

}  // namespace shardopt::detail::gpu
