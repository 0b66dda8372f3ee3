#include <latch>
#include <thread>

#include "support/checks.hpp"

namespace test {
namespace {

using namespace std::chrono_literals;
using RankBody = std::function<void(TestOptimizer&, so::Group&)>;

/// Every rank must get the error from `body` or from the step after it.
void check_all_ranks_fail(const Job& job, const so::Model& model, const RankBody& body,
                          std::initializer_list<std::string_view> parts) {
  train(job, model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    group.barrier();
    check_error<so::GroupError>(
        [&] {
          body(opt, group);
          opt.step();
        },
        parts);
    CHECK(opt.step_count() == 0);
    check_error<so::GroupError>([&] { opt.forward(model.units()[0]); }, parts);
    check_error<so::GroupError>([&] { group.barrier(); }, parts);
  });
}

TEST_CASE("an extra forward on one rank at stage 3 names both calls") {
  const TwoUnits m;
  check_all_ranks_fail({2, {.stage = 3}}, m.model,
                       [&](TestOptimizer& opt, so::Group& group) {
                         for (int i = 0; i < (group.rank() == 0 ? 1 : 3); ++i)
                           opt.forward(m.second)->end();
                       },
                       {"rank 0 called step()", "rank 1 called forward(second)"});
}

TEST_CASE("different heads of one shape at stage 2 are an error, not a mixed sum") {
  const TwoUnits m;
  check_all_ranks_fail({3, {.stage = 2}}, m.model,
                       [&](TestOptimizer& opt, so::Group& group) {
                         opt.contribute(group.rank() == 2 ? m.b : m.a, 1);
                       },
                       {"called backward(first)", "rank 2 called backward(second)"});
}

TEST_CASE("leases that end in different orders are an error") {
  const TwoUnits m;
  check_all_ranks_fail(
      {2, {.stage = 2}}, m.model,
      [&](TestOptimizer& opt, so::Group& group) {
        const auto first = opt.backward(m.first);
        const auto second = opt.backward(m.second);
        (group.rank() == 0 ? first : second)->end();
      },
      {"rank 0 called end of backward(first)", "rank 1 called end of backward(second)"});
}

TEST_CASE("`last` on one rank alone at stage 1 is an error") {
  const TwoUnits m;
  check_all_ranks_fail({2, {.stage = 1}}, m.model,
                       [&](TestOptimizer& opt, so::Group& group) {
                         opt.backward(m.first, group.rank() == 0)->ask_grad(m.a);
                       },
                       {"rank 0 called end of last backward(first)", "rank 1 called step()"});
}

TEST_CASE("setting a weight on rank 0 alone is an error at every stage") {
  const TwoUnits m;
  for (const Policies& policies : all_stages()) {
    check_all_ranks_fail({3, policies}, m.model,
                         [&](TestOptimizer& opt, so::Group& group) {
                           opt.contribute(m.a, 1);
                           if (group.rank() == 0) opt.set_weight(m.b, TwoUnits::all(2));
                         },
                         {"rank 0 called set_weight(b)", "called step()", "All ranks must"});
  }
}

TEST_CASE("broadcasts of different sizes are an error") {
  check_all_ranks_fail({}, TwoUnits().model,
                       [](TestOptimizer&, so::Group& group) {
                         Bytes bytes(group.rank() == 0 ? 4 : 8);
                         group.broadcast(bytes);
                       },
                       {"4 bytes from rank 0", "8 bytes from rank 0"});
}

TEST_CASE("a rank that returns early is named") {
  const TwoUnits m;
  for (const Policies& policies : all_stages()) {
    const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(1);
      for (int batch = 0; batch < (group.rank() == 0 ? 3 : 5); ++batch) {
        opt.contribute(m.a, 1);
        opt.step();
      }
    };
    check_error<so::GroupError>([&] { train({2, policies}, m.model, body); },
                                {"rank 0 has returned", "rank 1 called"});
  }
}

TEST_CASE("a mismatch that no rank waited for is still reported") {
  const TwoUnits m;
  const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    if (group.rank() == 1) opt.contribute(m.a, 1);
  };
  check_error<so::GroupError>([&] { train({2, {.stage = 2}}, m.model, body); },
                              {"rank 0 has returned", "rank 1 called backward(first)"});
}

