// What NCCL and CUDA would otherwise do at their first use, in the midst of training.

#include <latch>

#include "nccl/machines.hpp"
#include "support/checks.hpp"
#include "support/simulator.hpp"

namespace test {
namespace {

TEST_CASE(
    "no kernel is loaded and no rank is connected after the constructor, which says what "
    "NCCL took" *
    doctest::skip(!simulated())) {
  const TwoUnits m;
  const int ranks = so::cuda::device_count();
  for (const so::Reduction reduction : {so::Reduction::exact, so::Reduction::native}) {
    const auto devices = nccl_machine().devices(ranks);
    run_ranks(ranks, [&](so::Group& threads) {
      const auto& device = devices[static_cast<std::size_t>(threads.rank())];
      so::cuda::Group group(threads, device->device(), {.peer_reads = false});
      const auto count = [&] {
        threads.barrier();
        const gpusim::Counts counts = threads.rank() == 0 ? take_counts() : gpusim::Counts();
        threads.barrier();
        return counts;
      };
      count();
      const so::Options options{.accumulation_steps = 2, .reduction = reduction};
      const auto opt = make_optimizer({1, so::DType::bf16}, group, m.model, options, device);
      const double taken = threads.sum(static_cast<double>(group.nccl_bytes()));
      const gpusim::Counts set_up = count();
      opt->set_all(1);
      opt->contribute(m.a, 1);
      opt->step({.weight = 1});
      const gpusim::Counts training = count();
      if (threads.rank() != 0) return;
      CHECK(set_up.nccl_connections >= 2 * ranks);
      CHECK(taken == static_cast<double>(set_up.nccl_connections * gpusim::connection_bytes));
      CHECK(training.nccl_connections == 0);
      CHECK(training.kernel_loads == 0);
    });
  }
}

TEST_CASE("each rank gets only its share of a weight from the host, and the rest by NCCL" *
          doctest::skip(!simulated())) {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  const std::array params = {model.add_param(unit, "trained", {4096}),
                             model.add_param(unit, "frozen", {4096}, {.frozen = true})};
  train({4, {2}, {}, nccl_machine()}, model, [&](TestOptimizer& opt, so::Group& group) {
    if (group.rank() == 0) take_counts();
    group.barrier();
    for (const so::ParamId param : params) opt.set_weight(param, noise(param.index(), 4096, 1));
    // Each element is checked on rank 0, lent by it, and stored by one rank.
    if (group.rank() == 0) CHECK(take_counts().host_copy_bytes == 3 * 2 * 4 * 4096);
    group.barrier();
    for (const so::ParamId param : params)
      CHECK(opt.weight(param) == noise(param.index(), 4096, 1));
  });
}

TEST_CASE("memory that one thread frees while another's NCCL call waits for it is freed later" *
          doctest::skip(!simulated())) {
  const TwoUnits m;
  std::latch launched(1);
  const auto devices = nccl_machine().devices(2);
  run_ranks(2, [&](so::Group& threads) {
    const auto& device = devices[static_cast<std::size_t>(threads.rank())];
    so::Group group = device->join(threads);
    const so::detail::gpu::OnDevice current(threads.rank());
    const auto opt = make_optimizer({2}, group, m.model, {}, device);
    opt->set_all(1);
    const std::int64_t before = so::detail::gpu::free_memory();
    auto other = make_optimizer({2, so::DType::bf16, Offload::cpu}, group, m.model, {}, device);
    std::optional copy = opt->untyped_engine()->snapshot({});
    if (group.rank() == 1) other.reset();
    if (group.rank() == 0) {
      take_counts();
      launched.wait();
      copy.reset();
      other.reset();
      CHECK(so::detail::gpu::free_memory() < before);
    }
    opt->contribute(m.a, 1);
    if (group.rank() == 1) launched.count_down();
    opt->step();
    if (group.rank() == 0) {
      CHECK(take_counts().possible_deadlocks == 0);
      CHECK(so::detail::gpu::free_memory() == before);
    }
    group.barrier();
  });
}

TEST_CASE("NCCL that is too old, or moves wrong data, is refused" * doctest::skip()) {
  check_error<so::DeviceError>(
      [] {
        train({2, {}, {}, nccl_machine()}, TwoUnits().model, [](TestOptimizer&, so::Group&) {});
      },
      {simulates("GPUSIM_NCCL_VERSION", "22304") ? "is 2.23, but must be 2.24"
                                                 : "NCCL_P2P_DISABLE=1"});
}

}  // namespace
}  // namespace test
