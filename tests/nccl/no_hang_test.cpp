#include <latch>

#include "nccl/machines.hpp"
#include "support/checks.hpp"
#include "support/simulator.hpp"

namespace test {
namespace {

using namespace std::chrono_literals;

TEST_SUITE_BEGIN("two GPUs" * doctest::skip(so::cuda::device_count() < 2));

TEST_CASE("a mismatch over NCCL names both calls, at once") {
  const TwoUnits m;
  train({2, {.stage = 3}, {}, nccl_machine()}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    check_error<so::GroupError>(
        [&] {
          if (group.rank() == 1) opt.forward(m.second)->end();
          opt.step();
        },
        {"rank 0 called step()", "rank 1 called forward(second)"});
    opt.device().finish();
  });
}

TEST_CASE("no lease opens on the parts of two different tensors") {
  const TwoUnits m;
  for (const Machine& machine : {nccl_machine(), borrowed_machine(true)}) {
    train({2, {.stage = 3}, {}, machine}, m.model, [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(1);
      check_error<so::GroupError>(
          [&] { opt.forward(group.rank() == 0 ? m.first : m.second); },
          {"rank 0 called forward(first)", "rank 1 called forward(second)"});
    });
  }
}

TEST_CASE("an exception or an early return ends the other ranks' NCCL calls") {
  const TwoUnits m;
  const auto run = [&](bool throws) {
    train({2, {.stage = 2}, {}, nccl_machine()}, m.model,
          [&](TestOptimizer& opt, so::Group& group) {
            opt.set_all(1);
            if (group.rank() == 1 && throws) throw std::out_of_range("bad label");
            if (group.rank() == 1) return;
            opt.contribute(m.a, 1);
            opt.step();
          });
  };
  CHECK_THROWS_WITH_AS(run(true), "bad label", std::out_of_range);
  check_error<so::GroupError>([&] { run(false); },
                              {"rank 1 called ~Group()", "rank 0 called backward(first)"});
}

TEST_CASE("an exception ends the calls of every team" *
          doctest::skip(so::cuda::device_count() < 4)) {
  const TwoUnits m;
  const auto body = [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    if (group.rank() == 3) throw std::out_of_range("bad label");
    check_error<so::GroupError>([&] { opt.contribute(m.a, 1), opt.step(); },
                                {"rank 3", "bad label"});
  };
  CHECK_THROWS_AS(train({4, {3}, {.shard_size = 2}, nccl_machine()}, m.model, body),
                  std::out_of_range);
}

TEST_CASE("a stalled call is aborted, even if the trainer waits in a sync of its own") {
  const TwoUnits m;
  std::latch timed_out(1);
  train({2, {.stage = 3}, {}, nccl_machine()}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    if (group.rank() == 1) return timed_out.wait();
    group.set_timeout(500ms);
    check_error<so::GroupError>(
        [&] {
          opt.weight(m.a);
          opt.step();
        },
        {"timeout: rank 0", "0.5 s", "rank 1"});
    timed_out.count_down();
  });
}

TEST_CASE("so is one whose peer has thrown, or whose network has failed, and with no timeout") {
  const TwoUnits m;
  for (const bool throws : simulated() ? std::vector{true, false} : std::vector{true}) {
    std::latch launched(1);
    std::latch ended(1);
    const auto body = [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(1);
      group.set_timeout(std::chrono::hours(1));
      if (group.rank() == 1) {
        launched.wait();
        if (throws) throw std::out_of_range("bad label");
        SIMULATOR_CALL(gpusim_cut_network)(0, true);
        return ended.wait();
      }
      // The last lease needs the buffer of the first, which NCCL holds.
      for (int turn = 0; turn < 4; ++turn) opt.contribute(m.a, 1);
      launched.count_down();
      opt.device().finish();
    };
    const auto job = [&] {
      train({2, {.stage = 2}, {}, nccl_machine()}, m.model,
            [&](TestOptimizer& opt, so::Group& group) {
              if (group.rank() == 1) return body(opt, group);
              check_error<so::GroupError>(
                  [&] { body(opt, group), opt.step(); },
                  {throws ? "then threw: bad label" : "NCCL then failed: remote"});
              ended.count_down();
            });
    };
    throws ? check_error<std::out_of_range>(job, {"bad label"}) : job();
    if (!throws) SIMULATOR_CALL(gpusim_cut_network)(0, false);
  }
}

TEST_CASE("the watchdog leaves the trainer's capture of a CUDA graph alone") {
  const TwoUnits m;
  std::latch captured(1);
  train({2, {.stage = 2}, {}, nccl_machine()}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    namespace gpu = so::detail::gpu;
    opt.set_all(1);
    opt.weight(m.a);
    if (group.rank() == 1) captured.wait();
    opt.contribute(m.a, 1);
    if (group.rank() == 0) {
      const gpu::OnDevice current(0);
      const gpu::OwnedStream stream = gpu::make_stream(false);
      CHECK(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal) == cudaSuccess);
      std::this_thread::sleep_for(350ms);  // The watchdog looks at the pending call meanwhile.
      cudaGraph_t graph = nullptr;
      CHECK(cudaStreamEndCapture(stream.get(), &graph) == cudaSuccess);
      captured.count_down();
    }
    CHECK(opt.step().applied);
  });
}

TEST_CASE("over a borrowed communicator, different leases are named") {
  const TwoUnits m;
  train({2, {.stage = 2}, {}, borrowed_machine(true)}, m.model,
        [&](TestOptimizer& opt, so::Group& group) {
          opt.set_all(1);
          check_error<so::GroupError>(
              [&] { opt.contribute(group.rank() == 0 ? m.a : m.b, 1), opt.step(); },
              {"rank 0 called backward(first)", "rank 1 called backward(second)"});
          CHECK(opt.step_count() == 0);
        });
}

TEST_CASE("over a borrowed communicator, different calls are named") {
  const TwoUnits m;
  train({2, {.stage = 2}, {}, borrowed_machine(true)}, m.model,
        [&](TestOptimizer& opt, so::Group& group) {
          opt.set_all(1);
          CHECK(group.sum(group.rank() + 1) == 3);
          check_error<so::GroupError>(
              [&] { group.rank() == 0 ? void(opt.master_weight(m.a)) : void(opt.step()); },
              {"rank 0 called master_weight(a)", "rank 1 called step()"});
        });
}

TEST_CASE("over a borrowed communicator, a stall ends at the timeout with the local call") {
  const TwoUnits m;
  std::latch timed_out(1);
  train({2, {.stage = 1}, {}, borrowed_machine(true)}, m.model,
        [&](TestOptimizer& opt, so::Group& group) {
          opt.set_all(1);
          if (group.rank() == 1) timed_out.wait();
          group.set_timeout(500ms);
          check_error<so::GroupError>(
              [&] { opt.step(); }, {fmt::format("timeout: rank {} called step()", group.rank())});
          if (group.rank() == 0) timed_out.count_down();
        });
}

TEST_SUITE_END();

}  // namespace
}  // namespace test
