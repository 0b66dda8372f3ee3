#include <cuda_bf16.h>

#include "kernels.hpp"

namespace spirals {
namespace {

constexpr int threads = 128;

// shardopt's 16-bit types have CUDA's layout.
using Bf16 = __nv_bfloat16;

unsigned blocks(int count) { return static_cast<unsigned>((count + threads - 1) / threads); }

__device__ int index() { return static_cast<int>((blockIdx.x * blockDim.x) + threadIdx.x); }

__device__ float input(const Layer& layer, const float* x, int row, int column) {
  if (column == layer.inputs) return 1;
  const float value = x[(row * layer.inputs) + column];
  return layer.rectifies && value < 0 ? 0 : value;
}

__global__ void forward_kernel(Layer layer, const float* x, const Bf16* weight, float* y) {
  const int row = index() / layer.outputs;
  const int column = index() % layer.outputs;
  if (row >= layer.rows) return;
  float sum = 0;
  for (int k = 0; k <= layer.inputs; ++k) {
    sum =
        fmaf(input(layer, x, row, k), __bfloat162float(weight[(k * layer.outputs) + column]), sum);
  }
  y[index()] = sum;
}

__global__ void weight_gradient_kernel(Layer layer, const float* x, const float* dy,
                                       Bf16* dweight) {
  const int k = index() / layer.outputs;
  const int column = index() % layer.outputs;
  if (k > layer.inputs) return;
  float sum = 0;
  for (int row = 0; row < layer.rows; ++row) {
    sum = fmaf(input(layer, x, row, k), dy[(row * layer.outputs) + column], sum);
  }
  dweight[index()] = __float2bfloat16_rn(sum);
}

__global__ void input_gradient_kernel(Layer layer, const float* x, const Bf16* weight,
                                      const float* dy, float* dx) {
  const int row = index() / layer.inputs;
  const int k = index() % layer.inputs;
  if (row >= layer.rows) return;
  float sum = 0;
  for (int column = 0; column < layer.outputs; ++column) {
    sum = fmaf(dy[(row * layer.outputs) + column],
               __bfloat162float(weight[(k * layer.outputs) + column]), sum);
  }
  dx[index()] = layer.rectifies && x[index()] < 0 ? 0 : sum;
}

__global__ void loss_gradient_kernel(int count, float rows, const float* y, const float* target,
                                     float* dy) {
  if (index() < count) dy[index()] = __fsub_rn(y[index()], target[index()]) / rows;
}

}  // namespace

void forward(const Layer& layer, const float* x, const Half* weight, float* y,
             cudaStream_t stream) {
  forward_kernel<<<blocks(layer.rows * layer.outputs), threads, 0, stream>>>(
      layer, x, reinterpret_cast<const Bf16*>(weight), y);
}

void backward(const Layer& layer, const float* x, const Half* weight, const float* dy,
              Half* dweight, float* dx, cudaStream_t stream) {
  weight_gradient_kernel<<<blocks((layer.inputs + 1) * layer.outputs), threads, 0, stream>>>(
      layer, x, dy, reinterpret_cast<Bf16*>(dweight));
  input_gradient_kernel<<<blocks(layer.rows * layer.inputs), threads, 0, stream>>>(
      layer, x, reinterpret_cast<const Bf16*>(weight), dy, dx);
}

void loss_gradient(int rows, int outputs, const float* y, const float* target, float* dy,
                   cudaStream_t stream) {
  loss_gradient_kernel<<<blocks(rows * outputs), threads, 0, stream>>>(
      rows * outputs, static_cast<float>(rows), y, target, dy);
}

}  // namespace spirals
