#include <shardopt/detail/engine/state_dict.hpp>
#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"
#include "support/mirror_transport.hpp"
#include "support/queue_transport.hpp"

namespace test {
namespace {

TEST_CASE("a group, an optimizer and a lease that outlive run_ranks give errors, and do not wait") {
  const TwoUnits m;
  for (const Policies& policies : all_stages()) {
    std::optional<so::Group> kept;
    std::unique_ptr<TestOptimizer> opt;
    TestOptimizer::Lease lease;
    std::vector<TestOptimizer::Lease> others(2);
    run_ranks(2, [&](so::Group& group) {
      auto own = make_optimizer(policies, group, m.model);
      own->set_all(1);
      others[static_cast<std::size_t>(group.rank())] = own->forward(m.first);
      if (group.rank() == 0) kept = group, opt = std::move(own), lease = std::move(others[0]);
    });
    const auto check_ended = [](const auto& call) {
      check_error<so::GroupError>(call, {"run_ranks has returned"});
    };
    CHECK(lease->read_weight(m.a).values() == TwoUnits::all(1));
    check_ended([&] { lease->end(); });
    check_ended([&] { opt->step(); });
    check_ended([&] { opt->forward(m.second); });
    check_ended([&] { opt->master_weight(m.a); });
    check_ended([&] { kept->sum(1); });
  }
}

TEST_CASE("one rank has nobody to wait for, and goes on") {
  const TwoUnits m;
  std::unique_ptr<TestOptimizer> opt;
  run_ranks(1, [&](so::Group& group) { opt = make_optimizer({3}, group, m.model); });
  opt->set_all(1);
  opt->contribute(m.a, 1);
  CHECK(opt->step().applied);
}

/// One rank, alone.
struct Breakable final : MirrorTransport {
  using MirrorTransport::MirrorTransport;

  bool poll() override {
    if (std::exchange(is_broken, false)) throw std::runtime_error("the network broke");
    return true;
  }

  bool is_broken = false;
};

TEST_CASE("what goes wrong while a lease's destructor runs is thrown by the next call") {
  const TwoUnits m;
  auto transport = std::make_unique<Breakable>(1);
  bool& is_broken = transport->is_broken;
  const so::Group real = so::single_rank_group();
  so::Group group(std::make_shared<so::detail::ProcessGroup>(std::move(transport)),
                  real.connector());
  const auto opt = make_optimizer({2}, group, m.model);
  opt->set_all(1);
  auto lease = opt->backward(m.first);
  is_broken = true;
  lease.reset();
  check_error<so::GroupError>([&] { opt->step(); }, {"the network broke"});
}

TEST_CASE("state is freed once all ranks have ended its optimizer") {
  const TwoUnits m;
  run_over_queues(3, 2, [&](so::Group& group) {
    auto opt = make_optimizer({3}, group, m.model);
    const std::weak_ptr arena = opt->engine().state_dict().context.arenas().front();
    if (group.rank() != 2) opt.reset();
    group.barrier();
    CHECK_FALSE(arena.expired());
    group.barrier();
    opt.reset();
    group.barrier();
    CHECK(arena.expired());
  });
}

}  // namespace
}  // namespace test
