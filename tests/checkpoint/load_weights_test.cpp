#include <sys/stat.h>

#include "support/checkpoints.hpp"
#include "support/deferred_device.hpp"

namespace test {
namespace {

TEST_CASE("shards that transformers wrote load by folder or by index, with their tied head") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  model.add_alias(model.add_param(unit, "lm_head.weight", {40, 8}), "transformer.wte.weight");
  model.add_param(unit, "transformer.h.0.mlp.c_proj.weight", {32, 8}, {.frozen = true});
  model.add_param(model.add_unit("last"), "transformer.ln_f.bias", {8});
  const fs::path folder = SHARDOPT_TESTS_DIR "/fixtures/pretrained";
  for (const Policies& policies : all_policies(so::DType::fp16)) {
    train({3, policies, {}, deferred_machine(WorkOrder::newest_first)}, model,
          [&](TestOptimizer& opt, so::Group&) {
            const so::LoadedWeights loaded = load_weights(
                opt, policies.stage < 2 ? folder : folder / "model.safetensors.index.json");
            CHECK(loaded.unused.size() == 13);
            for (const so::ParamId param : model.params()) {
              Values expected(static_cast<std::size_t>(model.shape(param).elements()));
              for (std::size_t i = 0; i < expected.size(); ++i)
                expected[i] = static_cast<float>((expected.size() + i) % 256);
              CHECK(opt.master_weight(param) == expected);
              CHECK(opt.weight(param) == expected);
            }
          });
  }
}

TEST_CASE("each type loads into each precision, unaligned and in many chunks") {
  so::Model model;
  const so::ParamId param = model.add_param(model.add_unit("unit"), "weight", {1001, 1201});
  const Values values = noise(1, model.elements());
  const ScratchFolder folder;
  int stage = 0;
  for (const so::DType stored : {so::DType::fp32, so::DType::fp16, so::DType::bf16}) {
    write_safetensors(folder / "w.safetensors",
                      {{"odd", {"U8", {3}, "abc"}},
                       {"weight", raw_tensor(values, {1001, 1201}, stored)},
                       {"new", {"F4", {2}, "a"}}});
    for (const so::DType precision : {so::DType::fp16, so::DType::bf16}) {
      train({2, {stage++ % 4, precision}, {.ema = {.decay = 0.9}}}, model,
            [&](TestOptimizer& opt, so::Group&) {
              CHECK(load_weights(opt, folder).unused == Names{"new", "odd"});
              Values expected = values;
              for (float& value : expected) value = rounded(value, stored);
              CHECK((opt.master_weight(param) == expected));
              CHECK((opt.ema_weight(param) == expected));
              for (float& value : expected) value = rounded(value, precision);
              CHECK((opt.weight(param) == expected));
            });
    }
  }
}

TEST_CASE("a prefix picks one network of the model, and allow_missing leaves an adapter alone") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  for (const char* name : {"unet.w", "unet.lora", "text.w"}) model.add_param(unit, name, {2});
  const ScratchFolder folder;
  const fs::path file = folder / "w.safetensors";
  write_safetensors(file, {{"w", raw_tensor({3, 4}, {2})}});
  train({}, model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(1);
    check_error<so::FileError>([&] { load_weights(opt, file, {.allow_missing = true}); },
                               {"no tensor has a name", "such as 'w'", "prefix"});
    check_error([&] { load_weights(opt, file, {.prefix = "vae."}); }, {"prefix 'vae.'"});
    check_error<so::FileError>([&] { load_weights(opt, file, {.prefix = "unet."}); },
                               {"'lora' is missing"});
    CHECK(load_weights(opt, file, {.prefix = "unet.", .allow_missing = true}).missing ==
          Names{"unet.lora"});
    CHECK(opt.weight(model.param("unet.w")) == Values{3, 4});
    CHECK(opt.weight(model.param("unet.lora")) == Values{1, 1});
    CHECK(opt.weight(model.param("text.w")) == Values{1, 1});
  });
}

