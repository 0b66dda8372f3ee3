#include <latch>
#include <shardopt/transport.hpp>
#include <thread>

#include "support/checks.hpp"
#include "support/queue_transport.hpp"
#include "support/script.hpp"

namespace test {
namespace {

TEST_CASE("a new transport gets the bits of threads, with one level of sums and with two") {
  for (const auto& [ranks, local, stage] :
       {std::tuple(1, 1, 1), {2, 0, 0}, {2, 2, 1}, {3, 3, 3}, {4, 2, 3}, {9, 3, 2}}) {
    const Policies policies{stage, so::DType::bf16};
    const Script script = ranks == 4 ? grouped_script(1, 2) : standard_script(ranks > 8 ? 1 : 2, 2);
    const Outcome expected = play(script, ranks, policies, cpu_machine());
    run_over_queues(ranks, local, [&](so::Group& group) {
      check_same_bits(
          play(script, *make_optimizer(policies, group, script.model, script.options), group),
          expected);
    });
  }
}

TEST_CASE("ranks on one machine use the transport only to find each other") {
  const Script script = standard_script(1, 2);
  const auto network = std::make_shared<Queues>();
  run_over_queues(
      3, 3,
      [&](so::Group& group) { play(script, *make_optimizer({3}, group, script.model), group); },
      network);
  CHECK(network->bytes < 16384);
}

TEST_CASE("it names a mismatch, an exception and a stall, though it has no code for them") {
  const TwoUnits m;
  for (const int local : {0, 3}) {
    run_over_queues(3, local, [&](so::Group& group) {
      const auto opt = make_optimizer({.stage = 2}, group, m.model);
      opt->set_all(1);
      check_error<so::GroupError>(
          [&] { opt->contribute(group.rank() == 1 ? m.b : m.a, 1), opt->step(); },
          {"rank 0 called backward(first)", "rank 1 called backward(second)"});
    });

    const auto throws = [](so::Group& group) {
      if (group.rank() == 1) throw std::out_of_range("bad label");
      check_error<so::GroupError>([&] { group.barrier(); },
                                  {"rank 1 called make_group() and then threw"});
    };
    CHECK_THROWS_AS(run_over_queues(3, local, throws), std::out_of_range);

    std::atomic<bool> timed_out = false;
    run_over_queues(2, local, [&](so::Group& group) {
      if (group.rank() == 1) return timed_out.wait(false);
      group.set_timeout(std::chrono::milliseconds(200));
      check_error<so::GroupError>([&] { group.barrier(); },
                                  {"timeout", "rank 1, which last made no call"});
      timed_out = true;
      timed_out.notify_one();
    });
  }
}

TEST_CASE("a rank that fails at once does not end the others' set-up") {
  for (int run = 0; run < 100; ++run) {
    std::atomic<int> connected = 0;
    run_over_queues(3, run % 2 * 3, [&](so::Group& group) {
      ++connected;
      group.process_group()->fail("bad config");
    });
    REQUIRE(connected == 3);
  }
}

TEST_CASE("a rank that fails and ends tells its cause to those that it exchanges tensors with") {
  const TwoUnits m;
  std::latch trained(3);
  std::latch told(1);
  run_over_queues(3, 0, [&](so::Group& group) {
    const auto opt = make_optimizer({.stage = 2}, group, m.model);
    opt->set_all(1);
    opt->contribute(m.a, 1);
    opt->step();
    opt->master_weight(m.a);
    trained.arrive_and_wait();
    if (group.rank() == 0) return told.wait();  // It would pass the cause on, but is busy.
    if (group.rank() == 1) return group.process_group()->fail("bad label");
    check_error<so::GroupError>([&] { opt->contribute(m.a, 1), opt->step(); }, {"bad label"});
    told.count_down();
  });
}

TEST_CASE("a rank that is cut off is blamed alone, though others could only answer through it") {
  const auto network = std::make_shared<Queues>();
  std::latch timed_out(4);
  std::latch connected(5);
  std::latch silenced(5);
  run_over_queues(
      5, 0,
      [&](so::Group& group) {
        connected.arrive_and_wait();
        group.set_timeout(std::chrono::seconds(1));
        if (group.rank() == 1) network->silence(1);
        silenced.arrive_and_wait();
        if (group.rank() != 1) {
          check_error<so::GroupError>([&] { group.barrier(); },
                                      {"s for rank 1, which did not answer"});
          timed_out.count_down();
        }
        timed_out.wait();
        network->unplug(1);
      },
      network);
}

TEST_CASE("making a group has the timeout too, and can be interrupted") {
  const auto start = [](const so::TransportOptions& options) {
    const auto network = std::make_shared<Queues>();
    so::make_group(std::make_shared<QueueTransport>(network, 0, 2), options);
  };
  check_error<so::GroupError>([&] { start({.timeout = std::chrono::milliseconds(100)}); },
                              {"timeout: rank 0 called make_group()", "rank 1"});
  CHECK_THROWS_AS(start({.while_waiting = [] { throw std::out_of_range("Ctrl-C"); }}),
                  std::out_of_range);
}

TEST_CASE("an error of the transport reaches all ranks") {
  const auto network = std::make_shared<Queues>();
  std::atomic<int> told = 0;
  run_over_queues(
      5, 0,
      [&](so::Group& group) {
        if (group.rank() != 3) {
          check_error<so::GroupError>([&] { group.barrier(); },
                                      {"rank 1 lost rank 3", "the cable is out"});
          ++told;
          return;
        }
        network->unplug(3);
        while (told < 4) std::this_thread::yield();
      },
      network);
}

TEST_CASE("a step's own max_grad_norm replaces the optimizer's") {
  const TwoUnits m;
  train({2, {}, revealing_options()}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(0);
    opt.contribute(m.a, 3);
    check_error([&] { opt.step({.max_grad_norm = 1 + group.rank()}); },
                {"max_grad_norm", "rank 1"});
    opt.step({.max_grad_norm = std::sqrt(700)});
    CHECK(last_gradient(opt, m.a).front() == doctest::Approx(1));
  });
}

}  // namespace
}  // namespace test
