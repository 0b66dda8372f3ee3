#include <shardopt/shardopt.hpp>

#include "config/read.hpp"

namespace test {
namespace {

using so::DType;
using so::Origin;

TEST_CASE("a DeepSpeed file gives each setting, with its line and key") {
  const so::Config config = read(R"({
    "train_batch_size": 256, "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.3,
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
    "fp16": {"enabled": true, "initial_scale_power": 10, "loss_scale_window": 50, "hysteresis": 3,
             "consecutive_hysteresis": true, "min_loss_scale": 0.5},
    "optimizer": {"type": "Adam", "params": {"lr": 0.5, "betas": [0.7, 0.8], "eps": 1e-6, "weight_decay": 0.2,
                                             "adam_w_mode": false, "bias_correction": false}}})",
                                 {.ranks = 8});
  CHECK(config.stage.source.ends_with("config:3 zero_optimization.stage"));
  CHECK(config.notes.empty());
  const so::PolicyChoice choice = so::policies_of(config);
  CHECK(std::tuple(choice.stage, choice.precision, choice.offload) ==
        std::tuple(3, DType::fp16, Offload::cpu_all));
  const so::Options options = so::options_of(config, {.threads = 5});
  const auto& [lr, beta1, beta2, eps, decay, decoupled, corrected] = options.adam;
  CHECK(std::tuple(lr, beta1, beta2, eps, decay, decoupled, corrected) ==
        std::tuple(0.5, 0.7, 0.8, 1e-6, 0.2, false, false));
  const auto& [initial, dynamic, window, hysteresis, consecutive, minimum] = options.loss_scale;
  CHECK(std::tuple(initial, dynamic, window, hysteresis, consecutive, minimum) ==
        std::tuple(1024, true, 50, 3, true, 0.5));
  CHECK(std::tuple(options.max_grad_norm, options.accumulation_steps, options.threads) ==
        std::tuple(0.3, 8, 5));
}

TEST_CASE("defaults are upstream's") {
  const so::Config bare = read(R"({"optimizer": {"type": "Adam"}, "fp16": {"loss_scale": 128}})");
  CHECK(values_of(bare) ==
        "stage=0 precision=fp32 offload=none max_grad_norm=1 accumulation_steps=1 lr=0.001 "
        "beta1=0.9 beta2=0.999 "
        "eps=1e-08 weight_decay=0 decoupled=true bias_correction=true loss_scale=128 "
        "loss_scale_dynamic=false "
        "loss_scale_window=1000 hysteresis=2 consecutive_hysteresis=false min_loss_scale=1 ");
  CHECK(bare.batch_size.origin == Origin::none);
  CHECK(read(R"({"optimizer": {"type": "AdamW", "params": {"adam_w_mode": false}}})")
            .decoupled.value == true);
  CHECK(read(R"({"optimizer": {"type": "Adam", "params": {"torch_adam": true}}})")
            .weight_decay.value == 0.01);
  CHECK(read("distributed_type: DEEPSPEED").stage.value == 2);
}

TEST_CASE("the schedules give the rates that DeepSpeed's classes do") {
  const std::map<std::string, std::vector<double>> cases = {
      {R"("WarmupLR", "params": {)", {0, 0, .5, .7925, 1, 1, 1, 1, 1, 1}},
      {R"("WarmupDecayLR", "params": {"warmup_type": "linear", "warmup_max_lr": "auto",)",
       {0, 0, .25, .5, .75, 1, .75, .5, .25, 0}},
      {R"("WarmupCosineLR", "params": {"warmup_type": "linear", "cos_min_ratio": 0,)",
       {0, 0, .25, .5, .75, .8536, .5, .1464, 0, 0}}};
  for (const auto& [start, rates] : cases) {
    const so::Config config = read(R"({"scheduler": {"type": )" + start +
                                       R"("warmup_num_steps": 4, "total_num_steps": "auto"}}})",
                                   {}, {.lr = 1, .total_steps = 8});
    const so::Options options = so::options_of(config);
    for (std::size_t step = 0; step < rates.size(); ++step) {
      CHECK(options.schedule(static_cast<std::int64_t>(step), options.adam.lr) ==
            doctest::Approx(rates[step]).epsilon(1e-4));
    }
    check_error([&] { so::options_of(config, options); }, {"both in the options and in"});
  }
  const so::Config surprising = read(
      R"({"optimizer": {"type": "Adam", "params": {"lr": 0.5}}, "scheduler": {"type": "WarmupDecayLR"}})");
  CHECK(has_note(surprising, "warmup_max_lr, 0.001 (default), and lr has no effect"));
  check_error([&] { so::options_of(surprising); },
              {"total_steps has no value", "needs total_num_steps"});
}

