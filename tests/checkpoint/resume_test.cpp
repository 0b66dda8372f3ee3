#include "support/checkpoints.hpp"
#include "support/deferred_device.hpp"

namespace test {
namespace {

constexpr std::array precisions = {so::DType::fp32, so::DType::fp16, so::DType::bf16};

TEST_CASE("a resumed run equals an unbroken one, rates and loss scale included") {
  std::size_t turn = 0;
  for (const so::DType precision : precisions) {
    for (const Policies& policies : all_policies(precision)) {
      ++turn;
      const Job job{3,
                    policies,
                    {},
                    deferred_machine(turn % 2 == 0 ? WorkOrder::lazy : WorkOrder::newest_first)};
      check_resumes(standard_script(1 + static_cast<int>(turn % 2), 9), 3 + (turn % 3), job, {job});
    }
  }
  for (const Policies& policies : all_8bit_policies()) {
    check_resumes(standard_script(2, 5), 2, {3, policies},
                  {{3, policies}, {2, all_8bit_policies()[++turn % 9]}});
  }
}

TEST_CASE("4 ranks at stage 2 resume on 1, 3 and 8, with any policies and on another device") {
  std::vector<Job> resumers;
  for (const int ranks : {1, 3, 8}) {
    for (const Policies& policies :
         all_policies(precisions.at(static_cast<std::size_t>(ranks) % 3))) {
      resumers.push_back(
          {ranks, policies, {}, ranks == 3 ? deferred_machine(WorkOrder::lazy) : cpu_machine()});
    }
  }
  check_resumes(standard_script(2, 4), 4, {4, {2, so::DType::fp16}}, resumers);
}

TEST_CASE("so do random models, and one whose files have many chunks") {
  for (std::uint64_t seed = 0; seed < (full_run() ? 300U : 20U); ++seed) {
    const auto job = [&](int salt) {
      return Job{1 + static_cast<int>(mix(seed, salt) % 6),
                 all_policies(precisions.at(mix(seed, salt, 1) % 3)).at(mix(seed, salt, 2) % 9)};
    };
    check_resumes(random_script(seed, false), 1 + (seed % 4), job(0), {job(0), job(1), job(2)});
  }
  Script script = standard_script(1, 2);
  script.model.add_param(script.model.units().front(), "large", {700'001});
  script.model.add_param(script.model.units().front(), "large base", {900'001}, {.frozen = true});
  check_resumes(script, 1, {2, {3, so::DType::bf16}}, {{3, {1, so::DType::fp32}}});
}

TEST_CASE("a live optimizer goes back to a checkpoint, whatever its buffers held") {
  const Script script = standard_script(2, 6);
  for (const Policies& policies : all_policies(so::DType::fp16)) {
    const ScratchFolder run;
    train({2, policies, script.options, deferred_machine(WorkOrder::newest_first)}, script.model,
          [&](TestOptimizer& opt, so::Group& group) {
            play_part(script, opt, group, 0, 2);
            save(opt, run);
            const Outcome first = play_part(script, opt, group, 2, 6);
            CHECK(resume(opt, run)->step == 2);
            check_same_bits(play_part(script, opt, group, 2, 6), first);
          });
  }
}

TEST_CASE("every rank gets the bytes of every rank that saved") {
  const TwoUnits m;
  const ScratchFolder run;
  const std::vector<std::string> states = {std::string("a\0\xFF", 3), "",
                                           std::string(3'000'000, 'x'), "d"};
  train({4}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    CHECK(save(opt, run, {.state = states[static_cast<std::size_t>(group.rank())]}) ==
          run / "step-000000");
  });
  for (const int ranks : {1, 3, 5}) {
    train({ranks}, m.model,
          [&](TestOptimizer& opt, so::Group&) { CHECK((resume(opt, run)->state == states)); });
  }
}

/// "a" is trained for one step if `trains_a`, and "b" always. Both start at 2.
so::Model model_with(bool trains_a) {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  model.add_param(unit, "a", {TwoUnits::size}, {.frozen = !trains_a});
  model.add_param(unit, "b", {TwoUnits::size});
  return model;
}

void train_one_step(TestOptimizer& opt, float start) {
  opt.set_all(start);
  for (const so::ParamId param : opt.model().params()) {
    if (!opt.model().options(param).frozen) opt.contribute(param, 1);
  }
  opt.step({.lr = 0.5});
}

TEST_CASE("frozen weights come back, unless they were left out, and then they are named") {
  const so::Model model = model_with(false);
  for (const bool with_frozen : {true, false}) {
    const ScratchFolder run;
    train({2, {3}}, model, [&](TestOptimizer& opt, so::Group&) {
      train_one_step(opt, 2);
      save(opt, run, {.frozen = with_frozen});
    });
    CHECK(read_safetensors(run / "step-000001/rank-00000.safetensors").contains("frozen/a") ==
          with_frozen);
    train({3, {3}}, model, [&](TestOptimizer& opt, so::Group&) {
      CHECK(resume(opt, run)->left_out ==
            (with_frozen ? std::vector<std::string>{} : std::vector<std::string>{"a"}));
      if (!with_frozen) check_error([&] { opt.weight(model.param("a")); }, {"'a' was never set"});
      opt.set_all(7);
      resume(opt, run);
      CHECK(opt.weight(model.param("a")) == TwoUnits::all(with_frozen ? 2 : 7));
    });
  }
}

TEST_CASE("a parameter may thaw or freeze between runs") {
  const so::Options options{.adam = {.eps = 1e-30, .weight_decay = 0}};
  for (const bool trained_first : {false, true}) {
    const ScratchFolder run;
    train({2, {2}, options}, model_with(trained_first), [&](TestOptimizer& opt, so::Group&) {
      train_one_step(opt, 2);
      save(opt, run);
    });
    const so::Model model = model_with(!trained_first);
    const so::ParamId a = model.param("a");
    train({3, {1, so::DType::bf16, Offload::cpu}, options, deferred_machine(WorkOrder::lazy)},
          model, [&](TestOptimizer& opt, so::Group&) {
            train_one_step(opt, 9);
            resume(opt, run);
            CHECK(opt.weight(a) == TwoUnits::all(trained_first ? 1.5 : 2));
            if (trained_first) return;
            opt.contribute(a, -3);  // Only a first update, from zero moments, moves it by the rate.
            opt.step({.lr = 0.5});
            CHECK(opt.master_weight(a).back() == doctest::Approx(2.5));
          });
  }
}

TEST_CASE("a newly enabled EMA starts from the master, and a fixed loss scale stays the option's") {
  const so::Model model = model_with(true);
  const ScratchFolder run;
  train({2, {2, so::DType::fp16}}, model, [&](TestOptimizer& opt, so::Group&) {
    train_one_step(opt, 2);
    save(opt, run);
  });
  const so::Options options{.loss_scale = {.initial = 8, .dynamic = false}, .ema = {.decay = 0.9}};
  train({3, {3, so::DType::fp16}, options}, model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(5);
    resume(opt, run);
    CHECK(opt.ema_weight(model.param("a")) == opt.master_weight(model.param("a")));
    CHECK(opt.loss_scale() == 8);
  });
}

/// A body, and a head with this name and size.
so::Model with_head(const char* name, std::int64_t size) {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  model.add_param(unit, name, {size});
  model.add_param(unit, "body", {TwoUnits::size});
  return model;
}

TEST_CASE("a new head starts afresh while the body keeps its moments, in the same folder") {
  const so::Options options{.adam = {.eps = 1e-30, .weight_decay = 0}, .ema = {.decay = 0.9}};
  for (const bool same_name : {false, true}) {
    const ScratchFolder run;
    train({2, {2}, options}, with_head("head", 10), [&](TestOptimizer& opt, so::Group&) {
      train_one_step(opt, 2);
      save(opt, run);
    });
    const so::Model model = with_head(same_name ? "head" : "labels", 600);
    const so::ParamId head = model.params().front();
    const so::ResumeOptions given =
        same_name ? so::ResumeOptions{.skip = {"head"}} : so::ResumeOptions{.allow_missing = true};
    train({3, {3}, options, deferred_machine(WorkOrder::lazy)}, model,
          [&](TestOptimizer& opt, so::Group&) {
            check_error([&] { resume(opt, run, {.skip = {"haed"}}); }, {"'haed'"});
            if (same_name) {
              check_error<so::FileError>(
                  [&] { resume(opt, run, {.allow_missing = true}); },
                  {"'head' has shape [10], but the model's has [600]", ".skip"});
            }
            resume(opt, run, given);
            check_error([&] { opt.weight(head); }, {"never set"});

            opt.set_all(9);
            train_to(opt, 4);
            const Values before = opt.master_weight(head);
            const so::Resumed resumed = resume(opt, run, given).value();
            CHECK(resumed.missing == Names{model.name(head)});
            CHECK(resumed.unused == Names{"head"});
            CHECK(opt.ema_weight(head) == before);
            CHECK(opt.master_weight(model.param("body")).back() == doctest::Approx(1.5));
            CHECK(opt.moment(model.param("body"), "exp_avg") == TwoUnits::all(0.1F));
            opt.contribute(head, -3);  // Only a first update moves it by the rate.
            opt.step({.lr = 0.5});
            CHECK(opt.master_weight(head).back() == doctest::Approx(before.back() + 0.5));
            save(opt, run);
            CHECK(resume(opt, run)->missing.empty());
          });
  }
}

TEST_CASE("allow_missing finds a tied weight under its other name, and refuses to load nothing") {
  so::Model tied = with_head("embed", 10);
  tied.add_alias(tied.param("embed"), "head");
  const ScratchFolder run;
  train({}, tied, [&](TestOptimizer& opt, so::Group&) { opt.set_all(2), save(opt, run); });
  train({}, with_head("head", 10), [&](TestOptimizer& opt, so::Group&) {
    CHECK(resume(opt, run, {.allow_missing = true})->missing.empty());
    CHECK(opt.weight(opt.model().param("head")) == Values(10, 2));
  });
  train({}, TwoUnits().model, [&](TestOptimizer& opt, so::Group&) {
    check_error<so::FileError>([&] { resume(opt, run, {.allow_missing = true}); },
                               {"no tensor has a name"});
  });
}

TEST_CASE("a weight that bf16 could hold and fp16 cannot is named before anything is loaded") {
  const TwoUnits m;
  const ScratchFolder run;
  train({2, {2, so::DType::bf16}}, m.model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(1);
    opt.set_weight(m.b, TwoUnits::all(70000));
    save(opt, run);
  });
  train({3, {3, so::DType::fp16}}, m.model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(2);
    check_error<so::FileError>([&] { resume(opt, run); }, {"'b' would hold 70000", "fp16"});
    CHECK(opt.master_weight(m.a) == TwoUnits::all(2));
  });
}

TEST_CASE("the checked-in checkpoints of each format open") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  const so::ParamId weight = model.add_param(unit, "weight", {3, 100});
  const so::ParamId base = model.add_param(unit, "base", {5}, {.frozen = true});
  // Each was saved after two steps from 1 + i, with a gradient of 2 and these options.
  const so::Options options{
      .adam = {.lr = 0.25, .beta1 = 0.5, .beta2 = 0.75, .eps = 1e-30, .weight_decay = 0},
      .ema = {.decay = 0.5, .min_decay = 0.5}};
  for (const std::string_view name : {"format-1/adam", "format-1/adam8bit", "format-2/adam",
                                      "format-2/adam8bit", "format-3/adam"}) {
    train({3, {3, so::DType::fp16, Offload::none, name.ends_with("8bit")}, options}, model,
          [&](TestOptimizer& opt, so::Group&) {
            const fs::path run = fs::path(SHARDOPT_TESTS_DIR "/fixtures") / name;
            load_weights(opt, run);
            CHECK(opt.master_weight(weight).back() == doctest::Approx(299.5).epsilon(1e-6));
            opt.set_all(0);
            const auto resumed = resume(opt, run);
            CHECK(resumed->state == std::vector<std::string>{"rank 0", "rank 1"});
            CHECK(opt.step_count() == 2);
            CHECK(opt.loss_scale() == 16);
            CHECK(opt.weight(base) == Values{1, 2, 3, 4, 5});
            const std::array state = {opt.master_weight(weight), opt.ema_weight(weight),
                                      opt.moment(weight, "exp_avg"),
                                      opt.moment(weight, "exp_avg_sq")};
            for (std::size_t i = 0; i < 300; ++i) {
              CHECK(state[0][i] == doctest::Approx(0.5 + static_cast<double>(i)).epsilon(1e-6));
              CHECK(state[1][i] == doctest::Approx(0.625 + static_cast<double>(i)).epsilon(1e-6));
              CHECK(state[2][i] == doctest::Approx(1.5));
              CHECK(state[3][i] == doctest::Approx(1.75));
            }
          });
  }
}

}  // namespace
}  // namespace test
