#pragma once

// The trainer's own kernels. Weights and their gradients are bf16, and activations fp32.

#include <cuda_runtime_api.h>

#include <shardopt/numbers.hpp>

namespace spirals {

using Half = shardopt::bfloat16;

/// A layer of `rows` examples. Its weight is [inputs + 1, outputs], and the last row is the bias.
struct Layer {
  int rows;
  int inputs;
  int outputs;
  /// Whether the layer takes max(0, x) of its input first.
  bool rectifies;
};

void forward(const Layer& layer, const float* x, const Half* weight, float* y, cudaStream_t stream);

/// Overwrites `dweight` and `dx`.
void backward(const Layer& layer, const float* x, const Half* weight, const float* dy,
              Half* dweight, float* dx, cudaStream_t stream);

/// The gradient of half the mean squared error.
void loss_gradient(int rows, int outputs, const float* y, const float* target, float* dy,
                   cudaStream_t stream);

}  // namespace spirals
