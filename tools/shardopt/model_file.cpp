#include "model_file.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <regex>
#include <shardopt/detail/io/text.hpp>

#include "table/numbers.hpp"

namespace command {
namespace {

using so::detail::fail;
using so::detail::formatted;
using so::detail::shortened;

constexpr std::int64_t max_table_bytes = std::int64_t{64} << 20U;
/// std::regex recurses once per character.
constexpr std::size_t max_name_bytes = 1000;

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// Where each of a name's numbers ends, up to its experts, which a trainer leases with their layer.
std::vector<std::size_t> number_ends(std::string_view name) {
  std::vector<std::size_t> ends;
  for (std::string_view rest = name; !rest.empty();) {
    const std::string_view part = table::take_until(rest, ".");
    const auto end = static_cast<std::size_t>(part.data() + part.size() - name.data());
    if (part.ends_with("experts")) return ends.empty() ? std::vector{end} : ends;
    if (!part.empty() && std::ranges::all_of(part, table::is_digit)) ends.push_back(end);
  }
  return ends;
}

std::string default_unit(const std::string& name) {
  const std::vector<std::size_t> ends = number_ends(name);
  const std::size_t end = ends.empty() ? name.rfind('.') : ends.back();
  return end == 0 ? name : name.substr(0, end);
}

/// A state_dict holds these beside the parameters.
bool is_buffer(std::string_view name, const so::Shape& shape) {
  constexpr auto names = std::to_array<std::string_view>(
      {"attn_mask", "causal_mask", "inv_freq", "masked_bias", "num_batches_tracked", "position_ids",
       "relative_position_index", "running_mean", "running_var"});
  const std::string_view last = name.substr(name.rfind('.') + 1);  // npos + 1 is 0
  // GPT-2 and its heirs call their causal mask a bias.
  const bool is_mask = last == "bias" && shape.size() == 4 && shape[0] * shape[1] == 1 &&
                       shape[2] == shape[3] &&
                       (contains(name, "attn") || contains(name, "attention"));
  return is_mask || std::ranges::find(names, last) != names.end();
}

/// Counts its matches, since a pattern that has none is a mistake.
class Pattern {
 public:
  explicit Pattern(std::string text) : text_(std::move(text)) {
    try {
      regex_ = text_;
    } catch (const std::regex_error&) {
      fail("'{}' is no regular expression. Write .* for any text", text_);
    }
  }

  /// The first group, or else the whole match.
  std::optional<std::string> find(const std::string& name) {
    std::smatch match;
    if (!std::regex_search(name, match, regex_)) return std::nullopt;
    used_ = true;
    return match[match.size() > 1 ? 1 : 0];
  }

  void require_used() const {
    if (!used_) fail("the pattern '{}' matches no tensor's name", text_);
  }

