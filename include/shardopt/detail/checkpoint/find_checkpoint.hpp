#pragma once

// From the path that a user gave to a checkpoint. Only a run's folder that is new or empty gives
// none, since a trainer then starts afresh.

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "shardopt/detail/checkpoint/run_folder.hpp"
#include "shardopt/detail/io/text.hpp"

namespace shardopt::detail::checkpoint {

/// With no separator at its end.
inline Path plain_folder(const Path& folder) { return (folder / "").parent_path(); }

/// The run's folder, if `folder` is one checkpoint's.
inline Path folder_above(const Path& folder) {
  const Path own = plain_folder(folder);
  return own.has_parent_path() ? own.parent_path() : ".";
}

/// Whether trainers name one checkpoint so, as in "step-3", "global_step3" or "latest".
inline bool looks_like_a_step(const std::string& name) {
  constexpr std::array<std::string_view, 8> words = {"",     "step", "steps",      "global_step",
                                                     "iter", "ckpt", "checkpoint", "epoch"};
  const std::string lower = lower_case(trimmed(name));
  const std::size_t digits = lower.find_first_of("0123456789");
  if (digits == std::string::npos) return lower == "latest" || lower == "last";
  const std::string_view word = trimmed(std::string_view(lower).substr(0, digits), "-_=. ");
  return word == "step" || (std::ranges::count(words, word) > 0 &&
                            lower.find_first_not_of("0123456789", digits) == std::string::npos);
}

inline void require_new_run(const Path& dir) {
  const Path own = plain_folder(dir);
  const std::string name = own.filename().string();
  if (std::error_code ignored; is_symlink(own, ignored))
    fail<FileError>("'{}' is a link to something that is not there", dir.string());
  if (!looks_like_a_step(name)) return;
  const std::vector<std::int64_t> steps = steps_in(folder_above(dir));
  if (steps.empty() && !step_in(name)) return;
  fail<FileError>("there is no checkpoint '{}'. The steps in '{}' are: {}", dir.string(),
                  folder_above(dir).string(), list_steps(steps));
}

inline void require_no_foreign_checkpoint(const Path& dir, const std::vector<std::string>& names) {
  constexpr std::string_view deepspeed =
      "DeepSpeed. Give it to import_deepspeed in Python, or convert its weights with "
      "zero_to_fp32.py --safe_serialization and use load_weights";
  constexpr std::string_view pytorch =
      "PyTorch. Load its weights, and give the optimizer's state to import_state_dict in Python";
  constexpr std::array<std::pair<std::string_view, std::string_view>, 8> endings = {{
      {"zero_to_fp32.py", deepspeed},
      {"_optim_states.pt", deepspeed},
      {"_model_states.pt", deepspeed},
      {"trainer_state.json", "transformers' Trainer. Pass it as resume_from_checkpoint"},
      {"random_states_0.pkl", "accelerate. Give it to Accelerator.load_state"},
      {".distcp", pytorch},
      {"optimizer.pt", pytorch},
      {".ckpt", pytorch},
  }};
  for (const auto& [ending, remedy] : endings) {
    if (std::ranges::any_of(names,
                            [end = ending](std::string_view name) { return name.ends_with(end); }))
      fail<FileError>("'{}' holds a checkpoint of {}", dir.string(), remedy);
  }
}

/// For a folder that has no steps.
inline void require_empty_run(const Path& dir, const std::vector<std::string>& names) {
  require_no_foreign_checkpoint(dir, names);
  for (const std::string& name : names) {
    const bool readable = ::access((dir / name).c_str(), R_OK | X_OK) == 0;
    if (is_partial_name(name) || !readable || !is_folder(dir / name)) continue;
    if (looks_like_a_step(name)) require_no_foreign_checkpoint(dir / name, names_in(dir / name));
    if (!holds_checkpoint(dir / name)) continue;
    fail<FileError>(
        "'{}' has no steps, but a checkpoint that was renamed. To load that, name its folder, '{}'",
        dir.string(), (dir / name).string());
  }
}

/// Those of a run's folder in the order that they were saved, or the one whose folder `dir` is.
inline std::vector<ListedCheckpoint> find_checkpoints(const Path& dir) {
  if (!is_there(dir)) return require_new_run(dir), std::vector<ListedCheckpoint>();
  if (!is_folder(dir)) {
    fail<FileError>(
        "'{}' is a file. Name the folder of a run or of a checkpoint, or use load_weights",
        dir.string());
  }
  std::vector<ListedCheckpoint> all = checkpoints_in(dir);
  if (!all.empty()) return all;
  // Looser than `holds_checkpoint`: one that lacks files is an error, and no empty run.
  const std::vector<std::string> names = names_in(dir);
  const auto is_part = [](const std::string& name) {
    return name == manifest_name || (name.starts_with("rank-") && name.ends_with(".safetensors"));
  };
  if (const auto step = step_in(plain_folder(dir).filename())) return {look_at(dir, *step)};
  if (std::ranges::any_of(names, is_part)) return {look_at(dir, read_manifest(dir).step)};
  if (steps_in(dir).empty()) return require_empty_run(dir, names), all;
  return checkpoints_in(dir);  // The run's first save has just ended.
}

/// The wanted step or the one that was saved last, and after it those that it came from.
inline std::vector<ListedCheckpoint> find_lineage(const Path& dir,
                                                  std::optional<std::int64_t> wanted) {
  if (wanted && holds_checkpoint(dir))
    fail<FileError>("'{}' is one checkpoint. To pick a step, name the run's folder", dir.string());
  std::vector<ListedCheckpoint> all = find_checkpoints(dir);
  while (wanted && !all.empty() && all.back().step != *wanted) all.pop_back();
  if (wanted && all.empty()) {
    fail<FileError>("'{}' has no checkpoint of step {}. Its steps are: {}", dir.string(), *wanted,
                    list_steps(steps_in(dir)));
  }
  mark_abandoned(all);
  std::erase_if(all, [](const ListedCheckpoint& each) { return each.abandoned; });
  std::ranges::reverse(all);
  return all;
}

/// The folder of the first of those. Throws if there is none.
inline Path find_checkpoint(const Path& dir, std::optional<std::int64_t> wanted = {}) {
  const std::vector<ListedCheckpoint> lineage = find_lineage(dir, wanted);
  if (lineage.empty()) fail<FileError>("there is no checkpoint in '{}'", dir.string());
  return lineage.front().folder;
}

/// The steps of the same run that are lower than that of the checkpoint in `folder`.
inline std::vector<std::int64_t> older_steps(const Path& folder) {
  const std::optional<std::int64_t> step = step_in(plain_folder(folder).filename());
  if (!step) return {};
  std::vector<std::int64_t> steps = steps_in(folder_above(folder));
  std::erase_if(steps, [&](std::int64_t other) { return other >= *step; });
  return steps;
}

}  // namespace shardopt::detail::checkpoint
