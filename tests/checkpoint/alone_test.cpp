#include <barrier>
#include <latch>
#include <thread>

#include "support/alone_checks.hpp"
#include "support/deferred_device.hpp"
#include "support/queue_transport.hpp"

namespace test {
namespace {

TEST_CASE("a rank reads, exports and saves alone, while the others begin the next step") {
  const so::Model model = model_for_one_rank();
  std::vector<Policies> all = all_policies(so::DType::bf16);
  all.insert(all.end(), {{1}, {3}, {2, so::DType::bf16, Offload::none, true, true}});
  for (int turn = 0; const Policies& policies : all) {
    INFO(to_string(policies));
    const ScratchFolder folder;
    const bool is_hybrid = turn % 3 == 0 && policies.stage > 0;
    const so::Options options{.ema = {.decay = 0.5}, .shard_size = is_hybrid ? 2 : 0};
    const Machine machine = turn % 2 == 0 ? deferred_machine(WorkOrder::lazy) : cpu_machine();
    train({4, policies, options, machine}, model, [&](TestOptimizer& opt, so::Group& group) {
      check_acts_alone(opt, group, turn % 4, folder, [&] { opt.contribute(model.params()[0], 1); });
    });
    ++turn;
  }
}

TEST_CASE("or while they wait outside the library, as threads or behind a transport") {
  const so::Model model = model_for_one_rank(900'000);
  for (const int local : {-1, 2}) {
    const ScratchFolder folder;
    std::barrier outside(4);
    const auto body = [&](so::Group& group) {
      const auto opt = make_optimizer({3}, group, model);
      check_acts_alone(*opt, group, 3, folder, [&] { outside.arrive_and_wait(); });
    };
    local < 0 ? run_ranks(4, body) : run_over_queues(4, local, body);
  }
}

TEST_CASE("or when their optimizers have ended, and they have returned") {
  const TwoUnits m;
  for (const int local : {-1, 0, 3}) {
    const ScratchFolder run;
    std::latch ended(2);
    const auto body = [&](so::Group& group) {
      auto opt = make_optimizer({3}, group, m.model);
      opt->set_all(5);
      if (group.rank() != 1) return opt.reset(), ended.count_down();
      ended.wait();
      save(*opt, run, {.background = true});
      wait_for_save(*opt);
    };
    local < 0 ? run_ranks(3, body) : run_over_queues(3, local, body);
    train({2}, m.model, [&](TestOptimizer& opt, so::Group&) {
      CHECK(resume(opt, run));
      CHECK(opt.master_weight(m.b) == TwoUnits::all(5));
    });
  }
}

TEST_CASE("a save amid an accumulation has the last step, and leaves the gradients") {
  const TwoUnits m;
  for (const int savers : {1, 2}) {
    const ScratchFolder run;
    train({2, {2}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(1);
      train_to(opt, 1);
      const std::vector<Values> saved = whole_state(opt);
      opt.contribute(m.b, 1);
      if (group.rank() < savers) save(opt, run, {.allow_gradients = true});
      opt.step();
      const std::vector<Values> next = whole_state(opt);
      CHECK(resume(opt, run));
      CHECK(whole_state(opt) == saved);
      opt.contribute(m.b, 1);
      opt.step();
      CHECK(whole_state(opt) == next);
    });
  }
}

TEST_CASE("ranks that come to a save late, even after it, still have their own state in it") {
  const TwoUnits m;
  for (const int first : {0, 2}) {
    const ScratchFolder run;
    std::latch saved(1);
    train({3, {2}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(1);
      train_to(opt, 1);
      if (group.rank() != first) saved.wait();
      save(opt, run, {.state = std::to_string(group.rank())});
      if (group.rank() == first) saved.count_down();
      group.barrier();
      const std::vector<Values> before = whole_state(opt);
      CHECK(resume(opt, run).value().state == Names{"0", "1", "2"});
      CHECK(whole_state(opt) == before);
    });
    CHECK(std::ranges::distance(fs::directory_iterator(fs::path(run) / "step-000001")) == 4);
  }
}

TEST_CASE("the ranks of one job take turns at saving into a folder") {
  const TwoUnits m;
  const ScratchFolder run;
  train({3, {1}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    for (int step = 1; step <= 7; ++step) {
      train_to(opt, step);
      if (step % 4 == 0 || step % 4 == group.rank() + 1)
        save(opt, run, {.keep = 2, .background = true});
    }
    group.barrier();
    wait_for_save(opt);
  });
  const std::vector<so::CheckpointInfo> left = list_checkpoints(run);
  REQUIRE(left.size() == 2);
  CHECK(left[0].step == 6);
  CHECK_FALSE(left[0].abandoned);
  CHECK(left[1].step == 7);
}

TEST_CASE("a rank's failed save is its own error, and training goes on") {
  const TwoUnits m;
  const ScratchFolder folder;
  write_file(folder / "file", "");
  train({2, {3}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    if (group.rank() == 1)
      check_error<so::FileError>([&] { save(opt, folder / "file/run"); }, {"file"});
    train_to(opt, 1);
    CHECK(opt.step_count() == 1);
  });
}

TEST_CASE("arrays that the ranks have lent are in a save that one makes alone") {
  const TwoUnits m;
  const ScratchFolder run;
  train({3, {2}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    const auto own = std::make_shared<std::string>(static_cast<std::size_t>(group.rank()), 'x');
    opt.engine().lend({{"mine", std::as_bytes(std::span(*own))}}, own);
    for (const char* name : {"unsaved", "ended"})
      opt.engine().lend_unsaved(name, std::as_bytes(std::span(*own)), own);
    opt.engine().lend_unsaved("ended", {}, {});
    opt.set_all(1);
    if (group.rank() != 1) return;
    CHECK(opt.engine().read_lent(2, "mine") == "xx");
    CHECK(opt.engine().read_lent(2, "unsaved") == "xx");
    CHECK(opt.engine().read_lent(2, "ended").empty());
    const fs::path folder = save(opt, run);
    CHECK_THROWS_AS(so::read_saved_array(folder, 2, "unsaved"), so::FileError);
    for (const int rank : {0, 1, 2})
      CHECK(so::read_saved_array(folder, rank, "mine") ==
            std::string(static_cast<std::size_t>(rank), 'x'));
  });
}

}  // namespace
}  // namespace test