TEST_CASE("all that does not fit is listed, and nothing is loaded") {
  TwoUnits m;
  for (const char* name : {"absent", "misshapen", "integers"})
    m.model.add_param(m.first, name, {2});
  m.model.add_alias(m.a, "a.tied");
  m.model.add_alias(m.b, "b.tied");
  Values other = TwoUnits::all(2);
  other.back() = 3;
  const ScratchFolder folder;
  write_safetensors(folder / "model.safetensors",
                    {{"a", raw_tensor(TwoUnits::all(2), {700})},
                     {"a.tied", raw_tensor(TwoUnits::all(2), {700}, so::DType::bf16)},
                     {"b", raw_tensor(TwoUnits::all(2), {700})},
                     {"b.tied", raw_tensor(other, {700})},
                     {"misshapen", raw_tensor({1, 2}, {1, 2})},
                     {"integers", {"I8", {2}, "ab"}}});
  train({3}, m.model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(1);
    check_error<so::FileError>(
        [&] { load_weights(opt, folder); },
        {"'b' and 'b.tied' differ", "'absent' is missing",
         "'misshapen' has shape [1, 2], but the model's has [2]", "'integers' is I8"});
    CHECK(opt.master_weight(m.a) == TwoUnits::all(1));
  });
}

TEST_CASE("rename maps a file's names, and the error suggests the prefix that would fit") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  for (const char* name : {"net.embed.weight", "net.norm.weight"}) model.add_param(unit, name, {1});
  const ScratchFolder folder;
  write_safetensors(folder / "bare.safetensors", {{"embed.weight", raw_tensor({1}, {1})},
                                                  {"norm.weight", raw_tensor({2}, {1})}});
  const fs::path file = folder / "bert.safetensors";
  write_safetensors(file, {{"bert.embed.weight", raw_tensor({3}, {1})},
                           {"bert.norm.gamma", raw_tensor({4}, {1})},
                           {"head.norm.weight", raw_tensor({5}, {1})},
                           {"bert.pool.bias", raw_tensor({6}, {1})}});
  const auto rename = [](std::string name) {
    if (name.ends_with("gamma")) name.replace(name.size() - 5, 5, "weight");
    return name.starts_with("bert.") ? name.substr(5) : "";
  };
  train({}, model, [&](TestOptimizer& opt, so::Group& group) {
    check_error<so::FileError>([&] { load_weights(opt, folder / "bare.safetensors"); },
                               {R"(.prefix = "net.", 2 of them)"});
    check_error<so::FileError>([&] { load_weights(opt, file, {.prefix = "net."}); },
                               {".rename that takes the prefix 'bert.' off"});
    CHECK(load_weights(opt, file, {.prefix = "net.", .rename = rename}).unused ==
          Names{"bert.pool.bias", "head.norm.weight"});
    CHECK(opt.weight(model.params()[0]) == Values{3});
    CHECK(opt.weight(model.params()[1]) == Values{4});

    const auto check_refused = [&](const auto& bad, std::string_view message) {
      check_error<so::FileError>(
          [&] { load_weights(opt, file, {.allow_missing = true, .rename = bad}); }, {message});
    };
    check_refused([](const std::string&) { return "net.norm.weight"; }, "two different tensors");
    check_refused(
        [&](const std::string& name) {
          return name == "bert.pool.bias" ? model.name(model.params()[group.rank() == 0 ? 0 : 1])
                                          : "";
        },
        "their rename differs");
  });
}

TEST_CASE("allow_resize loads the rows that both have, and leaves no row unset") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  const so::ParamId grown = model.add_param(unit, "grown", {130, 7});
  const so::ParamId shrunk = model.add_param(unit, "shrunk", {600}, {.frozen = true});
  const Values values = noise(1, 700);
  const ScratchFolder folder;
  write_safetensors(folder / "model.safetensors", {{"grown", raw_tensor(values, {100, 7})},
                                                   {"shrunk", raw_tensor(values, {700})}});
  write_safetensors(folder / "wide.safetensors", {{"grown", raw_tensor(values, {70, 10})},
                                                  {"shrunk", raw_tensor(values, {700, 1})}});
  Values padded = values;
  padded.resize(910, 5);
  for (const Policies& policies : all_stages()) {
    train({3, policies}, model, [&](TestOptimizer& opt, so::Group&) {
      const so::LoadOptions resizing{.allow_resize = true};
      check_error<so::FileError>([&] { load_weights(opt, folder); }, {"allow_resize"});
      check_error<so::FileError>([&] { load_weights(opt, folder, resizing); },
                                 {"only 100 of the model's 130 rows", "initialize"});
      opt.set_weight(grown, Values(910, 5));
      check_error<so::FileError>([&] { load_weights(opt, folder / "wide.safetensors", resizing); },
                                 {"'grown' has shape [70, 10]", "'shrunk' has shape [700, 1]"});
      CHECK(load_weights(opt, folder, resizing).resized == Names{"grown", "shrunk"});
      CHECK(opt.weight(grown) == padded);
      CHECK(opt.weight(shrunk) == Values(values.begin(), values.begin() + 600));
    });
  }
}

