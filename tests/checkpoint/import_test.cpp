#include <cmath>

#include "support/checkpoints.hpp"

namespace test {
namespace {

/// In two pieces, which end at no block.
so::ImportedArray in_pieces(const Values& values) {
  const std::span bytes = std::as_bytes(std::span(values));
  return {so::DType::fp32, {bytes.first(301 * sizeof(float)), bytes.subspan(301 * sizeof(float))}};
}

struct OtherOptimizer {
  OtherOptimizer() {
    for (float next = 0; float& each : weight) each = ++next / 1024;
    for (const char* name : {"a", "b"}) {
      state.params.push_back({name,
                              {TwoUnits::size},
                              in_pieces(weight),
                              {{"exp_avg", in_pieces(first)}, {"exp_avg_sq", in_pieces(second)}}});
    }
    state.params.back().updates = 4;
  }

  Values weight = TwoUnits::all(0);
  Values first = TwoUnits::all(-0.5F);
  Values second = TwoUnits::all(0.25F);
  so::ImportedState state{"the other run", {}, 9};
};

TEST_CASE("another optimizer's weights, moments and counts are imported") {
  const TwoUnits m;
  const OtherOptimizer other;
  for (const Policies& policies :
       {Policies{0}, {3, so::DType::bf16}, {1, so::DType::fp16, Offload::cpu, true}}) {
    train({3, policies}, m.model, [&](TestOptimizer& opt, so::Group&) {
      so::import_state(opt, other.state);
      CHECK(opt.master_weight(m.b) == other.weight);
      CHECK(opt.moment(m.b, "exp_avg") == other.first);
      CHECK(opt.moment(m.a, "exp_avg_sq") == other.second);
      CHECK(opt.step_count() == 9);
      CHECK(opt.engine().update_count(m.a) == 9);
      CHECK(opt.engine().update_count(m.b) == 4);
    });
  }
}

TEST_CASE("an import that fails on the last rank's last tensor changes nothing") {
  const TwoUnits m;
  const Values broken = [] {
    Values values = TwoUnits::all(1);
    values.back() = NAN;
    return values;
  }();
  const std::vector<std::pair<std::function<void(so::ImportedParam&)>, std::string_view>> faults = {
      {[&](auto& param) { param.weight = in_pieces(broken); }, "'b' would hold nan"},
      {[&](auto& param) { param.moments["exp_avg"] = in_pieces(broken); },
       "'exp_avg' of 'b' is nan"},
      {[](auto& param) { param.moments.erase("exp_avg"); }, "has the moments 'exp_avg_sq'"},
      {[](auto& param) { param.weight.value().pieces.pop_back(); }, "but was saved with 301"},
      {[](auto& param) { param.name = "c"; }, "'c' is not in the model"}};
  train({3, {2}}, m.model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(1);
    train_to(opt, 1);
    const std::vector<Values> before = whole_state(opt);
    for (const auto& [spoil, message] : faults) {
      OtherOptimizer other;
      spoil(other.state.params.back());
      check_error<so::FileError>([&] { so::import_state(opt, other.state); },
                                 {"the other run", message});
      CHECK(whole_state(opt) == before);
      CHECK(opt.step_count() == 1);
    }
  });
}

TEST_CASE("resume names another tool's checkpoint, and does not start afresh") {
  const TwoUnits m;
  for (const auto& [file, tool] : std::map<std::string, std::string>{
           {"global_step4/mp_rank_00_model_states.pt", "import_deepspeed"},
           {"bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "import_deepspeed"},
           {"checkpoint-500/trainer_state.json", "resume_from_checkpoint"},
           {"random_states_0.pkl", "load_state"},
           {"__0_0.distcp", "PyTorch"}}) {
    const ScratchFolder run;
    fs::create_directories((run / file).parent_path());
    write_file(run / file, "");
    train({1}, m.model, [&](TestOptimizer& opt, so::Group&) {
      check_error<so::FileError>([&] { resume(opt, run); }, {tool});
    });
  }
}

}  // namespace
}  // namespace test
