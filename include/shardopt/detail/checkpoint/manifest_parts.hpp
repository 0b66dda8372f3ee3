// A model that tensor or pipeline parallelism has split is saved as one checkpoint, so that all its
// parts are there or none. Readers first make that a manifest of one part.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "shardopt/detail/checkpoint/manifest_text.hpp"

namespace shardopt::detail::checkpoint {

/// What one part tells the rank that writes the manifest.
inline std::string part_to_text(const Manifest& own) {
  return json_text({{"rules", list_to_json(own.rules)}, {"params", list_to_json(own.params)}});
}

/// Adds the next part from that text. Each part has `ranks` files.
inline void add_part(Manifest& whole, std::string_view text, std::size_t ranks) {
  const Json json = parse_json(text);
  const Field root(json, "the part");
  Manifest part{.rules = parse_rules(root), .files = std::vector<FileRecord>(ranks)};
  for (const Field& entry : root["params"].items()) {
    SavedParam& param = whole.params.emplace_back(parse_param(entry, part));
    param.part = whole.parts;
    if (!param.frozen) param.rule = whole.index_of(part.rules[param.rule]);
    for (Piece& piece : param.pieces) piece.file += static_cast<std::size_t>(whole.parts) * ranks;
  }
  ++whole.parts;
}

/// Renumbers the files so that those of `part` come first.
inline void put_files_first(Manifest& manifest, int part) {
  const std::size_t files = manifest.files.size();
  const std::ptrdiff_t first = std::ssize(manifest.files) / manifest.parts * part;
  std::ranges::rotate(manifest.files, manifest.files.begin() + first);
  for (SavedParam& param : manifest.params) {
    for (Piece& piece : param.pieces)
      piece.file = (piece.file + files - static_cast<std::size_t>(first)) % files;
  }
}

/// As if that part had been saved alone.
inline Manifest one_part(Manifest manifest, int part) {
  if (part < 0 || part >= manifest.parts)
    fail<FileError>("it has no part {}, only 0 to {}", part, manifest.parts - 1);
  std::erase_if(manifest.params, [&](const SavedParam& param) { return param.part != part; });
  for (SavedParam& param : manifest.params) param.part = 0;
  put_files_first(manifest, part);
  manifest.files.resize(manifest.files.size() / static_cast<std::size_t>(manifest.parts));
  manifest.parts = 1;
  return manifest;
}

/// The tensor that these slices make, if they are all of it.
inline std::optional<SavedParam> whole_of(std::vector<SavedParam> slices) {
  if (!std::ranges::all_of(slices, [](const SavedParam& each) { return each.slice.has_value(); }))
    return std::nullopt;
  std::ranges::sort(slices, {}, [](const SavedParam& each) {
    return std::pair(each.slice->first, each.shape.elements());
  });
  const auto kind = [](const SavedParam& each) {
    return std::tuple(to_string(whole_shape(each.shape, *each.slice)), each.slice->dimension,
                      each.frozen, each.rule, each.type);
  };
  SavedParam whole = slices.front();
  whole.pieces.clear();
  whole.slice.reset();
  std::int64_t end = 0;
  for (const SavedParam& each : slices) {
    if (each.slice->first != end || kind(each) != kind(slices.front())) return std::nullopt;
    end += each.shape[each.slice->dimension];
  }
  if (end != slices.front().slice->whole) return std::nullopt;
  whole.shape = whole_shape(whole.shape, *slices.front().slice);
  for (const SavedParam& each : slices) {
    for (const Piece& piece : each.pieces) {
      whole.pieces.push_back(
          {piece.file, piece.elements, nullptr, SliceMap::of(each.shape, *each.slice)});
    }
    whole.steps = std::max(whole.steps, each.steps);
  }
  const bool lacks_some = std::ranges::any_of(slices, &SavedParam::is_left_out);
  if (lacks_some) whole.pieces.clear();
  return whole;
}

/// Lists each tensor whose slices are known once, and whole.
inline void join_slices(Manifest& manifest) {
  std::map<std::string, std::vector<SavedParam>> by_name;
  for (const SavedParam& param : manifest.params) by_name[param.name].push_back(param);
  std::set<std::string> joined;
  for (const SavedParam& param : std::exchange(manifest.params, {})) {
    if (joined.contains(param.name)) continue;
    std::optional<SavedParam> whole = whole_of(by_name[param.name]);
    if (whole) {
      whole->part = param.part;
      joined.insert(param.name);
    }
    manifest.params.push_back(std::move(whole).value_or(param));
  }
}

/// The names that several parts have, each for a piece of its own, as in tensor parallelism.
inline std::set<std::string> split_names(const Manifest& manifest) {
  std::map<std::string_view, bool> is_replicated;
  std::set<std::string> split;
  for (const SavedParam& param : manifest.params) {
    const auto [earlier, is_new] = is_replicated.try_emplace(param.name, param.replicated);
    if (!is_new && !(param.replicated && earlier->second)) split.insert(param.name);
  }
  return split;
}

/// Keeps the first parameter of each name.
inline void drop_copies(Manifest& manifest) {
  std::set<std::string> seen;
  for (SavedParam& param : std::exchange(manifest.params, {})) {
    if (seen.insert(param.name).second) manifest.params.push_back(std::move(param));
  }
}

/// All parts as one model. That suits the stages of a pipeline, and throws FileError for a tensor
/// that was split with no `slice`, which would say along which dimension.
inline Manifest joined_parts(Manifest manifest) {
  if (manifest.parts == 1) return manifest;
  join_slices(manifest);
  if (const std::set<std::string> split = split_names(manifest); !split.empty()) {
    fail<FileError>(
        "it is of a model in {0} parts, several of which have a piece of '{1}'. Open it with a "
        "model_parallel of {0} ranks, or take one part with `shardopt export --part`",
        manifest.parts, shortened(*split.begin()));
  }
  drop_copies(manifest);
  manifest.joined = std::exchange(manifest.parts, 1);
  return manifest;
}

/// What part `own` of a model in `parts` can load: its own pieces, and every whole tensor, since a
/// pipeline's layers may have moved. The first `files.size() / parts` files are its own ranks'.
inline Manifest manifest_for(Manifest manifest, int own, int parts) {
  if (manifest.parts != parts || parts == 1) return joined_parts(std::move(manifest));
  join_slices(manifest);
  const std::set<std::string> split = split_names(manifest);
  std::erase_if(manifest.params, [&](const SavedParam& param) {
    return param.part != own && split.contains(param.name);
  });
  const auto first = std::ranges::find(manifest.params, own, &SavedParam::part);
  std::ranges::rotate(manifest.params, first);  // Parts are listed in order.
  drop_copies(manifest);
  put_files_first(manifest, own);
  return manifest;
}

/// Its parameters are the same however the layers or the slices were divided.
inline Manifest with_distinct_names(Manifest manifest) {
  join_slices(manifest);
  const std::set<std::string> split = split_names(manifest);
  for (SavedParam& param : manifest.params) {
    if (split.contains(param.name)) param.name += formatted(" of part {}", param.part);
  }
  drop_copies(manifest);
  return manifest;
}

}  // namespace shardopt::detail::checkpoint