TEST_CASE("a file's bad number is named, and the optimizer is then as it was") {
  const TwoUnits m;
  const ScratchFolder folder;
  for (const float bad : {70000.0F, NAN}) {
    Values values = TwoUnits::all(3);
    values.back() = bad;
    write_safetensors(folder / "model.safetensors", {{"a", raw_tensor(TwoUnits::all(3), {700})},
                                                     {"b", raw_tensor(values, {700})}});
    train({3, {3, so::DType::fp16}}, m.model, [&](TestOptimizer& opt, so::Group&) {
      const auto load = [&] { load_weights(opt, folder); };
      check_error<so::FileError>(load, {"'b' would hold", "element 699"});
      check_error([&] { opt.weight(m.a); }, {"never set"});
      opt.set_all(1);
      check_error<so::FileError>(load, {"'b' would hold"});
      CHECK(opt.weight(m.a) == TwoUnits::all(1));
      CHECK(opt.master_weight(m.b) == TwoUnits::all(1));
    });
  }
}

TEST_CASE("a checkpoint gives its weights alone, to any rule, and damage to them is found") {
  const Script script = standard_script(1, 2);
  const ScratchFolder run;
  std::vector<Values> masters;
  train({3, {2, so::DType::fp16}, script.options}, script.model,
        [&](TestOptimizer& opt, so::Group& group) {
          play_part(script, opt, group, 0, 1);
          save(opt, run, {.frozen = false});
          const Outcome outcome = play_part(script, opt, group, 1, 2);
          save(opt, run, {.background = true});
          load_weights(opt, run);
          for (const so::ParamId param : script.model.params()) {
            const Values master = opt.master_weight(param);
            CHECK(master == outcome.masters[param.index()]);
            if (group.rank() == 0) masters.push_back(master);
          }
        });
  CHECK(so::list_weights(run).size() == script.model.params().size());
  train({2, all_8bit_policies().back()}, script.model, [&](TestOptimizer& opt, so::Group& group) {
    CHECK(load_weights(opt, run).unused.empty());
    CHECK(opt.step_count() == 0);
    for (const so::ParamId param : script.model.params()) {
      CHECK(opt.master_weight(param) == masters[param.index()]);
      if (!script.model.options(param).frozen)
        CHECK(opt.moment(param, "exp_avg") == Values(masters[param.index()].size(), 0));
    }
    const fs::path first = list_checkpoints(run).front().folder;
    Names frozen;
    for (const so::ParamId param : script.model.params()) {
      if (script.model.options(param).frozen) frozen.push_back(script.model.name(param));
    }
    CHECK(load_weights(opt, first, {.allow_missing = true}).missing == frozen);
    check_error<so::FileError>([&] { load_weights(opt, run / "step-000009"); }, {"steps in"});
    if (group.rank() == 0) {
      std::string bytes = read_file(first / "rank-00001.safetensors");
      ++bytes.back();
      write_file(first / "rank-00001.safetensors", bytes);
    }
    check_error<so::FileError>([&] { load_weights(opt, first, {.allow_missing = true}); },
                               {"is damaged"});
  });
}

void check_file_refused(const fs::path& path, std::string_view message) {
  so::Model model;
  model.add_param(model.add_unit("unit"), "w", {1});
  train({1}, model, [&](TestOptimizer& opt, so::Group&) {
    check_error<so::FileError>([&] { load_weights(opt, path); },
                               {path.parent_path().string(), message});
  });
}

