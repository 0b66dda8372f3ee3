// inspect, verify and export: a checkpoint with no training job.

#include <set>
#include <shardopt/checkpoint.hpp>
#include <shardopt/detail/checkpoint/export_files.hpp>
#include <shardopt/detail/checkpoint/find_checkpoint.hpp>
#include <shardopt/detail/checkpoint/format_1.hpp>
#include <shardopt/detail/checkpoint/reader.hpp>
#include <shardopt/detail/checkpoint/weight_files.hpp>

#include "commands.hpp"
#include "terminal.hpp"

namespace command {
namespace {

using namespace so::detail;
using namespace so::detail::checkpoint;

struct Opened {
  Opened(Path path, Manifest read)
      : folder(std::move(path)), manifest(std::move(read)), files(folder, manifest) {}

  [[nodiscard]] std::int64_t bytes() const {
    std::int64_t total = 0;
    for (const FileRecord& file : manifest.files)
      total += std::min(file.bytes, (std::int64_t{1} << 62U) - total);
    return total;
  }

  Path folder;
  Manifest manifest;
  FileSet files;
};

/// Adds to a FileError how to turn to an older step.
template <class Work>
void with_advice(const CheckpointChoice& choice, const Work& work) {
  const Path folder = find_checkpoint(choice.folder, choice.step);
  try {
    Opened opened(folder, read_manifest(folder));
    work(opened);
  } catch (const so::FileError& error) {
    const std::vector<std::int64_t> older = older_steps(folder);
    if (older.empty()) throw;
    fail<so::FileError>("{}\n--step picks an older checkpoint of the run: {}", error.what(),
                        list_steps(older));
  }
}

/// For an error in writing, with which an older step would not help.
template <class Work>
void without_advice(const Work& work) {
  try {
    work();
  } catch (const so::FileError& error) {
    fail("{}", error.what());
  }
}

Json describe(const Opened& opened, const CheckpointChoice& choice) {
  const Manifest& manifest = opened.manifest;
  Json tensors = Json::array();
  std::array<std::int64_t, 3> elements{};
  constexpr std::array kinds = {"trainable", "frozen", "left_out"};
  std::set<std::string_view> replicated;
  for (const SavedParam& param : manifest.params) {
    const std::size_t kind = (param.frozen ? 1U : 0U) + (param.is_left_out() ? 1U : 0U);
    if (!param.replicated || replicated.insert(param.name).second)
      elements.at(kind) += param.shape.elements();
    tensors.push_back({{"name", param.name},
                       {"shape", std::vector(param.shape.begin(), param.shape.end())},
                       {"kind", kinds.at(kind)},
                       {"part", param.part},
                       {"updates", param.steps},
                       {"aliases", param.aliases},
                       {"rule", param.frozen ? Json() : Json(manifest.rules[param.rule].name)}});
  }
  std::string rules;
  for (const SavedRule& rule : manifest.rules) rules += (rules.empty() ? "" : ", ") + rule.name;
  return {{"folder", opened.folder.string()},
          {"format_version", manifest.version},
          {"step", manifest.step},
          {"available_steps", steps_in(choice.folder)},
          {"ranks", manifest.files.size()},
          {"parts", manifest.parts},
          {"rule", rules},
          {"precision", to_string(manifest.precision)},
          {"ema", manifest.has_ema},
          {"loss_scale", manifest.loss_scale ? Json(manifest.loss_scale->scale) : Json()},
          {"bytes", opened.bytes()},
          {"trainable_parameters", elements[0]},
          {"frozen_parameters", elements[1]},
          {"left_out_parameters", elements[2]},
          {"tensors", tensors}};
}

void print_description(const Json& all, bool list_tensors) {
  for (const char* key : {"folder", "format_version", "step", "available_steps", "ranks", "parts",
                          "rule", "precision", "ema", "loss_scale", "trainable_parameters",
                          "frozen_parameters", "left_out_parameters"}) {
    const Json& value = all[key];
    if (!value.empty() && (std::string_view(key) != "parts" || value != 1))
      fmt::print("{:<22}{}\n", key, value.is_string() ? value.get<std::string>() : value.dump());
  }
  fmt::print("{:<22}{}\n{:<22}{}\n", "size", so::format_bytes(all["bytes"]), "tensors",
             all["tensors"].size());
  if (!list_tensors) return;
  for (const Json& tensor : all["tensors"]) {
    fmt::print("  {:<50} {:<18} {}{}\n", tensor["name"].get<std::string>(), tensor["shape"].dump(),
               tensor["kind"].get<std::string>(),
               all["parts"] == 1 ? "" : ", part " + tensor["part"].dump());
  }
}

/// Every byte of every file is in the header, in a buffer or in one of these ranges.
void want_everything(Reader& reader, const Manifest& manifest) {
  const Range all{0, so::Shape::max_elements};
  for (const SavedParam& param : manifest.params) {
    reader.want(manifest.weight(param), all, {});
    if (param.frozen) continue;
    if (manifest.has_ema) reader.want(manifest.weight(param, true), all, {});
    for (std::size_t slot = 0; slot < manifest.rules[param.rule].slots.size(); ++slot)
      reader.want(manifest.moment(param, slot), all, {});
  }
  for (std::size_t file = 0; file < manifest.files.size(); ++file) {
    const Piece state{file, {0, manifest.files[file].state_bytes}};
    reader.want({std::string(state_tensor), "U8", {&state, 1}}, all, {});
  }
}

}  // namespace

void inspect(const CheckpointChoice& choice, bool list_tensors, bool json) {
  with_advice(choice, [&](const Opened& opened) {
    const Json all = describe(opened, choice);
    json ? print_json(all) : print_description(all, list_tensors);
  });
}

void verify(const CheckpointChoice& choice, bool json) {
  with_advice(choice, [&](Opened& opened) {
    Reader reader(&opened.files);
    want_everything(reader, opened.manifest);
    for (std::size_t file = 0; file < opened.manifest.files.size(); ++file) {
      read_buffers(opened.files.open(file));
      reader.want_arrays_verified(file);
    }
    {
      Progress progress("verifying", reader.wanted_bytes());
      reader.load([&](std::int64_t bytes) { progress.advance(bytes); });
    }
    if (json) {
      return print_json(
          {{"folder", opened.folder.string()}, {"intact", true}, {"bytes", opened.bytes()}});
    }
    fmt::print("{} is intact: {} in {} files\n", opened.folder.string(),
               so::format_bytes(opened.bytes()), opened.manifest.files.size());
  });
}

void export_weights(const CheckpointChoice& choice, const std::string& file,
                    const so::ExportOptions& options, std::optional<int> part, bool json) {
  with_advice(choice, [&](const Opened& all) {
    Manifest wanted;
    without_advice([&] {
      wanted = parsing(all.folder, [&] {
        return part ? one_part(all.manifest, *part) : joined_parts(all.manifest);
      });
    });
    Opened opened(all.folder, std::move(wanted));
    const Manifest& manifest = opened.manifest;
    if (options.ema && !manifest.has_ema)
      fail("--ema: '{}' holds no moving average", opened.folder.string());
    const std::vector<std::size_t> chosen = choose_exported(manifest.params, options);
    std::optional<ExportFiles> output;
    Reader reader(&opened.files);
    for (const std::size_t index : chosen) {
      const SavedParam& param = manifest.params[index];
      if (param.is_left_out())
        fail("the frozen weight '{}' was not saved. Use --trainable-only", param.name);
      reader.want_values(manifest.weight(param, options.ema), {0, param.shape.elements()},
                         [&output, index](const Values& values) {
                           without_advice([&] { output->write(index, values); });
                         });
    }
    const BufferMap buffers = read_buffers(opened.files.open(0));
    without_advice([&] { output.emplace(file, manifest.params, buffers, options); });
    std::string written;
    {
      Progress progress("exporting", reader.wanted_bytes());
      reader.load([&](std::int64_t bytes) { progress.advance(bytes); });
      without_advice([&] { written = output->finish(); });
    }
    if (json) {
      return print_json({{"file", written},
                         {"step", manifest.step},
                         {"tensor_count", output->tensor_count()},
                         {"bytes", output->bytes()}});
    }
    fmt::print("wrote {} tensors of step {} to {} ({})\n", output->tensor_count(), manifest.step,
               written, so::format_bytes(output->bytes()));
  });
}

std::map<std::string, so::Shape> safetensors_shapes(const std::string& path,
                                                    std::vector<std::string>& notes) {
  const WeightFiles files(path);
  std::map<std::string, so::Shape> shapes = files.shapes();
  std::int64_t bytes = 0;
  std::string first;
  for (const auto& [name, entry] : files.tensors()) {
    if (shapes.contains(name)) continue;
    bytes += entry.tensor.bytes.size();
    if (first.empty())
      first = formatted("'{}' ({})", shortened(name), shortened(entry.tensor.dtype));
  }
  if (!first.empty()) {
    notes.push_back(
        formatted("tensors that are not F32, F16 or BF16 are not counted: {} in all, such as {}",
                  so::format_bytes(bytes), first));
  }
  return shapes;
}

}  // namespace command