TEST_CASE("files as people write them give the clean file's result") {
  const std::string clean = R"({"gradient_accumulation_steps": 8, "bf16": {"enabled": true},
    "zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}}})";
  std::string utf16 = "\xFF\xFE";
  for (const char letter : clean) utf16 += {letter, '\0'};
  const std::string expected = values_of(read(clean));
  // NOLINTBEGIN(*-missing-comma): long texts
  for (const std::string& text : std::vector<std::string>{
           "\xEF\xBB\xBF" + clean + "\r\n", utf16, "// a\n# b\n/* c\n */" + clean + " // d",
           "{\"gradient_accumulation_steps\": \"8\"\r\n\"bfloat16\": {\"enabled\": \"true\",},\r\n"
           "\"zero_optimization\": {\"stage\": 1.0, # why\r\n\"cpu_offload\": true},}",
           "{Gradient_Accumulation_Steps: 8e0, 'BF16': {'enabled': True}, fp16: None, "
           "zero_optimization: {stage: 1, offload_optimizer: {device: CPU}}}",
           "distributed_type: deepspeed\nmixed_precision: BF16\ndeepspeed_config:\n  zero_stage: "
           "'1'\n"
           "  gradient_accumulation_steps: 8  # why\n  offload_optimizer_device: cpu\n  "
           "offload_param_device: none\n"}) {
    CHECK(values_of(read(text)) == expected);
  }
  // NOLINTEND(*-missing-comma)
  CHECK(has_note(read(R"({"zero_optimization": true})"), "retired form"));
  CHECK(read(R"({"zero_optimization": {"cpu_offload": "auto"}})").offload.value == Offload::none);
  CHECK(read(R"({"zero_optimization": true})").stage.value == 1);
  CHECK(read(R"({"train_batch_size": 1e14})").batch_size.value == 100'000'000'000'000);
}

TEST_CASE("FSDP and plain data parallelism map to their nearest stage, with a note") {
  const std::map<std::string, std::pair<int, Offload>> cases = {
      {"NO\nmixed_precision: no", {0, Offload::none}},
      {"MULTI_GPU", {0, Offload::none}},
      {"FSDP\nfsdp_config: {fsdp_sharding_strategy: SHARD_GRAD_OP, fsdp_offload_params: true}",
       {2, Offload::cpu}},
      {"FSDP\nfsdp_config: {fsdp_reshard_after_forward: true, fsdp_offload_params: true}",
       {3, Offload::cpu_all}}};
  for (const auto& [text, expected] : cases) {
    const so::Config config = read("distributed_type: " + text);
    CHECK(std::pair(*config.stage.value, *config.offload.value) == expected);
    CHECK(has_note(config, fmt::format("nearest ZeRO stage is {}", expected.first)));
  }
}

TEST_CASE(
    "clipping that is absent, auto, 0 or 0.3 is printed with its source, and an override wins") {
  const auto printed = [](const std::string& value, const so::ConfigValues& overrides = {}) {
    return to_string(
        read(R"({"bf16": {"enabled": true}, "gradient_clipping": )" + value + "}", overrides));
  };
  CHECK(printed("null").find("max_grad_norm           1               default") !=
        std::string::npos);
  CHECK(printed("null").find("note: gradient_clipping is not given") != std::string::npos);
  CHECK(printed("auto").find("max_grad_norm           auto            /") != std::string::npos);
  CHECK(printed("0").find("max_grad_norm           off             /") != std::string::npos);
  CHECK(printed("0.3").find("max_grad_norm           0.3             /") != std::string::npos);
  CHECK(
      printed("0.3", {.max_grad_norm = 2}).find("max_grad_norm           2               caller") !=
      std::string::npos);
  CHECK(printed("0.3", {.max_grad_norm = 2}).find("note: the caller's 2 overrides 0.3 from") !=
        std::string::npos);
}

TEST_CASE("a fallback fills only what is open") {
  const so::Config config = read(
      R"({"gradient_clipping": "auto", "zero_optimization": {"stage": 1}, "fp16": {"enabled": "auto"}})",
      {},
      {.stage = 3,
       .precision = DType::fp16,
       .offload = Offload::cpu,
       .max_grad_norm = 2,
       .accumulation_steps = 4,
       .lr = 3});
  CHECK(values_of(config).starts_with(
      "stage=1 precision=fp16 offload=none max_grad_norm=2 accumulation_steps=4 lr=3 "));
}