TEST_CASE("a file that is no valid safetensors is refused with the reason") {
  const auto entry = [](const char* shape, const char* offsets) {
    return fmt::format(R"({{"dtype":"F32","shape":{},"data_offsets":{}}})", shape, offsets);
  };
  const auto file = [&](const char* shape, const char* offsets, std::size_t bytes,
                        const std::string& more = "") {
    return safetensors_bytes(R"({"w":)" + entry(shape, offsets) + more + "}",
                             std::string(bytes, 0));
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "too few"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"PK\x03\x04 a zip archive", "PyTorch"},
      {std::string(8, '\xFF'), "limit of 100000000 bytes"},
      {file("[1]", "[0,4]", 4).substr(0, 20), "cut short"},
      {file("[1]", "[0,4]", 3), "cut short"},
      {file("[1]", "[0,4]", 5), "header describes"},
      {file("[1]", "[4,8]", 8), "gap"},
      {file("[1]", "[0,4]", 4, R"(,"x":)" + entry("[1]", "[0,4]")), "overlap"},
      {file("[1]", "[0,4]", 4, R"(,"w":)" + entry("[1]", "[0,4]")), "'w' appears twice"},
      {file("[1]", "[0,4]", 4, R"(,"__metadata__":{"a":1})"), "must be a string"},
      {file("[2]", "[0,4]", 4), "tensor 'w': its offsets span 4"},
      {file("[1]", "[4,0]", 4), "span -4"},
      {file("[1]", "[0]", 4), "list of two"},
      {file("[-1]", "[0,4]", 4), "whole number"},
      {file("[1]", "[0,18446744073709551615]", 4), "whole number"},
      {file("[0,4294967296,4294967296]", "[0,0]", 0), "2^48"},
      {file("[1e999]", "[0,4]", 4), "bad JSON"},
      {safetensors_bytes("[]", ""), "must be an object"},
      {safetensors_bytes(std::string(1'000'000, '['), ""), "nested"}};
  const ScratchFolder folder;
  for (const auto& [bytes, message] : cases) {
    write_file(folder / "w.safetensors", bytes);
    check_file_refused(folder / "w.safetensors", message);
  }
  check_file_refused(folder / "absent", "No such file");
  REQUIRE(mkfifo((folder / "pipe").c_str(), 0600) == 0);
  check_file_refused(folder / "pipe", "is not a file");
}

TEST_CASE(
    "a folder's only set of weights is found under any name, and a config is not taken for it") {
  const ScratchFolder folder;
  write_file(folder / "config.json", R"({"model_type": "gpt2"})");
  check_file_refused(folder / "config.json", "Give the model's folder");
  check_file_refused(folder / "", "no other safetensors file");
  for (const char* name : {"1", "2"}) {
    write_safetensors(folder / fmt::format("model.fp16-0000{}-of-00002.safetensors", name),
                      {{name, raw_tensor({1}, {1})}});
  }
  write_file(folder / "model.safetensors.index.fp16.json",
             R"({"weight_map": {"1": "model.fp16-00001-of-00002.safetensors",
                                "2": "model.fp16-00002-of-00002.safetensors"}})");
  CHECK(so::list_weights(folder).size() == 2);
  write_safetensors(folder / "model.bf16.safetensors", {});
  check_file_refused(folder / "", "2 others");
}

TEST_CASE("an index names only files beside it, which must hold what it says") {
  const ScratchFolder folder;
  fs::create_directory(folder / "model");
  write_safetensors(folder / "outside.safetensors", {{"w", raw_tensor({1}, {1})}});
  write_safetensors(folder / "model/other.safetensors", {{"x", raw_tensor({1}, {1})}});
  const fs::path index = folder / "model/model.safetensors.index.json";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"../outside.safetensors", "not the plain name"},
      {folder / "outside.safetensors", "not the plain name"},
      {"other.safetensors\\u0000", "'other.safetensors"},
      {"absent.safetensors", "No such file"},
      {"other.safetensors", "lacks 'w'"}};
  for (const auto& [name, message] : cases) {
    write_file(index, fmt::format(R"({{"weight_map": {{"w": "{}"}}}})", name));
    check_file_refused(index, message);
  }
}

}  // namespace
}  // namespace test
