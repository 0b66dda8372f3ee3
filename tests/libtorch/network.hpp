#pragma once

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <memory>
#include <shardopt/interop/libtorch.hpp>
#include <utility>

#include "support/script.hpp"

namespace test {

namespace nn = torch::nn;
using so::libtorch::call;
using torch::Tensor;

inline Tensor noise_tensor(std::uint64_t seed, torch::IntArrayRef sizes) {
  return torch::tensor(noise(seed, c10::multiply_integers(sizes))).view(sizes);
}

/// Two inputs and two outputs.
struct Fork : nn::Module {
  nn::Linear left = register_module("left", nn::Linear(24, 24));
  nn::Linear right = register_module("right", nn::Linear(24, 24));

  std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& y) {
    return {torch::tanh(left(x) + y), right(y) * x};
  }
};

/// Every awkward use of a module at once.
struct Network : nn::Module {
  nn::Embedding embed = register_module("embed", nn::Embedding(30, 24));
  nn::Linear frozen = register_module("frozen", nn::Linear(24, 24));
  std::shared_ptr<Fork> fork = register_module("fork", std::make_shared<Fork>());
  nn::Linear twice = register_module("twice", nn::Linear(24, 24));
  nn::Linear sometimes = register_module("sometimes", nn::Linear(24, 24));
  nn::Linear never = register_module("never", nn::Linear(24, 24));
  nn::Linear head = register_module("head", nn::Linear(nn::LinearOptions(24, 30).bias(false)));

  static so::libtorch::DescribeOptions units() { return {.units = {"*"}}; }

  /// To LibTorch's own optimizers, the head is tied only if it is not called.
  bool calls_head = true;

  explicit Network(std::uint64_t seed) {
    head->weight.set_data(embed->weight);
    for (const Tensor& param : parameters())
      param.detach().copy_(noise_tensor(++seed, param.sizes()) / 4);
    for (const Tensor& param : frozen->parameters()) param.set_requires_grad(false);
  }

  Tensor forward(const Tensor& tokens, bool with_branch) {
    const Tensor x = call(embed, tokens);
    const auto [a, b] = call(fork, call(frozen, x), x);
    const Tensor branch = call(sometimes, b);
    Tensor y = call(twice, torch::tanh(call(twice, a))) + x;
    if (with_branch) y = y + branch;
    return calls_head ? call(head, y) : torch::linear(y, embed->weight);
  }
};

/// The branch is used by no rank in every third step, and in the others by rank 0 alone.
inline Tensor loss_of(const std::shared_ptr<Network>& network, int step, int micro, int rank) {
  const Tensor tokens = (noise_tensor(mix(step, micro, rank), {9}).abs() * 29).to(torch::kInt64);
  const Tensor logits = call(network, tokens.slice(0, 0, 8), rank == 0 && step % 3 != 1);
  return torch::cross_entropy_loss(logits.to(torch::kFloat32), tokens.slice(0, 1));
}

}  // namespace test