 private:
  std::string text_;
  std::regex regex_;
  bool used_ = false;
};

bool any_matches(std::vector<Pattern>& patterns, const std::string& name) {
  return std::ranges::count_if(patterns,
                               [&](Pattern& each) { return each.find(name).has_value(); }) > 0;
}

/// A table of a state_dict lists a tied weight under each name. Only its maker knows if it is one.
void ask_about_tied_head(const so::Model& model, std::vector<std::string>& notes) {
  for (const so::ParamId head : model.params()) {
    if (!model.name(head).ends_with("head.weight")) continue;
    for (const so::ParamId other : model.params()) {
      if (other == head || model.shape(other) != model.shape(head)) continue;
      notes.push_back(formatted(
          "'{0}' has the shape of '{1}', and both are counted. If they are tied, give --skip '{0}'",
          model.name(head), model.name(other)));
      return;
    }
  }
}

}  // namespace

bool is_table(const std::string& path) {
  const std::string name = so::detail::lower_case(std::filesystem::path(path).filename().string());
  if (so::detail::is_folder(path) || name.ends_with(".safetensors") ||
      (contains(name, ".index.") && name.ends_with(".json")))
    return false;
  const auto file = so::detail::File::open(path);
  std::string start(static_cast<std::size_t>(std::min<std::int64_t>(file.size(), 1 << 16)), ' ');
  file.read(0, std::as_writable_bytes(std::span(start)));
  // A safetensors file of any name is known by its header, which starts after 8 bytes.
  if (start.find(std::string_view("\0{", 2), 7) == 7) return false;
  const std::string text = so::detail::as_utf8(start);
  if (text.find('\0') != std::string::npos) {
    fail<so::FileError>(
        "'{}' is neither safetensors nor text. Convert the weights to safetensors, or save the "
        "table as CSV",
        path);
  }
  return !contains(text, "\"weight_map\"");
}

Table read_table_file(const std::string& path) {
  const std::string text = so::detail::read_text(path, max_table_bytes);
  return so::detail::parsing(path, [&] { return parse_table(text); });
}

void refuse_lone_shard(const std::string& path) {
  std::vector<std::filesystem::path> files = {path};
  if (so::detail::is_folder(path)) {
    files.assign(std::filesystem::directory_iterator(path), {});
    std::erase_if(files, [](const std::filesystem::path& file) {
      return !contains(file.filename().string(), ".safetensors");
    });
  }
  if (files.size() != 1) return;
  const std::string name = files.front().filename().string();
  if (std::smatch match;
      std::regex_search(name, match, std::regex("[0-9]-of-0*([1-9][0-9]*)")) && match[1] != "1") {
    fail("'{}' is one shard of {}. Give the index, or the folder with all of them", name,
         match.str(1));
  }
}

so::Model make_model(const Table& table, const Grouping& grouping,
                     std::vector<std::string>& notes) {
  Pattern unit_pattern(grouping.unit);
  std::vector<Pattern> frozen_patterns(grouping.frozen.begin(), grouping.frozen.end());
  std::vector<Pattern> skip_patterns(grouping.skipped.begin(), grouping.skipped.end());
  so::Model model;
  std::map<std::string, so::UnitId> units;
  std::vector<std::string_view> buffers;
  std::string nested;
  for (const auto& [name, shape] : table.tensors) {
    if (name.size() > max_name_bytes)
      fail("the name '{}' is longer than {} bytes", shortened(name), max_name_bytes);
    if (model.find(name)) fail("'{}' is listed twice", name);
    std::string unit = unit_pattern.find(name).value_or("");
    const bool frozen = any_matches(frozen_patterns, name);
    if (any_matches(skip_patterns, name)) continue;
    if (!frozen && is_buffer(name, shape)) {
      buffers.push_back(name);
      continue;
    }
    if (unit.empty()) {
      unit = default_unit(name);
      if (nested.empty() && number_ends(name).size() > 1) nested = unit;
    }
    if (!units.contains(unit)) units[unit] = model.add_unit(unit);
    so::ParamOptions options;
    options.frozen = frozen || table.frozen.contains(name);
    model.add_param(units[unit], name, shape, options);
  }
  if (units.empty()) fail("the model file lists no tensors that could be parameters");
  unit_pattern.require_used();
  for (const Pattern& pattern : frozen_patterns) pattern.require_used();
  for (const Pattern& pattern : skip_patterns) pattern.require_used();

  ask_about_tied_head(model, notes);
  notes.insert(notes.end(), table.notes.begin(), table.notes.end());
  if (!buffers.empty()) {
    notes.push_back(
        formatted("buffers are no parameters, and are not counted: {} in all, such as '{}'. To "
                  "count them, give --frozen",
                  buffers.size(), buffers.front()));
  }
  if (!nested.empty()) {
    notes.push_back(formatted(
        "'{}' was taken as a unit. If your trainer leases all of '{}' at once, give --unit", nested,
        nested.substr(0, number_ends(nested).front())));
  }
  if (std::ranges::all_of(table.tensors,
                          [](const auto& tensor) { return contains(tensor.first, "lora"); }))
    notes.emplace_back("these are LoRA's tensors alone, so the frozen model is not counted");
  return model;
}

}  // namespace command
