#include "command/run.hpp"

namespace test {
namespace {

constexpr const char* unet = "plan " SHARDOPT_TESTS_DIR "/shapes/sd15-unet.tsv --ranks 6";

TEST_CASE("config shows what was understood, and refuses on standard error") {
  const ScratchFolder folder;
  const std::string file = folder / "ds";
  write_file(
      file, R"({"train_batch_size": 32, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0,
                       "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3, "cpu_offload_param": true}})");
  const auto open = command_json("config " + file);
  CHECK(nlohmann::json{open["stage"], open["precision"], open["offload"], open["max_grad_norm"],
                       open["accumulation_steps"]} ==
        nlohmann::json{3, "auto", "cpu-all", nullptr, "auto"});
  CHECK(open["sources"]["stage"] == file + ":2 zero_optimization.stage");
  CHECK(command_json("config --ranks 4 " + file)["accumulation_steps"] == 4);
  check_command_fails("config --json --ranks 3 " + file, "ranks = 3");
  CHECK(command_json(fmt::format("plan {}/fixtures/pretrained --ranks 4 --config {}",
                                 SHARDOPT_TESTS_DIR, file))["offload"] == "cpu-all");
}

TEST_CASE("plan counts the moments of the rule that a flag or a config names") {
  const std::string gpt2 = "plan " SHARDOPT_TESTS_DIR "/shapes/gpt2-small.tsv --ranks 1 --stage 1 ";
  const auto bytes_each = [&](const std::string& flags) {
    return command_json(gpt2 + flags)["device"]["moments"].get<double>() / 124'439'808;
  };
  const double with_muon = 8 - (4.0 * 12 * 12 * 768 * 768 / 124'439'808);
  CHECK(bytes_each("--rule sgd") == 0);
  CHECK(bytes_each("--rule sgd-momentum") == 4);
  CHECK(bytes_each("--rule Lion") == 4);
  CHECK(bytes_each("--rule adam8bit") == bytes_each("--adam8bit"));
  CHECK(bytes_each("--rule muon") == doctest::Approx(with_muon));
  check_command_fails(gpt2 + "--rule lamb", "--rule");
  check_command_fails(gpt2 + "--rule lion --adam8bit", "no effect");
  const ScratchFolder folder;
  const std::string file = folder / "ds";
  write_file(file, R"({"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}})");
  CHECK(bytes_each("--config " + file) == 4);
  CHECK(bytes_each("--rule adam --config " + file) == 8);
}

TEST_CASE("the UNet's bytes are the library's plan, and fall with the stage to near 18 / N") {
  const so::Model model = read_shapes("sd15-unet");
  const auto plans = command_json(unet)["plans"];
  const std::vector<Policies> all = all_policies(so::DType::bf16);
  REQUIRE(plans.size() == all.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    const so::MemoryPlan planned =
        plan(all[i], model, {}, 6, {so::DeviceKind::cuda, so::TransportKind::nccl});
    CHECK(plans[i]["device_bytes"] == planned.device_bytes());
    CHECK(plans[i]["host_bytes"] == planned.host_bytes());
    if (i > 0 && i < 4) CHECK(plans[i]["device_bytes"] < plans[i - 1]["device_bytes"]);
  }
  const auto parameters = static_cast<double>(model.elements());
  CHECK(plans[3]["device_bytes"] < 1.25 * 18 / 6 * parameters);
  // The ZeRO paper: two passes over the weights below stage 3, and three at it.
  CHECK(plans[2]["wire_bytes"].get<double>() ==
        doctest::Approx(2 * 2 * parameters * 5 / 6).epsilon(1e-3));
  CHECK(plans[3]["wire_bytes"].get<double>() ==
        doctest::Approx(3 * 2 * parameters * 5 / 6).epsilon(1e-3));
  CHECK(command_json(unet + std::string(" --stage 2 --device cpu"))["device_bytes"] ==
        plan(all[2], model, {}, 6).device_bytes());
  CHECK(command(unet).find("activations are not counted") != std::string::npos);
}

TEST_CASE("--fit names the setting with the least traffic that fits") {
  const auto chosen = [](const char* size) {
    const auto answer = command_json(fmt::format("{} --fit '{}'", unet, size));
    return fmt::format("{} {}", answer["stage"].dump(), answer["offload"].get<std::string>());
  };
  CHECK(chosen("11GB") == "2 none");
  CHECK(chosen("3 GiB") == "2 cpu");
  CHECK(chosen("1.5gb") == "3 cpu");
  check_command_fails(unet + std::string(" --fit 10MB"), "nothing fits");
  check_command_fails(unet + std::string(" --fit much"), "is no size");
  check_command_fails(unet + std::string(" --stage 2 --offload cpu-all"), "needs stage 3");
}