TEST_CASE("the batch identity is solved for the world size, or its error has all four numbers") {
  const std::string all =
      R"({"train_batch_size": 256, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 8})";
  CHECK(read(all, {.ranks = 8}).accumulation_steps.value == 8);
  check_error<so::FileError>([&] { read(all, {.ranks = 1}); },
                             {"batch_size = 256 (", "train_batch_size)", "micro_batch_size = 4 (",
                              "train_micro_batch_size_per_gpu)", "accumulation_steps = 8 (",
                              "gradient_accumulation_steps)", "ranks = 1 (caller)"});
  const so::Config open = read(R"({"train_batch_size": 32, "train_micro_batch_size_per_gpu": 2})");
  CHECK(open.accumulation_steps.origin == Origin::automatic);
  CHECK(so::with_ranks(so::with_ranks(open, 2), 4).accumulation_steps.value == 4);
  check_error<so::FileError>([&] { so::with_ranks(open, 3); },
                             {"accumulation_steps cannot be a whole number"});
  CHECK(read(R"({"train_batch_size": 32})", {.ranks = 4}).micro_batch_size.value == 8);
  CHECK(read(R"({"train_micro_batch_size_per_gpu": 3})", {.ranks = 4, .accumulation_steps = 2})
            .batch_size.value == 24);
}

TEST_CASE("2e8 and 1e14 are exact integers, and a fraction is refused by its key") {
  CHECK(read(R"({"train_batch_size": 2e8})").batch_size.value == 200'000'000);
  const so::Config config =
      read(R"({"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 1e14}}})");
  CHECK(config.total_steps.value == 100'000'000'000'000);
  check_refused(R"({"train_batch_size": 3774873.6})", {"train_batch_size", "whole number"});
}

TEST_CASE("a YAML's JSON is found beside it or from the working folder, and the two must agree") {
  const ScratchFolder folder;
  std::filesystem::create_directory(folder / "sub");
  const auto with_json = [&](const std::string& json, const char* place = "sub/ds.json") {
    write_file(folder / place, json);
    write_file(folder / "sub/launch.json",
               "distributed_type: DEEPSPEED\nmixed_precision: fp16\nnum_processes: 4\n"
               "deepspeed_config:\n  deepspeed_config_file: ds.json\n  zero_stage: 3\n");
    return so::read_config(folder / "sub/launch.json");
  };
  const std::string agreeing =
      R"({"zero_optimization": {"stage": 3}, "fp16": {"enabled": "auto"}, "gradient_clipping": "auto", "train_batch_size": 8})";
  check_error<so::FileError>(
      [&] { with_json(agreeing, "ds.json"); },
      {"launch.json:5 deepspeed_config.deepspeed_config_file", "no such file"});
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path(folder);
  const std::string expected =
      "stage=3 precision=fp16 offload=none max_grad_norm=1 ranks=4 accumulation_steps=1 "
      "batch_size=8 micro_batch_size=2 ";
  CHECK(values_of(with_json(agreeing, "ds.json")).starts_with(expected));
  std::filesystem::current_path(before);
  CHECK(values_of(with_json(agreeing)).starts_with(expected));

  check_error<so::FileError>(
      [&] { with_json(R"({"bf16": {"enabled": true}})"); },
      {"ds.json:1 bf16.enabled is true", "launch.json:2 mixed_precision asks for fp16"});
  check_error<so::FileError>(
      [&] { with_json(R"({"zero_optimization": {"stage": 2}})"); },
      {"launch.json:6 deepspeed_config.zero_stage is 3", "ds.json:1 zero_optimization.stage is 2"});
  for (const char* other : {"distributed_type: DEEPSPEED", R"({"hidden_size": 768})"})
    check_error<so::FileError>([&] { with_json(other); }, {"no DeepSpeed config"});
}

TEST_CASE("DeepSpeed's two limits say how many parameters stay gathered") {
  const auto kept = [](int stage, const char* keys) {
    return so::options_of(
               read(fmt::format(R"({{"zero_optimization": {{"stage": {}{}}}}})", stage, keys)))
        .keep_gathered;
  };
  CHECK(kept(3, "") == 0);
  CHECK(kept(3, R"(, "stage3_max_live_parameters": 1e6)") == 1'000'000);
  CHECK(kept(3, R"(, "max_live_parameters": 1e9, "stage3_max_reuse_distance": 1e9)") ==
        500'000'000);
  CHECK(kept(3, R"(, "stage3_max_reuse_distance": 0)") == 0);
  CHECK(kept(3, R"(, "stage3_max_reuse_distance": "auto")") == 0);
  CHECK(kept(2, R"(, "stage3_max_live_parameters": 1e6)") == 0);
}

