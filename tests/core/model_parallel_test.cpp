#include <cmath>
#include <latch>

#include "support/model_parts.hpp"
#include "support/queue_transport.hpp"

namespace test {
namespace {

/// On threads, and over a user's transport.
void on_each_kind(int ranks, const std::function<void(so::Group&)>& body) {
  test::run_ranks(ranks, body);
  run_over_queues(ranks, 3, body);
}

TEST_CASE("split groups sum, split again, and train a model in two parts under one norm") {
  for (const int ranks : {2, 4, 6})
    on_each_kind(ranks, [](so::Group& world) { check_splits(world); });
}

TEST_CASE("a split group outlives the handle on its parent") {
  run_ranks(4, [](so::Group& world) {
    so::Group pair = world.split(0).split(world.rank() / 2);
    CHECK(pair.sum(1) == 2);
  });
}

TEST_CASE("an overflow in one part skips the step in all, and halves every loss scale") {
  so::Options options{.loss_scale = {.initial = 8, .hysteresis = 1}, .max_consecutive_skips = 2};
  run_ranks(6, [&](so::Group& world) {
    ModelPart mine(world, 3, {2, so::DType::fp16}, options);
    // That copy does not count in the norm.
    mine.opt->contribute(mine.norm, world.rank() == 5 ? NAN : 0);
    const so::StepResult result = mine.step();
    CHECK(result.skip_reason == so::SkipReason::non_finite);
    CHECK(result.non_finite.has_value() == (mine.part == 2));
    CHECK(mine.opt->loss_scale() == 4);
    CHECK(mine.opt->master_weight(mine.own).front() == 1);
    CHECK(mine.step().applied);
  });
  options.max_consecutive_skips = 1;
  run_ranks(4, [&](so::Group& world) {
    ModelPart mine(world, 2, {2}, options);
    mine.opt->contribute(mine.own, world.rank() == 3 ? NAN : 0);
    check_error<so::DivergenceError>(
        [&] { mine.step(); }, {mine.part == 1 ? "'own' was not finite on rank 3" : "in the part"});
  });
}

TEST_CASE("a step that one part refuses is refused by all, before any weight changes") {
  run_ranks(4, [](so::Group& world) {
    ModelPart mine(world, 2);
    check_error([&] { mine.step({.lr = world.rank() == 3 ? 2 : 1}); },
                {"1 on rank 1, but 2 on rank 3"});
    check_error([&] { mine.step({.weight = 1 + mine.part}); }, {"the weight of all ranks"});
    check_error([&] { mine.step({.max_grad_norm = 1 + mine.part}); }, {"max_grad_norm"});
    check_error([&] { mine.step({.lr = mine.part == 1 ? 1e39 : 1}); }, {"would overflow"});
    CHECK(mine.opt->master_weight(mine.own).front() == 1);
    CHECK(mine.step().step == 1);
  });
}

TEST_CASE("a replicated tensor counts once among the parts that have it") {
  run_ranks(3, [](so::Group& world) {
    so::Model model;
    const char* name = world.rank() == 0 ? "lone" : "tied";
    const so::ParamId param =
        model.add_param(model.add_unit("unit"), name, {8}, {.replicated = true});
    so::Group alone = so::single_rank_group();
    const auto opt = make_optimizer({}, alone, model, {.model_parallel = world});
    opt->set_all(0);
    opt->contribute(param, 1);
    CHECK(opt->step().grad_norm == 4);
  });
}

TEST_CASE("parts that do not fit together are refused") {
  run_ranks(4, [](so::Group& world) {
    const int part = world.rank() % 2;
    so::Group data = world.split(part);
    const so::Group column = world.split(world.rank() / 2);
    const auto make = [&](const so::Options& options, int size = 8, bool replicated = true) {
      so::Model model;
      model.add_param(model.add_unit("unit"), "norm", {size}, {.replicated = replicated});
      make_optimizer({}, data, model, options);
    };
    check_error([&] { make({.model_parallel = world}); }, {"one rank of each part"});
    check_error([&] { make({.model_parallel = data}); }, {"one rank of each part"});
    check_error([&] { make({.max_grad_norm = 1.0 + part, .model_parallel = column}); },
                {"parts of the model differ", "max_grad_norm"});
    check_error([&] { make({.model_parallel = column}, 8 + part); }, {"'norm' is [", "[9]"});
    check_error([&] { make({.model_parallel = column}, 8, part == 0); },
                {"'norm' is [8], replicated"});
    CHECK_NOTHROW(make({.model_parallel = column}));
  });
}

TEST_CASE("a failure in one part reaches all ranks, and names them by their place in the world") {
  on_each_kind(4, [](so::Group& world) {
    const auto train = [&] {
      ModelPart mine(world, 2);
      world.barrier();  // A rank that is slow to leave it may already hear of the failure.
      if (world.rank() == 3) mine.data.barrier();
      mine.step();
      world.barrier();
    };
    check_error<so::GroupError>(train, {"rank 1 called backward(second)", "rank 3 called barrier"});
  });
}

TEST_CASE("so does an exception, with its cause, and an early return") {
  for (const bool throws : {true, false}) {
    const auto body = [&](so::Group& world) {
      const auto train = [&] {  // The other part may still be setting its weights.
        ModelPart mine(world, 2);
        if (world.rank() == 3 && throws) throw std::out_of_range("bad label");
        if (world.rank() != 3) mine.step();
      };
      if (world.rank() == 3) return train();
      check_error<so::GroupError>(
          train, {throws ? "rank 3" : "rank 3 has returned", throws ? "threw" : ""});
    };
    throws ? check_error<std::out_of_range>([&] { run_ranks(4, body); }, {"bad label"})
           : run_ranks(4, body);
    throws ? check_error<std::out_of_range>([&] { run_over_queues(4, 2, body); }, {"bad label"})
           : run_over_queues(4, 2, body);
  }
}

TEST_CASE("a stall in a split group names the rank in the world") {
  std::latch told(3);
  run_ranks(4, [&](so::Group& world) {
    so::Group pair = world.split(world.rank() / 2);
    if (world.rank() == 3) return told.wait();
    if (world.rank() == 2) pair.set_timeout(std::chrono::milliseconds(200));
    check_error<so::GroupError>([&] { pair.barrier(), world.barrier(); },
                                {"timeout: rank 2", "for rank 3"});
    told.count_down();
  });
}

}  // namespace
}  // namespace test
