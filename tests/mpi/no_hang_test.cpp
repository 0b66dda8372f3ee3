#include <unistd.h>

#include <csignal>
#include <thread>

#include "mpi/world.hpp"

namespace test {
namespace {

using namespace std::chrono_literals;
using RankBody = std::function<void(TestOptimizer&, so::Group&)>;

/// Runs `body` with a new group and optimizer, in each placement.
void in_each_placement(int stage, const so::Model& model, const RankBody& body,
                       const std::function<void(const std::function<void()>&)>& around) {
  for (const so::mpi::GroupOptions& placement : all_placements()) {
    INFO(to_string(placement), ", stage ", stage);
    const auto train = [&](so::Group& group) {
      const auto opt = make_optimizer({stage}, group, model, revealing_options());
      opt->set_all(1);
      body(*opt, group);
    };
    around([&] { so::mpi::run(world(), train, placement); });
  }
}

void check_succeeds(int stage, const so::Model& model, const RankBody& body) {
  in_each_placement(stage, model, body, [](const auto& job) { job(); });
}

/// Every rank must get the error from `body` or from the step after it, and from all later calls.
void check_all_ranks_fail(int stage, const so::Model& model, const RankBody& body,
                          std::initializer_list<std::string_view> parts) {
  const RankBody checked = [&](TestOptimizer& opt, so::Group& group) {
    check_error<so::GroupError>([&] { body(opt, group), opt.step(); }, parts);
    CHECK(opt.step_count() == 0);
    check_error<so::GroupError>([&] { group.barrier(); }, parts);
  };
  in_each_placement(stage, model, checked,
                    [&](const auto& job) { check_error<so::GroupError>(job, parts); });
}

TEST_CASE("an extra forward on one rank at stage 3 names both calls") {
  const TwoUnits m;
  const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
    for (int i = 0; i < (group.rank() == 1 ? 3 : 1); ++i) opt.forward(m.second)->end();
  };
  check_all_ranks_fail(3, m.model, body, {"rank 0 called step()", "rank 1 called forward(second)"});
}

TEST_CASE("different heads, of one size or not, are an error") {
  TwoUnits m;
  for (int turn = 0; turn < 2; ++turn) {
    const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
      opt.contribute(group.rank() == 1 ? m.b : m.a, 1);
    };
    for (const int stage : {2, 3}) {
      check_all_ranks_fail(stage, m.model, body,
                           {"rank 0 called backward(first)", "rank 1 called backward(second)"});
    }
    m.model.add_param(m.second, fmt::format("more{}", turn), {100'000});
  }
}

TEST_CASE("a collective call on rank 0 alone is an error") {
  const TwoUnits m;
  const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
    opt.contribute(m.a, 1);
    if (group.rank() == 0) opt.set_weight(m.b, TwoUnits::all(2));
  };
  check_all_ranks_fail(2, m.model, body, {"rank 0 called set_weight(b)", "rank 1 called step()"});
}

TEST_CASE("unused parameters and a rank with no data hold nobody up") {
  const TwoUnits m;
  for (const int stage : {1, 2, 3}) {
    check_succeeds(stage, m.model, [&](TestOptimizer& opt, so::Group& group) {
      for (const so::ParamId used : {m.a, m.b}) {
        for (const so::ParamId param : {m.b, m.a}) {
          const auto lease = opt.backward(m.model.unit(param));
          if (param == used && group.rank() == 1)
            lease->write_grad(param, TwoUnits::all(used == m.a ? 6 : 10));
        }
        CHECK(opt.step({.weight = group.rank() == 1 ? 2 : 0}).applied);
      }
      CHECK(last_gradient(opt, m.a) == TwoUnits::all(3));
      CHECK(last_gradient(opt, m.b) == TwoUnits::all(5));
    });
  }
}

TEST_CASE("a rank that returns early is named") {
  const TwoUnits m;
  const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
    for (int batch = 0; batch < (group.rank() == 0 ? 3 : 5); ++batch) {
      opt.contribute(m.a, 1);
      opt.step();
    }
  };
  for (const int stage : {1, 3}) {
    in_each_placement(stage, m.model, body, [](const auto& job) {
      check_error<so::GroupError>(job, {"rank 0 has returned", "rank 1 called"});
    });
  }
}