TEST_CASE("--fit turns to a leaner precision and rule, and says what they give up") {
  const std::string llama =
      "plan " SHARDOPT_TESTS_DIR "/shapes/llama2-7b.tsv --ranks 8 --offload none --fit ";
  const auto chosen = [&](const char* size) {
    const auto answer = command_json(llama + size);
    return fmt::format("{} {}", answer["precision"].get<std::string>(), answer["adam8bit"].dump());
  };
  CHECK(chosen("20GiB") == "bf16 false");
  CHECK(chosen("15GiB") == "bf16-lean false");
  CHECK(chosen("11GiB") == "bf16-lean true");
  CHECK(command_json(llama + "20GiB")["alternatives"].size() == 2);
  CHECK(command(llama + "11GiB").find("gives up Adam's exact moments") != std::string::npos);
  check_command_fails(llama + "15GiB --precision bf16 --rule adam", "nothing fits");
}

TEST_CASE("a plan parts the traffic by machine, and --fit picks the shard size") {
  const std::string llama =
      "plan " SHARDOPT_TESTS_DIR
      "/shapes/llama2-7b.tsv --ranks 64 --ranks-per-machine 8 --accumulation 4 --stage 3 ";
  constexpr double eighth = 6'738'415'616.0 / 8;
  const auto hybrid = command_json(llama + "--shard-size 8");
  CHECK(hybrid["within_machine_bytes"].get<double>() ==
        doctest::Approx(4 * 3 * 2 * 7 * eighth).epsilon(1e-3));
  CHECK(hybrid["between_machines_bytes"].get<double>() ==
        doctest::Approx((4 + 2) * eighth * 7 / 8).epsilon(1e-3));
  CHECK(command_json(llama + "--offload none --fit 80GB")["shard_size"] == 8);
  CHECK(command_json(llama + "--offload none --fit 7GiB")["shard_size"] == 16);
  check_command_fails(llama + "--shard-size 12", "These do: 1, 2, 4, 8, 16, 32, 64");
  // One group of all ranks would send less, but is more than NCCL's reduction serves.
  CHECK(command_json(
            "plan " SHARDOPT_TESTS_DIR "/shapes/llama2-7b.tsv --ranks 4096 "
            "--ranks-per-machine 1024 --stage 3 --offload none --fit 80GB")["shard_size"] <= 2048);
}

TEST_CASE(
    "a config's shard size that cannot work is an error, and one that is unknown has a note") {
  const ScratchFolder folder;
  const std::string file = folder / "config";
  write_file(file, R"({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 3}})");
  check_command_fails("config --ranks 8 " + file, "does not divide");
  write_file(file, "distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}");
  CHECK(command("plan " SHARDOPT_TESTS_DIR "/shapes/gpt2-small.tsv --ranks 8 --config " + file)
            .find("It will shard over all ranks") != std::string::npos);
}

TEST_CASE("a plan says what it leaves out of the model, and what it does not know in the config") {
  const ScratchFolder folder;
  write_safetensors(folder / "model", {{"scale", raw_tensor({1}, {1})},
                                       {"weight", {"F8_E4M3", {2048}, std::string(2048, 'x')}}});
  write_file(folder / "config", R"({"zero_optimization": {"stage": 2}, "bf16": {"enable": true}})");
  const std::string text =
      command(fmt::format("plan {0}/model --ranks 2 --config {0}/config", folder.string()));
  CHECK(text.find("2.00 KiB in all, such as 'weight' (F8_E4M3)") != std::string::npos);
  CHECK(text.find("Did you mean bf16.enabled?") != std::string::npos);
}

TEST_CASE("tables are read as people save them, and grouped by number or by pattern") {
  const ScratchFolder folder;
  const auto plan_of = [&](const std::string& table, const char* flags = "") {
    write_file(folder / "table", table);
    return fmt::format("plan {}/table --ranks 2 --stage 3 {}", folder.string(), flags);
  };
  const std::string clean =
      "embed.weight\t1000x3\nh.0.a.weight\t20\nh.0.b.weight\t4x5\nh.1.a.weight\t[]\n";
  const auto expected = command_json(plan_of(clean));
  CHECK(expected["parameters"] == 3041);
  CHECK(expected["units"] == 3);
  CHECK(command_json(plan_of("\xEF\xBB\xBFname;shape\r\n# note\r\n\r\n\"embed.weight\",\"[1000, "
                             "3]\"\r\nh.0.a.weight: torch.Size([20])\r\n"
                             "h.0.b.weight; 4 X 5;;\r\nh.1.a.weight ()")) == expected);
  CHECK(command_json(plan_of(clean, "--unit '^h'"))["units"] == 2);
  CHECK(command_json(plan_of(clean, "--frozen embed --frozen 'h.0.*b'"))["frozen_parameters"] ==
        3020);
  check_command_fails(plan_of(clean, "--frozen vae"), "matches no tensor");
  check_command_fails(plan_of(clean, "--frozen '*a'"), "no regular expression");
  check_command_fails(plan_of(clean + "x\t1,024\n"), "line 5");
  check_command_fails(plan_of(clean + "x\t-4\n"), "line 5");
  check_command_fails(plan_of(clean + "x\t3072x\n"), "line 5");
  check_command_fails(plan_of("x.weight\tVxD\n" + clean), "line 1");
  check_command_fails(plan_of(clean + clean), "listed twice");
  check_command_fails(plan_of(""), "no tensors");
}

