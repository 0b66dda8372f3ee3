// Turns weights into int8 blocks and back, with a warp for each block.

#include <cub/util_ptx.cuh>

#include "pack.cuh"
#include "shardopt/detail/device/cuda/launch.hpp"

namespace shardopt::detail::gpu {
namespace {

constexpr int run_threads = QuantizedBlock::run / pack_elements;

template <class T>
__global__ void __launch_bounds__(block_threads)
    quantize_kernel(const __grid_constant__ QuantizeJob job) {
  const std::int64_t at = (std::int64_t{blockIdx.x} * block_threads + threadIdx.x) * pack_elements;
  if (at >= job.count * block_elements) return;
  T* weights = static_cast<T*>(job.weights) + at;
  Code* codes = &job.blocks[at / block_elements].codes[at % block_elements];
  float& stored = job.blocks[at / block_elements].scales[at % block_elements / QuantizedBlock::run];
  const WideAccess access;
  if (job.decodes) {
    Pack pack = access.load(codes);
    const Exact scale(stored);
#pragma unroll
    for (Exact& value : pack.lane) value = dequantized(value, scale);
    return access.store(pack, weights);
  }
  Pack pack = access.load(weights);
  Exact peak(0);
#pragma unroll
  for (const Exact& value : pack.lane) peak = max(peak, finite_magnitude(value));
#pragma unroll
  for (int distance = run_threads / 2; distance > 0; distance /= 2)
    peak = max(peak, Exact(__shfl_xor_sync(~0U, peak.value, distance)));
  const Exact scale = peak / Exact(QuantizedBlock::levels);
  if (threadIdx.x % run_threads == 0) stored = scale.value;
#pragma unroll
  for (Exact& value : pack.lane) value = quantized(value, scale);
  access.store(pack, codes);
}

}  // namespace

cudaError_t launch_quantize(const QuantizeJob& job, cudaStream_t stream) {
  return launch(job.type == DType::fp16 ? quantize_kernel<float16> : quantize_kernel<bfloat16>,
                divide_up(job.count * block_elements, pass_elements), job, stream);
}

cudaError_t load_quantize_kernels() {
  return load(quantize_kernel<float16>, quantize_kernel<bfloat16>);
}

}  // namespace shardopt::detail::gpu
