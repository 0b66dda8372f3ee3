// Five ways in which people fine-tune a text-to-image model, each from start to end.

#include <algorithm>
#include <shardopt/config.hpp>

#include "support/checkpoints.hpp"
#include "support/counted_heap.hpp"
#include "support/reference.hpp"

#ifdef WITH_CUDA
#include "support/cuda_device.hpp"
#endif

namespace test {
namespace {

constexpr so::DType fp16 = so::DType::fp16;

struct Trained {
  bool text_encoder = false;
  /// Instead of the denoiser's own weights.
  bool adapters = false;
};

so::Model text_to_image(const Trained& trained) {
  so::Model model;
  model.add_param(model.add_unit("text.embed"), "text.embed.weight", {50, 24},
                  {.frozen = !trained.text_encoder});
  model.add_param(model.add_unit("text.0"), "text.0.weight", {24, 24},
                  {.frozen = !trained.text_encoder});
  model.add_param(model.add_unit("vae"), "vae.weight", {16, 3, 3, 3}, {.frozen = true});
  for (const std::string name : {"unet.0", "unet.1", "unet.2"}) {
    const so::UnitId block = model.add_unit(name);
    model.add_param(block, name + ".weight", {40, 48}, {.frozen = trained.adapters});
    model.add_param(block, name + ".bias", {40}, {.weight_decay = 0.0, .frozen = trained.adapters});
    if (!trained.adapters) continue;
    model.add_param(block, name + ".lora_down", {4, 48});
    model.add_param(block, name + ".lora_up", {40, 4});
  }
  return model;
}

/// Each micro-batch goes forward through all units, and backward through those that are trained.
Script fine_tuning(const so::Model& model, const so::Options& options, std::size_t steps,
                   bool recompute = false) {
  using Kind = Action::Kind;
  ScriptStep step;
  int leases = 0;
  const auto open = [&](Kind kind, so::UnitId unit) {
    step.actions.push_back({kind, leases, unit});
    return leases++;
  };
  const auto close = [&](int lease) { step.actions.push_back({Kind::close, lease}); };
  const auto is_frozen = [&](so::ParamId param) { return model.options(param).frozen; };
  for (int micro = 0; micro < options.accumulation_steps; ++micro) {
    for (const so::UnitId unit : model.units()) close(open(Kind::forward, unit));
    for (auto unit = model.units().rbegin(); unit != model.units().rend(); ++unit) {
      if (std::ranges::all_of(model.params(*unit), is_frozen)) continue;
      const int backward = open(Kind::backward, *unit);
      if (recompute) close(open(Kind::forward, *unit));
      close(backward);
    }
  }
  return {model, options, std::vector(steps, step)};
}

so::Options usual_options() {
  // A large eps keeps the update well conditioned, so the reference can be held to a tight bound.
  return {.adam = {.lr = 0.05, .eps = 1e-3},
          .max_grad_norm = 1,
          .loss_scale = {.initial = 64, .window = 2, .hysteresis = 1}};
}

TEST_CASE("a run beside frozen networks, saved at every step, goes on as if it had never stopped") {
  so::Options options = usual_options();
  options.schedule = so::schedule::cosine(2, 6);
  Script script = fine_tuning(text_to_image({}), options, 6, true);
  script.steps[1].overflows = true;
  const Job job{2, {2, fp16}, options};
  const Outcome unbroken = play(script, job.ranks, job.policies, job.machine);
  check_close(unbroken, reference(script, job.ranks, job.policies), fp16);
  REQUIRE(!unbroken.results[1].applied);
  REQUIRE(unbroken.results[5].loss_scale != unbroken.results[2].loss_scale);

  const ScratchFolder run;
  for (const std::size_t stop : {4U, 6U}) {
    train(job, script.model, [&](TestOptimizer& opt, so::Group& group) {
      const auto resumed = resume(opt, run);
      std::size_t step = resumed ? std::stoul(resumed->state.front()) : 0;
      CHECK(step == (stop == 4 ? 0 : 4));
      Outcome last;
      for (; step < stop; ++step) {
        last = play_part(script, opt, group, step, step + 1);
        CHECK(last.results[0].grad_norm == unbroken.results[step].grad_norm);
        CHECK(last.results[0].lr == unbroken.results[step].lr);
        CHECK(last.results[0].loss_scale == unbroken.results[step].loss_scale);
        save(opt, run, {.state = std::to_string(step + 1)});
      }
      CHECK((last.masters == unbroken.masters) == (stop == 6));
    });
  }
}

void train_two_networks_from_16_bit_files(const Machine& machine) {
  const Job job{2, {3, fp16, Offload::cpu_all}, usual_options(), machine};
  Script script = fine_tuning(text_to_image({.text_encoder = true}), job.options, 3);
  script.pretrained = true;
  const so::Model& model = script.model;

  const ScratchFolder files;
  const std::map<std::string, so::DType> types = {
      {"text.", fp16}, {"vae.", fp16}, {"unet.", so::DType::bf16}};
  for (const auto& [prefix, type] : types) {
    std::vector<std::pair<std::string, RawTensor>> tensors;
    for (const so::ParamId param : model.params()) {
      if (!model.name(param).starts_with(prefix)) continue;
      const so::Shape& shape = model.shape(param);
      tensors.emplace_back(model.name(param).substr(prefix.size()),
                           raw_tensor(script.initial(param), {shape.begin(), shape.end()}, type));
    }
    write_safetensors(files / (prefix + "safetensors"), tensors);
  }

  const Outcome expected = reference(script, job.ranks, job.policies);
  REQUIRE(expected.results[0].grad_norm > 1);
  train(job, model, [&](TestOptimizer& opt, so::Group& group) {
    for (const auto& [prefix, type] : types)
      load_weights(opt, files / (prefix + "safetensors"), {.prefix = prefix});
    const Outcome outcome = play(script, opt, group);
    check_close(outcome, expected, fp16);
    for (const char* name : {"text.0.weight", "unet.0.weight"})
      CHECK((outcome.masters[model.param(name).index()] != script.initial(model.param(name))));
    CHECK(opt.memory().device.state() == 0);
  });
}

TEST_CASE("two offloaded networks start from 16-bit files, and train under one norm") {
  train_two_networks_from_16_bit_files(cpu_machine());
}

TEST_CASE("LoRA with 8-bit Adam: rank 0 saves alone, and exports the adapters whole") {
  const Job job{3, {.stage = 2, .precision = fp16, .adam8bit = true}, usual_options()};
  const Script script = fine_tuning(text_to_image({.adapters = true}), job.options, 3);
  const so::Model& model = script.model;
  const ScratchFolder run;
  const Outcome unsharded =
      play(script, job.ranks, {.stage = 0, .precision = fp16, .adam8bit = true}, job.machine);
  train(job, model, [&](TestOptimizer& opt, so::Group& group) {
    play(script, opt, group);
    if (group.rank() != 0) return;
    save(opt, run, {.frozen = false});
    export_weights(opt, run / "adapters.safetensors", {.trainable_only = true});
  });
  std::map<std::string, RawTensor> expected;
  for (const so::ParamId param : model.params()) {
    if (model.name(param).find("lora") == std::string::npos) continue;
    const so::Shape& shape = model.shape(param);
    expected[model.name(param)] =
        raw_tensor(unsharded.masters[param.index()], {shape.begin(), shape.end()});
    CHECK((unsharded.masters[param.index()] != script.initial(param)));
  }
  CHECK((read_safetensors(run / "adapters.safetensors") == expected));
  CHECK(fs::file_size(run / "adapters.safetensors") < (sizeof(float) * 3 * 4 * (48 + 40)) + 1024);
}

void train_all_offloaded_from_two_configs(const Machine& machine) {
  const ScratchFolder files;
  write_file(files / "ds.json", R"({
    "bf16": {"enabled": true}, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 2e8, "allgather_bucket_size": 2e8,
                          "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}})");
  const auto launch_with = [&](const std::string& precision) {
    write_file(files / "launch.yaml",
               "distributed_type: DEEPSPEED\nnum_processes: 4\nmixed_precision: " + precision +
                   "\ndeepspeed_config:\n  deepspeed_config_file: ds.json\n");
    return so::read_config(files / "launch.yaml", {}, {.lr = 0.05, .eps = 1e-3});
  };
  check_error<so::FileError>([&] { launch_with("fp16"); },
                             {"ds.json:2 bf16.enabled", "launch.yaml:3 mixed_precision"});

  const so::Config config = launch_with("bf16");
  const so::PolicyChoice choice = so::policies_of(config);
  const Policies policies{choice.stage, choice.precision, choice.offload};
  CHECK(to_string(policies) == "stage 3, bf16, offload cpu-all");
  const so::Options options = so::options_of(
      config, {.schedule = so::schedule::constant_with_warmup(2), .ema = {.decay = 0.999}});
  CHECK(options.accumulation_steps == 2);
  CHECK(options.max_grad_norm == 1);
  // The reference checks what every lease shows, the frozen embedding included.
  check_conformance(fine_tuning(text_to_image({}), options, 4), *config.ranks.value, {policies},
                    {machine});
}

TEST_CASE(
    "configs that clash are named, and once they agree all is offloaded beside a frozen encoder") {
  train_all_offloaded_from_two_configs(cpu_machine());
}

TEST_CASE(
    "stage 3 takes less memory than stage 2, as planned, and the command line wins over the file") {
  const ScratchFolder files;
  write_file(files / "launch.yaml",
             "distributed_type: DEEPSPEED\nnum_processes: 6\nmixed_precision: fp16\n"
             "deepspeed_config:\n  zero_stage: 2\n  gradient_accumulation_steps: 1\n");
  const so::Model model = read_shapes("sd15-unet", 32);
  // Names, layout and the like, which grow with the number of tensors and not with their size.
  const std::int64_t bookkeeping = 3000 * std::ssize(model.params());
  std::map<int, so::MemoryPlan> plans;
  for (const int stage : {2, 3}) {
    const so::Config config =
        so::read_config(files / "launch.yaml", {.stage = stage, .accumulation_steps = 4});
    CHECK(config.accumulation_steps.value == 4);
    CHECK(to_string(config).find("accumulation_steps      4               caller") !=
          std::string::npos);
    const Policies policies{*config.stage.value, *config.precision.value};
    const so::Options options = so::options_of(config);
    const so::MemoryPlan& planned = plans[stage] = plan(policies, model, options, 6);
    run_ranks(*config.ranks.value, [&](so::Group& group) {
      const std::int64_t before = allocated_bytes;
      const auto opt = make_optimizer(policies, group, model, options);
      // At stage 3, one rank allocates the weights of all.
      const auto allocated =
          static_cast<std::int64_t>(group.sum(static_cast<double>(allocated_bytes - before)) / 6);
      CHECK(allocated >= planned.device_bytes());
      CHECK(allocated < planned.device_bytes() + bookkeeping);
      for (const so::ParamId param : model.params())
        opt->initialize(param, [](std::int64_t, std::span<float>) {});
      for (int micro = 0; micro < options.accumulation_steps; ++micro) {
        for (const so::UnitId unit : model.units())
          opt->backward(unit)->ask_grad(model.params(unit).front());
      }
      CHECK(opt->step().applied);
    });
  }
  CHECK(plans[3].device_bytes() + bookkeeping < plans[2].device_bytes());
  CHECK(plans[3].device.weights * 6 == plans[2].device.weights);
  CHECK(plans[3].device.state() - plans[3].device.weights ==
        plans[2].device.state() - plans[2].device.weights);
  const auto at_full_size = [](int stage) {
    return plan({stage, so::DType::fp16}, read_shapes("sd15-unet"), {.accumulation_steps = 4}, 6);
  };
  CHECK(at_full_size(3).device_bytes() < at_full_size(2).device_bytes());
}

#ifdef WITH_CUDA
TEST_CASE("two offloaded networks train on GPUs" * doctest::skip()) {
  train_two_networks_from_16_bit_files(cuda_machine("GPUs", gpus_in_reach()));
}

TEST_CASE("all is offloaded beside a frozen encoder on GPUs" * doctest::skip()) {
  train_all_offloaded_from_two_configs(cuda_machine("GPUs", gpus_in_reach()));
}
#endif

}  // namespace
}  // namespace test