TEST_CASE("keys with no effect are noted, and a misspelt or misplaced one gets a suggestion") {
  const so::Config config =
      read(R"({"gradient_cliping": 2, "stage": 3, "colour": 1, "aio": {"a": 1, "b": 2},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 3774873.6, "offload_param": {"device": "cpu"}}})");
  CHECK(has_note(
      config, "gradient_cliping is not known, and has no effect. Did you mean gradient_clipping?"));
  CHECK(has_note(config, "Did you mean zero_optimization.stage?"));
  CHECK(has_note(config, "no effect here: aio, zero_optimization.reduce_bucket_size"));
  CHECK(has_note(config, "offload_param.device has no effect below stage 3"));
  CHECK_FALSE(has_note(config, "would refuse"));
  CHECK_FALSE(has_note(read(R"({"zero_optimization": {"stage": 2, "compute_grad_norm": true,
    "parameter_alignment": true, "retain_gpu_grad_partition_until_step": true}})"),
                       "would refuse"));
  CHECK(has_note(read(R"({"zero_optimization": {"stag": 2}})"),
                 "zero_optimization.stage? (DeepSpeed would refuse it)"));
  CHECK_FALSE(has_note(config, "colour is not known, and has no effect. Did"));
  CHECK(config.offload.value == Offload::none);
}

TEST_CASE("NVMe offload, a share of it and quantized weights become options") {
  const so::ConfigValues rest{.lr = 1, .weight_decay = 0};
  const so::Config config =
      read(R"({"zero_optimization": {"stage": 3, "zero_quantized_weights": true,
    "offload_optimizer": {"device": "nvme", "nvme_path": "/scratch", "ratio": 0.25}}})",
           rest);
  CHECK(config.offload.value == Offload::disk);
  const so::Options options = options_of(config, {});
  CHECK(options.offload_path == "/scratch");
  CHECK(options.offload_ratio == 0.25);
  CHECK(options.gather == so::Gather::int8);

  const std::string yaml =
      "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n"
      "  offload_optimizer_device: nvme\n  offload_optimizer_nvme_path: none\n"
      "  offload_param_device: nvme\n  offload_param_nvme_path: /scratch\n";
  CHECK(read(yaml).offload.value == Offload::disk_all);
  CHECK(read(yaml).offload_path.value == "/scratch");
  CHECK(has_note(read(yaml), "the weight shards in host memory"));
  CHECK_FALSE(read(yaml, {.offload = Offload::cpu}).offload_path.value);
  CHECK(has_note(read(R"({"zero_optimization": {"stage": 2, "zero_quantized_weights": true}})"),
                 "has no effect below stage 3"));
}

