#include "support/checkpoints.hpp"

#include <shardopt/detail/engine/state_dict.hpp>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>
#include <nlohmann/json.hpp>

namespace test {

void train_to(TestOptimizer& opt, std::int64_t step) {
  while (opt.step_count() < step) {
    opt.contribute(opt.model().params().front(), 1);
    opt.step();
  }
}

std::vector<Values> whole_state(TestOptimizer& opt, bool ema) {
  std::vector<Values> all;
  for (const so::ParamId param : opt.model().params()) {
    all.push_back(opt.master_weight(param));
    all.push_back(opt.weight(param));
    if (opt.model().options(param).frozen) continue;
    const std::size_t end = all.size() + 2;  // A rule with fewer moments leaves some empty.
    for (const so::detail::Slot& slot : opt.engine().state_dict().slots(param.index())) {
      if (!slot.follows_weight()) all.push_back(opt.moment(param, slot.name));
    }
    all.resize(end);
    if (ema) all.push_back(opt.ema_weight(param));
  }
  return all;
}

namespace {

/// What `whole_state` must give in another precision, which rounds leases and frozen weights.
std::vector<Values> in_precision(std::vector<Values> state, const Script& script,
                                 const Policies& policies) {
  auto next = state.begin();
  for (const so::ParamId param : script.model.params()) {
    next[1] = next[0];
    const so::ParamOptions& options = script.model.options(param);
    const bool frozen = options.frozen;
    for (float& value : next[1]) {
      const auto ties_away =
          std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x8000U) & 0xFFFF'0000U);
      const so::DType type = options.type.value_or(policies.precision);
      value = policies.lean && !frozen && !options.type ? ties_away : rounded(value, type);
    }
    if (frozen && !options.keeps_master) next[0] = next[1];
    next += frozen ? 2 : 4;
    if (!frozen && script.options.ema.decay > 0) ++next;
  }
  return state;
}

}  // namespace

void check_resumes(const Script& script, std::size_t steps, Job saver,
                   const std::vector<Job>& resumers) {
  const ScratchFolder run;
  const bool ema = script.options.ema.decay > 0;
  std::vector<Values> saved;
  Outcome unbroken;
  const auto take_options = [&](Job& job) {
    const int shard_size = job.options.shard_size;
    job.options = script.options;
    job.options.shard_size = shard_size;
  };
  take_options(saver);
  train(saver, script.model, [&](TestOptimizer& opt, so::Group& group) {
    play_part(script, opt, group, 0, steps);
    std::vector<Values> state = whole_state(opt, ema);
    save(opt, run, {.background = steps % 2 == 1});
    Outcome rest = play_part(script, opt, group, steps, script.steps.size());
    wait_for_save(opt);
    if (group.rank() == 0) saved = std::move(state), unbroken = std::move(rest);
  });

  for (Job job : resumers) {
    INFO("saved by ", saver.ranks, " ranks, ", to_string(saver.policies), ", seed ", script.seed);
    take_options(job);
    train(job, script.model, [&](TestOptimizer& opt, so::Group& group) {
      CHECK(resume(opt, run).has_value());
      CHECK((whole_state(opt, ema) == in_precision(saved, script, job.policies)));
      if (job.options.shard_size != saver.options.shard_size) return;
      if (job.ranks != saver.ranks || to_string(job.policies) != to_string(saver.policies)) return;
      const Outcome rest = play_part(script, opt, group, steps, script.steps.size());
      check_same_bits(rest, unbroken);
      for (std::size_t i = 0; i < rest.results.size(); ++i) {
        CHECK(rest.results[i].lr == unbroken.results[i].lr);
        CHECK(rest.results[i].loss_scale == unbroken.results[i].loss_scale);
        CHECK(rest.results[i].step == unbroken.results[i].step);
      }
    });
  }
}

std::string resealed(const std::string& manifest) {
  const std::string rest = manifest.substr(manifest.find(',') + 1);
  return fmt::format(R"({{"checksum":"{:016x}",{})", XXH3_64bits(rest.data(), rest.size()), rest);
}

RawTensor raw_tensor(const Values& values, std::vector<std::int64_t> shape, so::DType type) {
  const std::map<so::DType, std::string> names = {
      {so::DType::fp32, "F32"}, {so::DType::fp16, "F16"}, {so::DType::bf16, "BF16"}};
  RawTensor tensor{names.at(type), std::move(shape), {}};
  with_element_type(type, [&]<class T>(T) {
    for (const float value : values) {
      const T element(value);
      tensor.bytes.append(reinterpret_cast<const char*>(&element), sizeof element);
    }
  });
  return tensor;
}

std::string safetensors_bytes(const std::string& json, const std::string& data) {
  const std::uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + json + data;
}

void write_safetensors(const fs::path& path,
                       const std::vector<std::pair<std::string, RawTensor>>& tensors) {
  nlohmann::json header = nlohmann::json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data += tensor.bytes;
  }
  write_file(path, safetensors_bytes(header.dump(), data));
}

std::map<std::string, RawTensor> read_safetensors(const fs::path& path) {
  const std::string file = read_file(path);
  std::uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof length);
  nlohmann::json header = nlohmann::json::parse(file.substr(8, length));
  header.erase("__metadata__");
  std::map<std::string, RawTensor> tensors;
  std::size_t total = 8 + length;
  for (const auto& [name, entry] : header.items()) {
    const std::size_t begin = entry["data_offsets"][0];
    const std::size_t end = entry["data_offsets"][1];
    tensors[name] = {entry["dtype"], entry["shape"], file.substr(8 + length + begin, end - begin)};
    total += end - begin;
  }
  CHECK(total == file.size());
  return tensors;
}

}  // namespace test