TEST_CASE(
    "an exception reaches the other ranks after the step that it followed, and before the next") {
  const TwoUnits m;
  const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
    opt.contribute(m.a, 1);
    CHECK_NOTHROW(opt.step());
    if (group.rank() == 1) throw std::out_of_range("bad label");
    CHECK_THROWS_AS((opt.contribute(m.a, 1), opt.step()), so::GroupError);
    CHECK(opt.step_count() == 1);
  };
  for (const int stage : {1, 3}) {
    in_each_placement(stage, m.model, body, [](const auto& job) {
      world_rank() == 1
          ? check_error<std::out_of_range>(job, {"bad label"})
          : check_error<so::GroupError>(job, {"rank 1 called step() and then threw: bad label"});
    });
  }
}

TEST_CASE("so does one that unwinds a bare group") {
  const auto job = [] {
    so::mpi::Group group(world());
    group.barrier();
    if (group.rank() == 1) throw std::out_of_range("bad label");
    group.sum(1);
  };
  world_rank() == 1 ? check_error<std::out_of_range>(job, {"bad label"})
                    : check_error<so::GroupError>(job, {"rank 1 called barrier() and then threw"});
}

TEST_CASE("a stopped process is named at the timeout") {
  const TwoUnits m;
  int stopped = getpid();
  MPI_Bcast(&stopped, 1, MPI_INT, 1, world());
  const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
    group.barrier();
    if (group.rank() == 1) std::raise(SIGSTOP);  // Once continued, it is too late for the step.
    group.set_timeout(group.rank() == 0 ? 2s : 60s);
    try {
      opt.step();
    } catch (const so::GroupError&) {
      if (group.rank() == 0) kill(stopped, SIGCONT);
      throw;
    }
  };
  const std::initializer_list<std::string_view> parts = {
      "timeout: rank 0 called step() and waited 2 s for rank 1, which did not answer",
      "every rank called barrier()"};
  check_error<so::GroupError>(
      [&] {
        so::mpi::run(world(), [&](so::Group& group) {
          body(*make_optimizer({.stage = 2}, group, m.model), group);
        });
      },
      parts);
}

TEST_CASE("a rank may run far ahead of the others") {
  const TwoUnits m;
  check_succeeds(3, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.forward(m.first)->end();
    if (group.rank() == 1) std::this_thread::sleep_for(100ms);
    for (int i = 0; i < 600; ++i) opt.forward(m.first)->end();
    CHECK(opt.step().applied);
  });
}

TEST_CASE("ranks that build different optimizers or groups are told the difference") {
  const TwoUnits m;
  TwoUnits larger;
  larger.model.add_param(larger.second, "extra", {2, 3});
  const bool odd = world_rank() == 1;
  so::mpi::run(world(), [&](so::Group& group) {
    check_error([&] { make_optimizer({}, group, odd ? larger.model : m.model); },
                {"rank 1 has 'extra' [2, 3]"});
    check_error([&] { make_optimizer({}, group, m.model, {.max_grad_norm = odd ? 0.5 : 1}); },
                {"rank 0 has max_grad_norm = 1", "rank 1 has max_grad_norm = 0.5"});
    CHECK(make_optimizer({}, group, m.model)->step().applied);
  });
  check_error<so::GroupError>([&] { so::mpi::Group(world(), {.shared_windows = !odd}); },
                              {"rank 0 called mpi::Group(ranks_per_window 0)",
                               "rank 1 called mpi::Group(ranks_per_window 1)"});
}

}  // namespace
}  // namespace test
