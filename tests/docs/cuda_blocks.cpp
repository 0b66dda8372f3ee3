// The block of cuda.md.

#include <algorithm>
#include <atomic>
#include <shardopt/cuda.hpp>
#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"

namespace test {
namespace {

TEST_CASE("a thread for each GPU takes a step") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  const so::ParamId param = model.add_param(unit, "weight", {1024});
  const auto stream_of = [](int) { return cudaStream_t{}; };
  std::atomic<int> trained = 0;
  const auto train = [&](so::DynamicOptimizer<so::Bf16>& opt) {
    opt.initialize(param, [](std::int64_t, std::span<float> all) { std::ranges::fill(all, 1.0F); });
    auto lease = opt.backward(unit);
    (void)lease.grad(param);
    lease.end();
    opt.step();
    // With a gradient of zeros, only the decay moves a weight.
    CHECK(1e5 * (1 - opt.master_weight(param).back()) == doctest::Approx(1).epsilon(1e-2));
    trained += opt.options().device.kind() == so::DeviceKind::cuda ? 1 : 0;
  };

  so::run_ranks(so::cuda::device_count(), [&](so::Group& threads) {
    so::Options options;
    options.device = so::cuda::device(threads.rank(), stream_of(threads.rank()));
    so::cuda::Group group(threads, options.device);
    so::Optimizer<so::Stage3, so::Bf16> opt(group, model, options);
    train(opt);
  });
  CHECK(trained > 1);
}

}  // namespace
}  // namespace test
