#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/utils/clip_grad.h>

#include <shardopt/shardopt.hpp>

#include "libtorch/checks.hpp"
#include "libtorch/network.hpp"

namespace test {
namespace {

using so::libtorch::describe;
using so::libtorch::ShardedModule;

TEST_CASE("in bf16, running statistics follow the data, and frozen weights come back unrounded") {
  run_ranks(2, [&](so::Group& group) {
    nn::BatchNorm1d norm(nn::BatchNorm1dOptions(4).momentum(0.01));
    nn::Linear frozen(4, 4);
    const Tensor given = noise_tensor(1, {4, 4});
    frozen->weight.set_requires_grad(false).copy_(given);
    frozen->register_parameter("codes", torch::full({3}, -7, torch::kInt8), false);
    nn::Sequential net(norm, frozen);
    so::Optimizer<so::Stage3, so::Bf16> opt(group, describe(*net));
    ShardedModule sharded(opt, *net);
    const torch::NoGradGuard no_grad;
    for (int step = 0; step < 300; ++step)
      call(net, torch::full({2, 4}, 10, sharded.tensor_options()));
    CHECK(norm->running_mean[0].item<double>() ==
          doctest::Approx(10 * (1 - std::pow(0.99, 300))).epsilon(1e-4));
    sharded.restore_module();
    CHECK(frozen->weight.equal(given));
    CHECK(frozen->named_parameters()["codes"].equal(torch::full({3}, -7, torch::kInt8)));
  });
}

TEST_CASE_TEMPLATE("LibTorch's clipping is refused, and ours gives its norm and its gradient",
                   Stage, so::Stage0, so::Stage3) {
  const auto make = [] {
    nn::Linear layer(nn::LinearOptions(30, 20).bias(false));
    layer->weight.detach().copy_(noise_tensor(1, {20, 30}));
    return layer;
  };
  const auto loss = [](nn::Linear& layer, int rank) {
    return call(layer, noise_tensor(mix(rank), {2, 30})).square().sum();
  };
  nn::Linear plain = make();
  ((loss(plain, 0) + loss(plain, 1)) / 2).backward();
  const double norm = nn::utils::clip_grad_norm_(plain->parameters(), 0.5);

  run_ranks(2, [&](so::Group& group) {
    nn::Linear layer = make();
    so::Optimizer<Stage> opt(group, describe(*layer), revealing_options());
    ShardedModule sharded(opt, *layer);
    sharded.backward(loss(layer, group.rank()));
    check_error<c10::Error>([&] { nn::utils::clip_grad_norm_(layer->parameters(), 0.5); },
                            {"gradient of 'weight'", "max_grad_norm"});
    CHECK(sharded.clip_grad_norm(0.5) == doctest::Approx(norm));
    opt.step();
    CHECK(torch::tensor(opt.moment(opt.model().param("weight"), "exp_avg"))
              .allclose(plain->weight.grad().flatten(), 1e-5, 1e-7));
  });
}

}  // namespace
}  // namespace test
