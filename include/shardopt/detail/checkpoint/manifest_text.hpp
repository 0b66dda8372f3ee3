#pragma once

// A manifest as JSON. It is written in the newest format, and read in each.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/checkpoint/checksum.hpp"
#include "shardopt/detail/checkpoint/format_1.hpp"
#include "shardopt/detail/checkpoint/manifest.hpp"
#include "shardopt/detail/io/json.hpp"
#include "shardopt/detail/ops/jobs.hpp"

namespace shardopt::detail::checkpoint {

inline constexpr std::string_view format_name = "shardopt-checkpoint";
inline constexpr std::string_view manifest_name = "manifest.json";
inline constexpr std::int64_t max_manifest_bytes = std::int64_t{256} << 20U;

/// The text starts with this, and the checksum of all that follows the next comma.
inline constexpr std::string_view checksum_key = R"({"checksum":")";
inline constexpr std::size_t seal_bytes = checksum_key.size() + checksum_digits + 2;

inline std::string sealed(std::string_view rest) {
  return formatted(R"({}{}",{})", checksum_key, checksum(rest), rest);
}

inline bool is_sealed(std::string_view text) {
  return text.size() >= seal_bytes && text == sealed(text.substr(seal_bytes));
}

inline Json to_json(const FileRecord& file) {
  return {{"name", file.name},
          {"bytes", file.bytes},
          {"checksums", file.checksums},
          {"state_bytes", file.state_bytes}};
}

inline Json to_json(const SavedParam& param) {
  Json pieces = Json::array();
  for (const Piece& piece : param.pieces) pieces.push_back({piece.file, piece.elements.size()});
  Json entry = {
      {"name", param.name},       {"shape", std::vector(param.shape.begin(), param.shape.end())},
      {"aliases", param.aliases}, {"frozen", param.frozen},
      {"steps", param.steps},     {"pieces", pieces}};
  if (!param.frozen) entry["rule"] = param.rule;
  if (param.frozen && param.type) entry["dtype"] = dtype_name(*param.type);
  if (param.part > 0) entry["part"] = param.part;
  if (param.replicated) entry["replicated"] = true;
  if (const auto& slice = param.slice) {
    entry["slice"] = {
        {"dimension", slice->dimension}, {"first", slice->first}, {"whole", slice->whole}};
  }
  return entry;
}

inline Json to_json(const SavedRule& rule) {
  Json slots = Json::array();
  for (const SlotArray& slot : rule.slots)
    slots.push_back({{"name", slot.name}, {"value_bytes", slot.value_bytes}, {"span", slot.span}});
  return {{"name", rule.name}, {"slots", slots}};
}

template <class Item>
Json list_to_json(const std::vector<Item>& items) {
  Json all = Json::array();
  for (const Item& item : items) all.push_back(to_json(item));
  return all;
}

inline std::string to_text(const Manifest& manifest) {
  Json root = {{"format", format_name},
               {"version", format_version},
               {"step", manifest.step},
               {"skips", manifest.skips},
               {"ema", manifest.has_ema},
               {"ema_steps", manifest.ema_steps},
               {"precision", dtype_name(manifest.precision)},
               {"rules", list_to_json(manifest.rules)},
               {"params", list_to_json(manifest.params)},
               {"files", list_to_json(manifest.files)}};
  if (manifest.parts > 1) root["parts"] = manifest.parts;
  if (const auto& scale = manifest.loss_scale) {
    root["loss_scale"] = {{"scale", scale->scale},
                          {"overflows_left", scale->overflows_left},
                          {"clean_steps", scale->clean_steps}};
  }
  return sealed(formatted(R"("{}":"{}",{})", order_key, to_text(manifest.order),
                          std::string_view(json_text(root)).substr(1)));
}

/// From the first bytes of a manifest, for a checkpoint of `step`. Empty if they are damaged.
inline std::optional<SaveOrder> parse_order_in_manifest(std::string_view start, std::int64_t step) {
  start.remove_prefix(std::min(seal_bytes, start.size()));
  if (start.starts_with(format_1_first_key)) return SaveOrder::by_step(step);
  const std::string key = formatted(R"("{}":")", order_key);
  return start.starts_with(key) ? parse_order(start.substr(key.size())) : std::nullopt;
}

inline FileRecord parse_file_record(const Field& entry) {
  FileRecord file{entry["name"].text(), entry["bytes"].count(), entry["checksums"].text()};
  file.state_bytes = entry["state_bytes"].count(std::min(max_state_bytes, file.bytes));
  require_plain_name(file.name);
  if (file.checksums.size() !=
      checksum_digits * static_cast<std::size_t>(divide_up(file.bytes, chunk_bytes))) {
    fail<FileError>("'{}' has the wrong number of checksums", shortened(file.name));
  }
  return file;
}

inline Slice parse_slice(const Field& entry, const SavedParam& param) {
  const Slice slice{static_cast<std::size_t>(entry["dimension"].count()),
                    entry["first"].count(Shape::max_elements),
                    entry["whole"].count(Shape::max_elements)};
  if (!slice.fits(param.shape))
    fail<FileError>("the slice of '{}' does not fit its shape", shortened(param.name));
  return slice;
}

