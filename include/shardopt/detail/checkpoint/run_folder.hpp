#pragma once

// The folder of a run, with a subfolder for each checkpoint. A subfolder gets the name of a step
// only when it is complete, and loses it before any of it is removed.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/checkpoint/manifest_text.hpp"
#include "shardopt/detail/checkpoint/tensor_file.hpp"
#include "shardopt/detail/io/file.hpp"

namespace shardopt::detail::checkpoint {

inline std::string step_name(std::int64_t step) { return formatted("step-{:06}", step); }

/// The step that has this name.
inline std::optional<std::int64_t> step_in(const std::string& name) {
  std::int64_t step = -1;
  std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(),
                  step);  // npos + 1 is 0
  return step >= 0 && step_name(step) == name ? std::optional(step) : std::nullopt;
}

/// Where a step is written, and where it goes to be removed. The name is free, even beside one that
/// could not be removed.
inline std::string partial_name(const Path& run, std::int64_t step) {
  std::string name = formatted(".{}.partial", step_name(step));
  for (int turn = 1; is_there(run / name); ++turn)
    name = formatted(".{}.{}.partial", step_name(step), turn);
  return name;
}

inline bool is_partial_name(std::string_view name) {
  return name.starts_with(".step-") && name.ends_with(".partial");
}

inline bool is_first_shard_name(std::string_view name) { return name.starts_with("rank-00000."); }

/// Lowest first.
inline std::vector<std::int64_t> steps_in(const Path& run) {
  std::vector<std::int64_t> steps;
  if (!is_there(run)) return steps;
  for (const std::string& name : names_in(run)) {
    if (const auto step = step_in(name)) steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

/// The last few, as in "10, 20, 30".
inline std::string list_steps(const std::vector<std::int64_t>& steps) {
  const std::size_t first = steps.size() - std::min<std::size_t>(steps.size(), 8);
  std::string text = first > 0 ? "..." : "";
  for (std::size_t i = first; i < steps.size(); ++i)
    text += formatted("{}{}", text.empty() ? "" : ", ", steps[i]);
  return steps.empty() ? "none" : text;
}

/// Whether this is one checkpoint's own folder, whatever its name.
inline bool holds_checkpoint(const Path& folder) {
  return is_folder(folder) && is_there(folder / manifest_name) &&
         std::ranges::any_of(names_in(folder), is_first_shard_name);
}

/// A checkpoint, as far as the first bytes of its manifest tell.
struct ListedCheckpoint : CheckpointInfo {
  /// Empty if it could not be read.
  std::optional<SaveOrder> order{};
  /// Those bytes are.
  bool damaged = false;
};

using Notes = decltype(Header::metadata);

/// The metadata of rank 0's file. Empty if that cannot be read.
inline std::optional<Notes> notes_in(const Path& folder) {
  try {
    for (const std::string& name : names_in(folder)) {
      if (is_first_shard_name(name)) return TensorFile(folder / name).header().metadata;
    }
  } catch (const FileError&) {  // NOLINT(bugprone-empty-catch): resuming it will tell
  }
  return std::nullopt;
}

inline std::optional<Saver> saver_of(const Path& folder) {
  const std::optional<Notes> notes = notes_in(folder);
  return notes && notes->contains(saver_key) ? parse_saver(notes->find(saver_key)->second)
                                             : std::nullopt;
}

/// Rank 0's file has a second copy of the order, so that damage to the manifest of the last
/// checkpoint cannot make another pass for the last.
inline ListedCheckpoint look_at(const Path& folder, std::int64_t step) {
  ListedCheckpoint listed{{step, folder}};
  try {
    const File manifest = File::open(folder / manifest_name);
    std::string start(static_cast<std::size_t>(std::min<std::int64_t>(manifest.size(), 128)), '\0');
    manifest.read(0, std::as_writable_bytes(std::span(start)));
    listed.order = parse_order_in_manifest(start, step);
  } catch (const FileError&) {  // NOLINT(bugprone-empty-catch): resuming it will tell
  }
  if (listed.order) return listed;
  listed.damaged = true;
  if (const std::optional<Notes> notes = notes_in(folder)) {
    const auto note = notes->find(order_key);
    listed.order = note != notes->end() ? parse_order(note->second) : SaveOrder::by_step(step);
  }
  return listed;
}

/// Marks those that the last did not come from.
inline void mark_abandoned(std::vector<ListedCheckpoint>& all) {
  const ListedCheckpoint* child = nullptr;
  for (ListedCheckpoint& each : std::views::reverse(all)) {
    each.abandoned = child != nullptr &&
                     (each.order->sequence > child->order->parent || each.step > child->step);
    if (!each.abandoned) child = &each;
  }
}

/// In the order that they were saved, and each with an order. One whose own is lost comes after all
/// of lower steps.
inline std::vector<ListedCheckpoint> checkpoints_in(const Path& run) {
  std::vector<ListedCheckpoint> all;
  const auto was_removed = [](const ListedCheckpoint& each) {
    std::error_code ignored;
    return each.damaged && !exists(symlink_status(each.folder, ignored));
  };
  do {  // A job that removes one has saved another, which the listing may lack.
    all.clear();
    for (const std::int64_t step : steps_in(run))
      all.push_back(look_at(run / step_name(step), step));
  } while (std::ranges::any_of(all, was_removed));

  std::int64_t latest = 0;
  for (ListedCheckpoint& each : all) {
    if (!each.order) each.order = SaveOrder::by_step(std::max(latest, each.step));
    latest = std::max(latest, each.order->sequence);
  }
  std::ranges::sort(all, {},
                    [](const auto& each) { return std::pair(each.order->sequence, each.step); });
  mark_abandoned(all);
  return all;
}

}  // namespace shardopt::detail::checkpoint
