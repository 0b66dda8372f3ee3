#include <shardopt/detail/comm/network.hpp>
#include <shardopt/detail/device/cpu/cpu_context.hpp>

#include "mpi/world.hpp"
#include "support/little_job.hpp"

namespace test {
namespace {

/// With fp32 at stage 1, it takes `bytes` of the memory that other ranks read, and little else.
so::Model frozen_model(std::int64_t bytes) {
  so::Model model;
  model.add_param(model.add_unit("unit"), "frozen", {bytes / 4}, {.frozen = true});
  return model;
}

TEST_CASE("the memory is as planned, with staging only where messages are sent") {
  const TwoUnits m;
  const so::MemoryPlan threads = plan({.stage = 2}, m.model, {}, 2);
  for (const bool windows : {true, false}) {
    so::mpi::Group group(world(), {.shared_windows = windows});
    const so::MemoryPlan actual = make_optimizer({.stage = 2}, group, m.model)->memory();
    CHECK(actual ==
          plan({.stage = 2}, m.model, {}, 2,
               {.transport = so::TransportKind::mpi, .ranks_per_machine = windows ? 2 : 1}));
    // The other rank's slice: 700 fp32 elements, halved and padded to 512.
    CHECK(actual.device_bytes() - threads.device_bytes() == (windows ? 0 : 512 * 4));
  }
}

TEST_CASE("the windows of optimizers that have ended are given back") {
  constexpr std::int64_t bytes = 16 << 20;
  (void)world();
  const std::int64_t before = process_bytes("RssShmem:");
  const auto windows = [&] { return (process_bytes("RssShmem:") - before + bytes / 2) / bytes; };
  {
    so::mpi::Group group(world());
    for (int turn = 0; turn < 3; ++turn) {
      const auto opt = make_optimizer({}, group, frozen_model(bytes));
      opt->set_all(1);
      CHECK(windows() == 1);
    }
  }
  CHECK(windows() == 0);
}

TEST_CASE("memory stays flat over 100,000 steps") {
  for (const bool windows : {true, false}) {
    so::mpi::Group group(world(), {.shared_windows = windows});
    check_long_run<so::Stage3>(group, TwoUnits(), [](auto& /*opt*/) {});
  }
}

TEST_CASE("a shard that takes several messages is gathered, in a full run one past 2^31 bytes") {
  const std::int64_t shard = 4096 + (full_run() ? std::int64_t{1} << 31U  // It takes 9 GiB.
                                                : 2 * so::detail::Network::max_message_bytes);
  so::mpi::Group group(world(), {.shared_windows = false});
  so::detail::CpuContext cpu(1);
  const auto collectives =
      group.connector()->connect(so::detail::Call("test"), cpu, {2 * shard, 1});
  std::byte* whole = collectives->memory();
  std::fill_n(whole + (group.rank() * shard), shard, static_cast<std::byte>(group.rank() + 1));
  collectives->start(so::detail::AllGather{whole + (group.rank() * shard), whole, shard}, {});
  collectives->synchronize();
  CHECK(std::count(whole, whole + shard, std::byte{1}) == shard);
  CHECK(std::count(whole + shard, whole + (2 * shard), std::byte{2}) == shard);
  collectives->close();
}

}  // namespace
}  // namespace test
