#pragma once

#include <fmt/core.h>

#include <array>
#include <random>
#include <shardopt/cuda.hpp>
#include <vector>

#include "data.hpp"
#include "flags.hpp"
#include "kernels.hpp"
#include "workspace.hpp"

namespace spirals {

namespace so = shardopt;

inline constexpr int width = 32;
inline constexpr std::array<Layer, 3> layers = {{{batch_rows, 2, width, false},
                                                 {batch_rows, width, width, true},
                                                 {batch_rows, width, arms, true}}};

/// A unit, and one parameter, per layer.
inline so::Model describe_model() {
  so::Model model;
  for (const Layer& layer : layers) {
    const std::string name = fmt::format("layer{}", model.units().size());
    model.add_param(model.add_unit(name), name + ".weight", {layer.inputs + 1, layer.outputs});
  }
  return model;
}

/// Leases begin and end in order on the workspace's stream, so the passes only enqueue.
template <class Optimizer>
class Network {
 public:
  Network(Optimizer& opt, Workspace& gpu)
      : opt_(opt), gpu_(gpu), targets_(gpu.floats(batch_rows * arms)) {
    for (float*& array : x_) array = gpu.floats(batch_rows * width);
    for (float*& array : dx_) array = gpu.floats(batch_rows * width);
  }

  void forward_pass(const Batch& batch) {
    gpu_.upload(x_.front(), batch.points);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const auto lease = opt_.forward(opt_.model().units()[i]);
      forward(layers[i], x_[i], lease.weight(opt_.model().params()[i]).data(), x_[i + 1],
              gpu_.stream());
    }
  }

  void backward_pass(const Batch& batch) {
    gpu_.upload(targets_, batch.targets);
    loss_gradient(batch_rows, arms, x_.back(), targets_, dx_.back(), gpu_.stream());
    for (std::size_t i = layers.size(); i-- > 0;) {
      const auto lease = opt_.backward(opt_.model().units()[i], {.last = true});
      const so::ParamId weight = opt_.model().params()[i];
      backward(layers[i], x_[i], lease.weight(weight).data(), dx_[i + 1],
               lease.grad(weight, so::overwrite).data(), dx_[i], gpu_.stream());
    }
  }

  [[nodiscard]] double accuracy(const Batch& batch) const {
    std::vector<float> outputs(batch.targets.size());
    gpu_.download(outputs, x_.back());
    return batch.accuracy(outputs);
  }

 private:
  Optimizer& opt_;
  Workspace& gpu_;
  float* targets_;
  // Each layer's input, and last the network's output.
  std::array<float*, layers.size() + 1> x_{};
  std::array<float*, layers.size() + 1> dx_{};
};

/// One rank's whole run. Threads share GPUs if there are too few; processes need one each.
template <class Optimizer>
void train(const Flags& flags, const so::Model& model, so::Group& host, int local_rank) {
  const int index = local_rank % so::cuda::device_count();
  Workspace gpu(index);
  so::Options options;
  options.device = so::cuda::device(index, gpu.stream());
  options.adam.lr = 0.03;
  options.schedule = so::schedule::cosine(0, flags.steps);
  options.max_grad_norm = 1;
  so::cuda::Group group(host, options.device, {.peer_reads = !flags.nccl});
  Optimizer opt(group, model, options);
  if (group.rank() == 0) fmt::print("{}\n", to_string(opt.memory()));

  std::mt19937 random(static_cast<unsigned>(group.rank()));
  for (const so::ParamId param : model.params()) {
    std::normal_distribution<float> normal(
        0, 1 / std::sqrt(static_cast<float>(model.shape(param)[0])));
    opt.initialize(param, [&](std::int64_t /*first*/, std::span<float> values) {
      for (float& value : values) value = normal(random);
    });
  }

  Network network(opt, gpu);
  for (int step = 1; step <= flags.steps; ++step) {
    const Batch batch(random);
    network.forward_pass(batch);
    network.backward_pass(batch);
    const so::StepResult result = opt.step();
    if (group.rank() == 0 && (step % 25 == 0 || step == flags.steps)) {
      fmt::print("step {:4}  gradient norm {}\n", step, result.grad_norm);
    }
  }

  constexpr int test_batches = 8;
  double accuracy = 0;
  for (int i = 0; i < test_batches; ++i) {
    const Batch batch(random);
    network.forward_pass(batch);
    accuracy += network.accuracy(batch) / test_batches;
  }
  accuracy = group.sum(accuracy) / group.size();
  if (group.rank() == 0) fmt::print("accuracy {:.1f}% on new points\n", 100 * accuracy);
}

}  // namespace spirals