TEST_CASE(
    "what cannot be honoured or understood is an error with the file, the key and the remedy") {
  check_refused(
      R"({"zero_optimization": {"offload_optimizer": {"device": "tape"}}})",
      {"config:1 zero_optimization.offload_optimizer.device is 'tape'", "cpu, nvme or none"});
  check_refused(R"({"zero_optimization": {"zero_quantized_gradients": true}})",
                {"zero_quantized_gradients", "unquantized"});
  check_refused(R"({"zero_optimization": {"offload_optimizer": {"device": "cpu", "ratio": 2}}})",
                {"ratio", "0 to 1"});
  check_refused(R"({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"},
    "offload_optimizer": {"device": "cpu", "ratio": 0.5}}})",
                {"ratio", "offload_param"});
  check_refused(R"({"optimizer": {"type": "Lamb"}})",
                {"optimizer.type is 'Lamb'", "Adam and AdamW"});
  check_refused(R"({"optimizer": {"params": {"lr": 1}}})", {"needs a type"});
  check_refused(R"({"optimizer": {"type": "Adam", "params": {"amsgrad": true}}})", {"AMSGrad"});
  check_refused(R"({"optimizer": {"type": "Adam", "params": {"maximize": true}}})", {"minimizes"});
  for (const std::string betas : {"[0.9]", "[0,9, 0,95]"}) {
    check_refused(R"({"optimizer": {"type": "Adam", "params": {"betas": )" + betas + "}}}",
                  {"list of two"});
  }
  check_refused(R"({"fp16": {"enabled": true}, "elasticity": {"enabled": true}})",
                {"elasticity.enabled", "train_batch_size"});
  check_refused(R"({"train_batch_size": 8, "sequence_parallel_size": 2})",
                {"sequence parallelism"});
  check_refused(R"({"scheduler": {"type": "OneCycle"}})",
                {"scheduler.type is 'OneCycle'", "Options::schedule"});
  check_refused(R"({"zero_optimization": {"stage": ${stage}}})",
                {"zero_optimization.stage is '${stage}'", "template"});
  check_refused(R"({"zero_optimization": {"stage": 4}})", {"from 0 to 3"});
  check_refused(R"({"fp16": {"enabled": true}, "bf16": {"enabled": true}})",
                {"bf16.enabled is true", "fp16.enabled"});
  check_refused(R"({"fp16": true})", {"must be a section"});
  check_refused(R"({"gradient_clipping": [1]})", {"must be one value"});
  check_refused(R"({"gradient_clipping": "1,5"})", {"must be a number"});
  check_refused(R"({"gradient_accumulation_steps": 2.5})",
                {"gradient_accumulation_steps is '2.5'", "whole number"});
  check_refused("{\"gradient_clipping\": 1,\n\"gradient_clipping\": 2}",
                {"config:2", "given twice"});
  check_refused(R"({"gradient_clipping": 1 "fp16": {}})", {"comma"});
  check_refused(R"({"gradient_clipping": 1)", {"expected"});
  check_refused("distributed_type: MEGATRON_LM", {"distributed_type is 'MEGATRON_LM'"});
  check_refused("distributed_type: NO\nmixed_precision: fp8", {"mixed_precision is 'fp8'"});
  for (const std::string blank : {"{{ stage }}", "{stage}"}) {
    check_refused("distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: " + blank + "\n",
                  {"config:3 deepspeed_config.zero_stage is '" + blank, "template"});
  }
  check_refused("a: &a {zero_stage: 3}\ndeepspeed_config:\n  <<: *a", {"config:3", "merge"});
  check_refused("distributed_type: NO\nparallelism_config: {parallelism_config_tp_size: 4}",
                {"tensor parallelism"});
  check_refused(R"({"fp16": {"enabled": true}, "tensor_parallel": {"tp": {"tp_size": 4}}})",
                {"tensor parallelism"});
  check_refused("deepspeed_config:\n\tzero_stage: 3", {"tabs"});
  check_refused("a: [", {"neither JSON nor YAML"});
  for (const char* text : {"", "{}", "[1]", "some words", R"({"hidden_size": 768})"})
    check_refused(text, {"no DeepSpeed or accelerate config"});
}

TEST_CASE("a fallback does not turn on a precision that the file has off") {
  const std::string text = R"({"fp16": {"enabled": "auto"}, "bf16": {"enabled": false}})";
  CHECK(read(text, {}, {.precision = DType::bf16}).precision.value == DType::fp32);
  CHECK(read(text, {}, {.precision = DType::fp16}).precision.value == DType::fp16);
  CHECK(has_note(read(text, {.precision = DType::bf16}), "bf16 overrides false"));
}

TEST_CASE("size and nesting have limits") {
  check_refused(std::string(2'000'000, ' '), {"the limit is 1048576"});
  check_refused("{a:" + std::string(100'000, '['), {"nested more than 32"});
  check_refused("a: &a [*a]", {"nested more than 32"});
  check_refused("a: " + std::string(400'000, '[') + std::string(400'000, ']'),
                {"nested more than 32"});
  std::string dashes;
  for (int i = 0; i < 400'000; ++i) dashes += "- ";
  check_refused("a:\n" + dashes + "1", {"nested more than 32"});
  std::string doubling = "a0: &a0 [1]\n";
  for (int i = 1; i < 30; ++i) doubling += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  check_refused(doubling, {"more than 10000 values"});
}

TEST_CASE("dispatch builds the optimizer that the config names, for the group's size") {
  const TwoUnits m;
  const std::string text =
      R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "fp16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "cpu_offload": true}})";
  const auto is_expected = []<class Optimizer>(Optimizer& opt) {
    return std::same_as<Optimizer, so::Optimizer<so::Stage2, so::Fp16, so::CpuOffload>> &&
           opt.options().accumulation_steps == 4;
  };
  run_ranks(2, [&](so::Group& group) {
    CHECK(so::dispatch(read(text, {.precision = DType::fp16}), group, m.model, is_expected));
    CHECK(so::dispatch<so::Fp16>(read(text), group, m.model, is_expected));
    check_error([&] { so::dispatch(read(text), group, m.model, is_expected); },
                {"precision has no value", "fp16.enabled"});
    check_error(
        [&] {
          so::dispatch<so::Fp16>(read(text, {.precision = DType::bf16}), group, m.model,
                                 is_expected);
        },
        {"is bf16 (caller)", "fp16 alone"});
  });
}

}  // namespace
}  // namespace test