TEST_CASE("an exception reaches the other ranks before anything changes, and is rethrown") {
  const TwoUnits m;
  for (const Policies& policies : all_stages()) {
    const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(1);
      const auto pass = [&] {
        opt.contribute(m.b, 1);
        const auto lease = opt.backward(m.first);
        lease->write_grad(m.a, TwoUnits::all(1));
        if (group.rank() == 1) throw std::out_of_range("bad label");
        lease->end();
        opt.step();
      };
      if (group.rank() == 1) pass();
      check_error<so::GroupError>(pass, {"rank 1 called backward(first)", "bad label"});
      CHECK(opt.step_count() == 0);
    };
    CHECK_THROWS_WITH_AS(train({3, policies}, m.model, body), "bad label", std::out_of_range);
  }
}

TEST_CASE("the cause is rethrown also when unwinding it ends leases out of turn") {
  const TwoUnits m;
  std::latch others_done(2);
  const RankBody body = [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    const auto pass = [&] {
      const auto tied = opt.backward(m.first);
      if (group.rank() == 1) throw std::out_of_range("bad token");
      opt.forward(m.second)->end();
      tied->end();
      opt.step();
    };
    try {
      pass();
    } catch (const so::GroupError&) {
      check_error<so::GroupError>([] { throw; },
                                  {"rank 1 called end of backward(first) because of an exception"});
      others_done.count_down();
      throw;
    } catch (...) {
      others_done.wait();
      std::this_thread::sleep_for(50ms);
      throw;
    }
  };
  CHECK_THROWS_WITH_AS(train({3, {.stage = 3}}, m.model, body), "bad token", std::out_of_range);
}

TEST_CASE("a stalled rank is named at the timeout") {
  const TwoUnits m;
  std::latch timed_out(2);
  train({3, {.stage = 3}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    opt.contribute(m.a, 1);
    group.barrier();
    if (group.rank() == 2) timed_out.wait();
    group.set_timeout(500ms);
    check_error<so::GroupError>([&] { opt.step(); }, {"timeout", "called step()", "0.5 s",
                                                      "rank 2, which last called barrier()"});
    if (group.rank() != 2) timed_out.count_down();
  });
}

TEST_CASE("ending a lease does not wait for the other ranks") {
  const TwoUnits m;
  for (const int stage : {2, 3}) {
    std::latch ended(1);
    train({2, {stage}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(1);
      const auto lease = opt.backward(m.first);
      lease->ask_grad(m.a);
      if (group.rank() == 1) ended.wait();
      lease->end();
      if (group.rank() == 0) ended.count_down();
      CHECK(opt.step().applied);
    });
  }
}

TEST_CASE("a rank may run far ahead of the others") {
  const TwoUnits m;
  train({2, {.stage = 3}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    opt.forward(m.first)->end();
    if (group.rank() == 1) std::this_thread::sleep_for(100ms);
    for (int i = 0; i < 3000; ++i) opt.forward(m.first)->end();
    CHECK(opt.step().applied);
  });
}

TEST_CASE("ranks that build different optimizers are told the difference") {
  const TwoUnits m;
  TwoUnits larger;
  larger.model.add_param(larger.second, "extra", {2, 3});
  run_ranks(3, [&](so::Group& group) {
    const bool odd = group.rank() == 2;
    check_error([&] { make_optimizer({odd ? 3 : 2}, group, m.model); },
                {"rank 0 has Optimizer<Stage2", "rank 2 has Optimizer<Stage3"});
    check_error([&] { make_optimizer({}, group, odd ? larger.model : m.model); },
                {"rank 2 has 'extra' [2, 3]"});
    check_error([&] { make_optimizer({}, group, m.model, {.max_grad_norm = odd ? 0.5 : 1}); },
                {"rank 0 has max_grad_norm = 1", "rank 2 has max_grad_norm = 0.5"});
    CHECK(make_optimizer({}, group, m.model, {.threads = odd ? 2 : 1})->step().applied);
  });
}

}  // namespace
}  // namespace test