TEST_CASE("experts belong to their layer's unit, and other nested numbers get a note") {
  const ScratchFolder folder;
  std::string table;
  for (int layer = 0; layer < 3; ++layer) {
    table += fmt::format("layers.{}.moe.gate.weight 8x64\n", layer);
    for (int expert = 0; expert < 8; ++expert)
      table += fmt::format("layers.{}.moe.experts.{}.w1.weight 512x64\n", layer, expert);
  }
  write_file(folder / "moe", table);
  const std::string moe = fmt::format("plan {}/moe --ranks 8", folder.string());
  CHECK(command_json(moe)["units"] == 3);
  CHECK(command_json(moe) == command_json(moe + " --unit 'layers.[0-9]+'"));
  CHECK(command_json(moe + " --unit '.*experts.[0-9]+'")["units"] == 3 * (8 + 1));
  CHECK(command(unet).find("leases all of 'down_blocks.0' at once") != std::string::npos);
}

TEST_CASE("a head that may be tied is asked about, and --skip leaves tensors out") {
  const ScratchFolder scratch;
  write_file(scratch / "table",
             "wte.weight 50x4\nh.0.weight 4x4\nh.0.cache 7\nlm_head.weight 50x4\n");
  const std::string plan = fmt::format("plan {} --ranks 2", (scratch / "table").string());
  CHECK(command(plan).find("If they are tied, give --skip 'lm_head.weight'") != std::string::npos);
  const auto skipping = command_json(plan + " --skip lm_head.weight --skip cache");
  CHECK(skipping["parameters"] == (50 * 4) + (4 * 4));
  CHECK(skipping["notes"].dump().find("tied") == std::string::npos);
  check_command_fails(plan + " --skip absent", "matches no tensor");
}

TEST_CASE("stored masks and running statistics are not counted, unless they are frozen") {
  const ScratchFolder folder;
  write_safetensors(folder / "model.safetensors",
                    {{"h.0.attn.bias", raw_tensor(Values(9), {1, 1, 3, 3})},
                     {"h.0.attn.c_attn.bias", raw_tensor(Values(5), {5})},
                     {"h.0.attn.masked_bias", raw_tensor({1}, {})},
                     {"h.1.attn.bias", raw_tensor(Values(2), {2})},
                     {"norm.running_var", raw_tensor(Values(4), {4})}});
  const std::string arguments = fmt::format("plan {} --ranks 2", folder.string());
  CHECK(command_json(arguments)["parameters"] == 5 + 2);
  CHECK(command(arguments).find("not counted: 3 in all, such as 'h.0.attn.bias'") !=
        std::string::npos);
  CHECK(command_json(arguments + " --frozen '0.attn.bias'")["frozen_parameters"] == 9);
}

TEST_CASE("a file that holds part of a model, or none, says what to give") {
  const ScratchFolder folder;
  const auto plan_of = [&](const char* name) {
    return fmt::format("plan {} --ranks 2", (folder / name).string());
  };
  const char* shard = "model-00002-of-00003.safetensors";
  write_safetensors(folder / shard, {{"a.lora_A.weight", raw_tensor({1}, {1})}});
  for (const char* name : {shard, ""}) check_command_fails(plan_of(name), "one shard of 3");
  write_file(folder / "model.safetensors.index.json",
             fmt::format(R"({{"weight_map": {{"a.lora_A.weight": "{}"}}}})", shard));
  CHECK(command(plan_of("")).find("LoRA's tensors alone") != std::string::npos);

  for (const char* text : {R"({"model_type": "resnet", "depths": [3, 4, 6, 3]})",
                           R"({"n_embd": 768, "n_layer": 12})"}) {
    write_file(folder / "config.json", text);
    check_command_fails(plan_of("config.json"), "give the safetensors file");
  }
  write_file(folder / "pytorch_model.bin", std::string("PK\3\4\0\0", 6));
  check_command_fails(plan_of("pytorch_model.bin"), "neither safetensors nor text");
}

TEST_CASE("a plan names the limit on ranks where it holds, and counts in the singular") {
  const ScratchFolder folder;
  write_file(folder / "table", "w 1");
  const auto text = [&](const char* flags) {
    return command(fmt::format("plan {}/table --stage 3 {}", folder.string(), flags));
  };
  CHECK(text("--ranks 1").starts_with("1 parameter (0 frozen) in 1 unit; 1 rank,"));
  CHECK(text("--ranks 2049").find("up to 2048 ranks") != std::string::npos);
  for (const char* flags :
       {"--ranks 2048", "--ranks 8192 --device cpu", "--ranks 8192 --shard-size 8"})
    CHECK(text(flags).find("up to 2048 ranks") == std::string::npos);
}

}  // namespace
}  // namespace test
