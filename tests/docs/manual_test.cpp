// The docs' blocks that run on threads, with what they leave to the reader.

#include <algorithm>
#include <atomic>
#include <csignal>
#include <shardopt/checkpoint.hpp>
#include <shardopt/config.hpp>
#include <shardopt/shardopt.hpp>

#include "support/checkpoints.hpp"

namespace test {
namespace {

class InScratchFolder {
 public:
  InScratchFolder() { fs::current_path(folder_); }
  InScratchFolder(const InScratchFolder&) = delete;
  InScratchFolder& operator=(const InScratchFolder&) = delete;
  ~InScratchFolder() {
    std::error_code ignored;
    fs::current_path(before_, ignored);
  }

 private:
  fs::path before_ = fs::current_path();
  ScratchFolder folder_;
};

float initial_value(std::int64_t index) { return static_cast<float>(index % 7); }

void my_forward(const so::bfloat16* weight, const so::bfloat16* bias) {
  CHECK(static_cast<float>(*weight) + static_cast<float>(*bias) == 2);
}

void my_backward(const so::bfloat16* weight, so::bfloat16* weight_grad, so::bfloat16* bias_grad) {
  *weight_grad = so::bfloat16(3 * static_cast<float>(*weight));
  *bias_grad = so::bfloat16(4);
}

TEST_CASE("the guide's trainer takes a step") {
  so::Model model;
  so::UnitId block = model.add_unit("block0");
  so::ParamId w = model.add_param(block, "fc.weight", {3072, 768});
  so::ParamId b = model.add_param(block, "fc.bias", {3072}, {.weight_decay = 0.0});
  so::ParamId e =
      model.add_param(model.add_unit("encoder"), "embed", {49408, 768}, {.frozen = true});

  so::run_ranks(4, [&](so::Group& group) {
    so::Options options;
    options.adam = {.lr = 1e-4, .weight_decay = 0.01};
    options.max_grad_norm = 1.0;
    so::Optimizer<so::Stage3, so::Bf16> opt(group, model, options);
  });

  const so::Options options;
  const Values ones(std::size_t{3072} * 768, 1);
  const float* data = ones.data();
  so::Group group = so::single_rank_group();
  so::Optimizer<so::Stage3, so::Bf16> opt(group, model, options);
  opt.set_weight(b, so::TensorView<const float>(data, {3072}));

  opt.set_weight(w, so::TensorView<const float>(data, {3072, 768}));
  opt.initialize(e, [&](std::int64_t first, std::span<float> values) {
    for (float& value : values) value = initial_value(first++);
  });

  {
    auto f = opt.forward(block);
    my_forward(f.weight(w).data(), f.weight(b).data());
  }
  {
    auto g = opt.backward(block);
    my_backward(g.weight(w).data(), g.grad(w).data(), g.grad(b).data());
  }
  so::StepResult result = opt.step();
  CHECK(result.grad_norm == 5);
}

TEST_CASE("a run starts from pretrained weights, and the next from its checkpoint") {
  struct Loader {
    void seek(const std::string& to) { at = to; }
    [[nodiscard]] std::string position() const { return at + "+"; }
    std::string at;
  };
  const InScratchFolder here;
  so::Model model;
  model.add_param(model.add_unit("unit"), "scalar", {});
  fs::create_directory("distilgpt2");
  write_safetensors("distilgpt2/model.safetensors", {{"scalar", raw_tensor({7}, {})}});
  for (int run = 0; run < 2; ++run) {
    so::run_ranks(2, [&](so::Group& group) {
      // The ranks' positions differ, so a rank that took another's would end in the wrong place.
      const std::string start = std::to_string(group.rank());
      Loader loader{start};
      so::Optimizer<so::Stage1> opt(group, model);
      if (auto resumed = so::resume(opt, "run")) {
        const auto rank = static_cast<std::size_t>(group.rank());
        loader.seek(resumed->state.at(rank));
      } else {
        so::load_weights(opt, "distilgpt2/model.safetensors");
      }
      so::save(opt, "run", {.state = loader.position(), .keep = 3});
      so::export_weights(opt, "tuned/model.safetensors");
      const std::string expected = run == 0 ? start : start + "+";
      CHECK(loader.at == expected);
    });
  }
  CHECK(read_safetensors("tuned/model.safetensors").at("scalar") == raw_tensor({7}, {}));
}

TEST_CASE("a signal to any rank makes all save and stop") {
  const InScratchFolder here;
  so::Model model;
  const so::ParamId param = model.add_param(model.add_unit("unit"), "scalar", {});
  static std::atomic<int> signalled = 0;
  std::signal(SIGUSR1, [](int) { signalled = 1; });
  so::run_ranks(2, [&](so::Group& group) {
    so::Optimizer<so::Stage1> opt(group, model);
    opt.initialize(param, [](std::int64_t, std::span<float>) {});
    const auto train_one_step = [&] {
      if (opt.step().step == 3 && group.rank() == 1) std::raise(SIGUSR1);
    };
    while (opt.step_count() < 1000) {
      train_one_step();
      if (group.sum(signalled) > 0) {
        so::save(opt, "run");
        break;
      }
    }
    CHECK(so::resume(opt, "run", {.fall_back = true})->step == 3);
  });
  std::signal(SIGUSR1, SIG_DFL);
}

TEST_CASE("a group's rule and rate reach its parameters alone") {
  so::Model model;
  so::Options options;
  const so::UnitId block = model.add_unit("block");
  so::ParamId w = model.add_param(block, "fc.weight", {96, 32}, {.group = "hidden"});
  so::ParamId b = model.add_param(block, "fc.bias", {96});
  options.groups["hidden"] = {.rule = so::Muon{.momentum = 0.95}, .lr = 0.02};

  so::Group group = so::single_rank_group();
  so::Optimizer<so::Stage2> opt(group, model, options);
  const auto set_ones = [](std::int64_t, std::span<float> values) {
    std::ranges::fill(values, 1.0F);
  };
  for (const so::ParamId param : {w, b}) opt.initialize(param, set_ones);
  auto lease = opt.backward(block);
  for (const so::ParamId param : {w, b}) (void)lease.grad(param);
  lease.end();
  opt.step();
  // With a gradient of zeros, only the decay of 0.01 moves a weight.
  CHECK(1e4 * (1 - opt.master_weight(w)[0]) == doctest::Approx(2).epsilon(1e-2));
  CHECK(1e5 * (1 - opt.master_weight(b)[0]) == doctest::Approx(1).epsilon(1e-2));
  CHECK(opt.moment(w, "momentum_buffer") == Values(std::size_t{96} * 32, 0));
}

TEST_CASE("policies come from a config") {
  const InScratchFolder here;
  write_file("ds_config.json", R"({"bf16": {"enabled": true}, "zero_optimization": {"stage": 2}})");
  const so::Model model = TwoUnits().model;
  const so::Options options{.accumulation_steps = 4};
  const int stage = 2;
  so::Group group = so::single_rank_group();
  int calls = 0;
  const auto train = [&](auto& chosen) {
    CHECK(chosen.memory() == plan({stage, so::DType::bf16}, model, options, 1));
    ++calls;
  };
  so::Config config = so::read_config("ds_config.json", {.accumulation_steps = 4},
                                      {.lr = 1e-4, .total_steps = 5000});
  so::dispatch(config, group, model, [&](auto& opt) { train(opt); });
  CHECK(calls == 1);
}

}  // namespace
}  // namespace test