inline SavedParam parse_param(const Field& entry, const Manifest& manifest) {
  const std::vector<std::int64_t> dimensions = parse_dimensions(entry["shape"]);
  if (dimensions.size() > Shape::max_dimensions)
    fail<FileError>("a shape has more than {} dimensions", Shape::max_dimensions);
  SavedParam param{
      entry["name"].text(), dimensions, {}, entry["frozen"].flag(), entry["steps"].count()};
  for (const Field& alias : entry["aliases"].items()) param.aliases.push_back(alias.text());
  if (!param.frozen && manifest.version > 1) {
    param.rule = static_cast<std::size_t>(entry["rule"].count());
    if (param.rule >= manifest.rules.size())
      fail<FileError>("the rule of '{}' is not listed", shortened(param.name));
  }
  if (param.frozen && entry.has("dtype")) {
    param.type = dtype_named(entry["dtype"].text());
    if (!param.type) fail<FileError>("'{}' has an unknown dtype", shortened(param.name));
  }
  if (entry.has("part")) param.part = static_cast<int>(entry["part"].count(manifest.parts - 1));
  param.replicated = entry.has("replicated") && entry["replicated"].flag();
  if (entry.has("slice")) param.slice = parse_slice(entry["slice"], param);
  const std::size_t ranks = manifest.files.size() / static_cast<std::size_t>(manifest.parts);
  std::int64_t end = 0;
  std::set<std::size_t> files;
  for (const Field& piece : entry["pieces"].items()) {
    const std::vector<Field> parts = piece.pair();
    const auto file = static_cast<std::size_t>(parts[0].count(std::ssize(manifest.files) - 1));
    if (std::cmp_not_equal(file / ranks, param.part))
      fail<FileError>("a piece of '{}' is in a file of another part", shortened(param.name));
    if (end % block_elements != 0 || !files.insert(file).second) {
      fail<FileError>("the pieces of '{}' repeat a file, or split a block", shortened(param.name));
    }
    param.pieces.push_back({file, {end, end + parts[1].count(param.shape.elements() - end)}});
    end = param.pieces.back().elements.end;
  }
  if (end != param.shape.elements() && !(param.frozen && param.pieces.empty())) {
    fail<FileError>("the pieces of '{}' do not make it whole", shortened(param.name));
  }
  return param;
}

inline DynamicLossScale parse_loss_scale(const Field& entry) {
  const double scale = entry["scale"].number();
  if (scale <= 0) fail<FileError>("the loss scale is {}", scale);
  return {scale, static_cast<int>(entry["overflows_left"].count(std::numeric_limits<int>::max())),
          entry["clean_steps"].count()};
}

inline SavedRule parse_rule(const Field& name, const Field& slots) {
  SavedRule rule{name.text()};
  for (const Field& entry : slots.items()) {
    const SlotArray& slot = rule.slots.emplace_back(
        SlotArray{entry["name"].text(), entry["value_bytes"].count(), entry["span"].count()});
    if ((slot.value_bytes != 1 && slot.value_bytes != 4) ||
        (slot.span != 1 && slot.span != block_elements)) {
      fail<FileError>("the slot '{}' has an unknown layout", shortened(slot.name));
    }
  }
  return rule;
}

inline std::vector<SavedRule> parse_rules(const Field& root) {
  std::vector<SavedRule> rules;
  for (const Field& entry : root["rules"].items())
    rules.push_back(parse_rule(entry["name"], entry["slots"]));
  return rules;
}

inline void parse_format_2_keys(const Field& root, Manifest& manifest) {
  const std::optional<SaveOrder> order = parse_order(root[order_key].text());
  if (!order) fail<FileError>("its order is damaged");
  manifest.order = *order;
  manifest.has_ema = root["ema"].flag();
  manifest.rules = parse_rules(root);
  if (root.has("parts"))
    manifest.parts = static_cast<int>(root["parts"].count(std::numeric_limits<int>::max()));
}

inline Manifest parse_manifest(std::string_view text) {
  const Json json = parse_json(text);
  const Field root(json, "the manifest");
  if (!root.has("format") || root["format"].text() != format_name)
    fail<FileError>("this is no shardopt manifest");
  Manifest manifest{root["version"].count()};
  if (manifest.version < 1 || manifest.version > format_version) {
    fail<FileError>(
        "it has format version {}, and this shardopt reads up to {}. Use a newer shardopt",
        manifest.version, format_version);
  }
  if (!is_sealed(text)) fail<FileError>("it is damaged: it does not have its checksum");

  manifest.step = root["step"].count();
  manifest.skips = root["skips"].count();
  manifest.ema_steps = root["ema_steps"].count();
  const std::optional<DType> precision = dtype_named(root["precision"].text());
  if (!precision || is_integer(*precision)) fail<FileError>("'precision' must be F32, F16 or BF16");
  manifest.precision = *precision;
  if (root.has("loss_scale")) manifest.loss_scale = parse_loss_scale(root["loss_scale"]);
  manifest.version == 1 ? take_format_1_rule(parse_rule(root["rule"], root["slots"]), manifest)
                        : parse_format_2_keys(root, manifest);
  for (const Field& entry : root["files"].items())
    manifest.files.push_back(parse_file_record(entry));
  if (manifest.files.empty()) fail<FileError>("it lists no files");

  if (manifest.parts == 0 || std::ssize(manifest.files) % manifest.parts != 0) {
    fail<FileError>("its {} files cannot be those of {} parts", manifest.files.size(),
                    manifest.parts);
  }
  std::set<std::pair<int, std::string>> names;
  std::int64_t elements = 0;
  for (const Field& entry : root["params"].items()) {
    const SavedParam& param = manifest.params.emplace_back(parse_param(entry, manifest));
    if (!names.emplace(param.part, param.name).second)
      fail<FileError>("'{}' is listed twice", shortened(param.name));
    elements += param.shape.elements();
    if (elements > Shape::max_elements) fail<FileError>("the model has more than 2^48 elements");
  }
  return manifest;
}

inline Manifest read_manifest(const Path& folder) {
  const std::string text = read_whole_file(folder / manifest_name, max_manifest_bytes);
  return parsing(folder / manifest_name, [&] { return parse_manifest(text); });
}

}  // namespace shardopt::detail::checkpoint
