#pragma once

// Removing from a run's folder. What cannot be removed is noted in the history, and fails no save.

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "shardopt/detail/checkpoint/run_folder.hpp"
#include "shardopt/detail/checkpoint/save_history.hpp"

namespace shardopt::detail::checkpoint {

/// As in SaveOptions.
struct Retention {
  std::optional<std::int64_t> keep;
  std::optional<std::int64_t> keep_every;
};

template <class Remove>
void try_removing(SaveHistory& history, const Remove& remove) {
  try {
    remove();
  } catch (const FileError& error) {
    history.removal_errors.emplace_back(error.what());
  }
}

/// Removes what saves that were killed have left.
inline void remove_partials(const Path& run, SaveHistory& history) {
  for (const std::string& name : names_in(run)) {
    if (is_partial_name(name)) try_removing(history, [&] { remove_tree(run / name); });
  }
}

inline void remove_checkpoint(const Path& run, const CheckpointInfo& checkpoint) {
  // A folder that was made read-only stays a checkpoint, and does not become hidden litter.
  if (::access(checkpoint.folder.c_str(), W_OK) != 0) fail_on(checkpoint.folder, "remove");
  const Path partial = run / partial_name(run, checkpoint.step);
  if (std::rename(checkpoint.folder.c_str(), partial.c_str()) != 0)
    fail_on(checkpoint.folder, "remove");
  File::sync_folder(run);
  remove_tree(partial);
}

/// A file is read whole unless this job has vouched for it, and it is older than its manifest.
inline bool is_whole(const ListedCheckpoint& checkpoint, SaveHistory& history) {
  const std::int64_t sequence = checkpoint.order->sequence;
  try {
    const Manifest manifest = read_manifest(checkpoint.folder);
    const auto time_of = [&](std::string_view name) {
      std::error_code ignored;
      return std::filesystem::last_write_time(checkpoint.folder / name, ignored);
    };
    for (const FileRecord& record : manifest.files) {
      const auto file = std::make_shared<const File>(File::open(checkpoint.folder / record.name));
      require_size(*file, record);
      if (!history.verified.contains(sequence) || time_of(record.name) >= time_of(manifest_name))
        TensorFile(file, &record).read({0, record.bytes}, [](auto&&...) {});
    }
    history.verified.insert(sequence);
    return true;
  } catch (const FileError&) {
    history.damaged.insert(sequence);
    return false;
  }
}

/// The checkpoints that were saved after some other. They are read only if a removal depends on it.
class Followers {
 public:
  explicit Followers(SaveHistory& history) : history_(history) {}

  void add(const ListedCheckpoint& checkpoint, bool is_new) {
    if (checkpoint.abandoned || checkpoint.damaged ||
        history_.damaged.contains(checkpoint.order->sequence))
      return;
    is_new ? void(++whole_) : void(unchecked_.insert(unchecked_.begin(), &checkpoint));
  }

  bool are_whole(std::int64_t wanted) {
    if (whole_ + std::ssize(unchecked_) < wanted) return false;
    for (; whole_ < wanted && !unchecked_.empty(); unchecked_.pop_back())
      whole_ += is_whole(*unchecked_.back(), history_) ? 1 : 0;
    return whole_ >= wanted;
  }

 private:
  SaveHistory& history_;
  std::int64_t whole_ = 0;
  std::vector<const ListedCheckpoint*> unchecked_;
};

/// After `step` was saved. Higher steps are not this run's past, and stay.
inline void prune(const Path& run, std::int64_t step, const Retention& retention,
                  SaveHistory& history) {
  if (!retention.keep) return;
  try_removing(history, [&] {
    const std::vector<ListedCheckpoint> all = checkpoints_in(run);
    Followers followers(history);
    for (const ListedCheckpoint& each : std::views::reverse(all)) {
      if (each.step > step) continue;
      const bool stays =
          each.step == step || (retention.keep_every && each.step % *retention.keep_every == 0);
      if (!stays && followers.are_whole(*retention.keep)) {
        try_removing(history, [&] { remove_checkpoint(run, each); });
        history.verified.erase(each.order->sequence);
      }
      followers.add(each, each.step == step);
    }
  });
}

}  // namespace shardopt::detail::checkpoint
