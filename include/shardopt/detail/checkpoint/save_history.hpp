#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <list>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <vector>

#include "shardopt/detail/checkpoint/run_folder.hpp"
#include "shardopt/detail/io/file_lock.hpp"

namespace shardopt::detail::checkpoint {

/// What one optimizer has saved and resumed, as one of its ranks knows it.
///
/// How two jobs are kept apart. A job locks the manifest that it saved last for as long as it
/// lives, so a second job can tell it from one that has ended. Where locks do not reach, the first
/// job still finds that another has saved after it.
class SaveHistory {
 public:
  /// Of the last save.
  std::vector<std::string> removal_errors;
  /// The sequences of the checkpoints that a resume found damaged.
  std::set<std::int64_t> damaged;

  /// Those that this job has saved, or has read whole.
  std::set<std::int64_t> verified;

  /// After so many collective calls.
  void note_resumed(std::int64_t sequence, std::uint64_t calls) {
    resumed_ = sequence;
    resumed_after_ = calls;
    for (Claim& claim : claims_) claim.is_continued = false;
  }

  /// Whether this job has saved the last of a run's checkpoints, or resumed from any.
  [[nodiscard]] bool continues(const Path& run, const std::vector<ListedCheckpoint>& all) const {
    const Claim* claim = find(run);
    return has_resumed(all) || (claim != nullptr && all.back().order->sequence <= claim->sequence);
  }

  /// Another rank of this job has saved that checkpoint.
  void adopt(const Path& run, std::int64_t sequence, const Saver& saver) {
    Claim& claim = move_to_front(run);
    claim.sequence = std::max(claim.sequence, sequence);
    claim.is_continued = saver.calls >= resumed_after_;
    verified.insert(sequence);
  }

  /// Whether the job has saved that checkpoint on this rank.
  [[nodiscard]] bool has_claimed(const Path& run, std::int64_t sequence) const {
    return find(run) != nullptr && find(run)->sequence == sequence;
  }

  /// For a new checkpoint after `all`. Throws FileError if the folder is another job's.
  SaveOrder claim(const Path& run, const std::vector<ListedCheckpoint>& all) {
    const std::int64_t last = all.empty() ? 0 : all.back().order->sequence;
    const Claim* own = find(run);
    const bool is_continued = own != nullptr && own->is_continued;
    const bool is_known =
        all.empty() || last == resumed_ || (own != nullptr && last <= own->sequence);
    if (!is_known && (is_continued || FileLock::is_held(all.back().folder / manifest_name))) {
      fail<FileError>(
          "another job has saved '{}' {}. Give each job a folder of its own, or resume from that "
          "checkpoint to take the folder over",
          all.back().folder.string(),
          is_continued ? "since this one saved" : "and is still running");
    }
    // The time also orders checkpoints that are copied from one folder to another.
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    const SaveOrder order{std::max<std::int64_t>(last + 1, now / std::chrono::microseconds(1)),
                          !is_continued && has_resumed(all) ? *resumed_ : last};
    move_to_front(run).sequence = order.sequence;
    return order;
  }

  /// The checkpoint that was claimed last is complete.
  void note_saved(const Path& folder) {
    Claim& claim = claims_.front();
    verified.insert(claim.sequence);
    claim.is_continued = true;
    claim.lock.reset();
    if (auto lock = FileLock::shared(folder / manifest_name)) claim.lock.emplace(std::move(*lock));
  }

 private:
  /// Each takes a descriptor, and a trainer may use a new folder for every save.
  static constexpr std::size_t max_claims = 8;

  struct Claim {
    explicit Claim(Path folder) : run(std::move(folder)) {}

    Path run;
    /// Of the last save that was begun there.
    std::int64_t sequence = 0;
    /// The job has saved there since it last resumed.
    bool is_continued = false;
    std::optional<FileLock> lock;
  };

  static Path key(const Path& run) {
    std::error_code error;
    Path canonical = std::filesystem::canonical(run, error);
    if (error) fail_on(run, "examine", error);
    return canonical;
  }

  Claim& move_to_front(const Path& run) {
    const auto place = std::ranges::find(claims_, key(run), &Claim::run);
    place == claims_.end() ? void(claims_.emplace_front(key(run)))
                           : claims_.splice(claims_.begin(), claims_, place);
    if (claims_.size() > max_claims) claims_.pop_back();
    return claims_.front();
  }

  [[nodiscard]] const Claim* find(const Path& run) const {
    const auto found = std::ranges::find(claims_, key(run), &Claim::run);
    return found != claims_.end() ? &*found : nullptr;
  }

  [[nodiscard]] bool has_resumed(const std::vector<ListedCheckpoint>& all) const {
    return std::ranges::any_of(all,
                               [&](const auto& each) { return each.order->sequence == resumed_; });
  }

  std::optional<std::int64_t> resumed_;
  std::uint64_t resumed_after_ = 0;
  /// The most recent first.
  std::list<Claim> claims_;
};

}  // namespace shardopt::detail::checkpoint
