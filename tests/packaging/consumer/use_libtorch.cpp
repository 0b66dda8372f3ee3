#include <torch/nn/modules/linear.h>

#include <cstdio>
#include <shardopt/interop/libtorch.hpp>
#include <shardopt/shardopt.hpp>

int main() try {
  namespace so = shardopt;
  so::Group group = so::single_rank_group();
  torch::nn::Linear layer(3, 1);
  so::Optimizer<so::Stage3> opt(group, so::libtorch::describe(*layer));
  so::libtorch::ShardedModule sharded(opt, *layer);
  sharded.backward(so::libtorch::call(layer, torch::ones({3})).sum());
  return opt.step().grad_norm == 2 ? 0 : 1;  // Four gradients of 1.
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
