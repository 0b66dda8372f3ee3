#pragma once

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/checkpoint/file_writer.hpp"
#include "shardopt/detail/checkpoint/manifest_parts.hpp"
#include "shardopt/detail/checkpoint/model_match.hpp"
#include "shardopt/detail/checkpoint/prune.hpp"
#include "shardopt/detail/checkpoint/run_folder.hpp"
#include "shardopt/detail/checkpoint/save_history.hpp"

namespace shardopt::detail::checkpoint {

/// A checkpoint that is being written. One rank *leads*: rank 0, or the one that saves alone.
///
/// Why a crash loses nothing. All is written and synced in a hidden folder, which one rename then
/// makes the step's. If that step is there already, the new files get names of a new generation and
/// move in beside the old, and the one rename is that of the manifest.
///
/// A background thread cannot use the group, so the ranks report through files: a locked marker
/// while a rank writes, which becomes the record of its file or, if it fails, goes away.
class PendingCheckpoint {
 public:
  /// What the leader decides.
  struct Plan {
    /// The other ranks need only these two.
    std::string partial{};
    int generation = 0;
    /// Against a second job that would remove the files.
    std::optional<FileLock> lock{};
    std::shared_ptr<SaveHistory> history{};
    /// Another rank has made this very save, so only this rank's file is new.
    bool amends = false;
  };

  /// For the leader, before any rank makes its PendingCheckpoint. It gives the manifest its order.
  static Plan prepare(const Path& run, Manifest& manifest,
                      const std::shared_ptr<SaveHistory>& history) {
    if (holds_checkpoint(run)) {
      fail<FileError>(
          "'{}' is one checkpoint. Save into the run's folder, which holds it, or into a new one",
          run.string());
    }
    make_folder(run);
    Plan plan{.lock = FileLock::on_folder(run), .history = history};
    if (!plan.lock) {
      fail<Locked>("another job is saving into '{}'. Give each a folder of its own", run.string());
    }
    const Path folder = run / step_name(manifest.step);
    const std::vector<ListedCheckpoint> all = checkpoints_in(run);
    if (!all.empty() && !history->has_claimed(run, all.back().order->sequence)) {
      const std::optional<Saver> saver = saver_of(all.back().folder);
      if (saver && saver->job == manifest.saver.job) {
        history->adopt(run, all.back().order->sequence, *saver);
        plan.amends = all.back().folder == folder && saver->is_beside(manifest.saver);
        if (plan.amends) (manifest = read_manifest(folder)).saver = *saver;
      }
    }
    if (!all.empty() && !history->continues(run, all))
      require_same_model(is_there(folder) ? folder : all.back().folder, manifest);
    if (!plan.amends) manifest.order = history->claim(run, all);
    history->removal_errors.clear();
    remove_partials(run, *history);
    for (const std::string& name :
         is_there(folder) ? names_in(folder) : std::vector<std::string>()) {
      if (name.starts_with("rank-"))
        plan.generation = std::max(plan.generation, generation_of(name) + 1);
    }
    plan.partial = partial_name(run, manifest.step);
    make_one_folder(run / plan.partial);
    return plan;
  }

  PendingCheckpoint(Path run, Plan plan, int ranks)
      : run_(std::move(run)),
        partial_(run_ / plan.partial),
        plan_(std::move(plan)),
        ranks_(ranks) {}

  /// Gives back the room of a save that has failed.
  ~PendingCheckpoint() {
    std::error_code ignored;
    if (plan_.lock) std::filesystem::remove_all(partial_, ignored);
  }

  void create_marker(int rank) {
    if (!is_there(partial_)) {
      fail<FileError>(
          "rank {} does not see '{}'. All ranks must share the file system, and the working folder "
          "if the path is relative",
          rank, partial_.string());
    }
    if (auto lock = FileLock::exclusive(marker_of(rank))) marker_.emplace(std::move(*lock));
  }

  void write(int rank, const Parts& parts, std::int64_t state_bytes) {
    try {
      FileRecord record = write_shard_file(partial_ / file_name(rank, plan_.generation), parts);
      record.state_bytes = state_bytes;
      write_whole_file(marker_of(rank), json_text(to_json(record)));
      rename_over(marker_of(rank), record_of(rank));
      marker_.reset();
    } catch (...) {
      std::error_code ignored;
      std::filesystem::remove(marker_of(rank), ignored);
      throw;
    }
  }

  /// For the leader. Returns once every rank has written its file, or failed to. A rank whose group
  /// has failed may still be writing, unless its lock has gone too.
  void await_writers(std::chrono::steady_clock::duration timeout,
                     const std::function<bool()>& has_group_failed) const {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    for (int rank = 0; rank < ranks_; ++rank) {
      while (is_there(marker_of(rank)) &&
             (!has_group_failed() || FileLock::is_held(marker_of(rank)))) {
        if (std::chrono::steady_clock::now() > deadline) {
          fail<FileError>("timeout: rank {} has not finished its file in '{}'", rank,
                          partial_.string());
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
    }
  }

  /// For the leader, once all have written.
  void commit(Manifest manifest, const Retention& retention) const {
    manifest.files.resize(static_cast<std::size_t>(ranks_));
    for (int rank = 0; rank < ranks_; ++rank) {
      if (plan_.amends && !is_there(record_of(rank))) continue;
      if (!is_there(record_of(rank)))
        fail<FileError>("rank {} did not write its file in '{}'", rank, partial_.string());
      const Json record = parse_json(read_whole_file(record_of(rank), max_manifest_bytes));
      manifest.files[static_cast<std::size_t>(rank)] = parse_file_record({record, "the record"});
      remove_tree(record_of(rank));
    }
    const std::string text = to_text(manifest);
    if (std::ssize(text) > max_manifest_bytes)
      fail<FileError>("the manifest would be past its limit of {} bytes", max_manifest_bytes);
    parse_manifest(text);  // What cannot be read must not replace what can.
    write_whole_file(partial_ / manifest_name, text);
    File::sync_folder(partial_);

    const Path folder = run_ / step_name(manifest.step);
    is_there(folder) ? move_into(folder, manifest) : rename_over(partial_, folder);
    File::sync_folder(run_);
    plan_.history->note_saved(folder);
    remove_replaced_files(folder, manifest);
    prune(run_, manifest.step, retention, *plan_.history);
  }

 private:
  static std::string file_name(int rank, int generation) {
    return formatted("rank-{:05}{}.safetensors", rank,
                     generation > 0 ? formatted(".{}", generation) : "");
  }
  static int generation_of(std::string_view name) {
    int generation = 0;
    name.remove_prefix(std::min(name.size(), name.find('.') + 1));
    std::from_chars(std::to_address(name.begin()), std::to_address(name.end()), generation);
    return std::clamp(generation, 0, 1'000'000'000);
  }
  [[nodiscard]] Path marker_of(int rank) const { return partial_ / formatted("{}.writing", rank); }
  [[nodiscard]] Path record_of(int rank) const { return partial_ / formatted("{}.written", rank); }

  /// Two optimizers that save into one folder would replace or prune each other's checkpoints.
  static void require_same_model(const Path& folder, const Manifest& manifest) {
    std::optional<Manifest> old;
    try {
      old = with_distinct_names(read_manifest(folder));
    } catch (const FileError&) {
      return;  // There is none, or none that could be resumed.
    }
    const std::string headline =
        formatted("'{}' is a checkpoint of another model. Save this one into a folder of its own",
                  folder.string());
    const Source source = source_of(*old, folder.string());
    ModelMatch(with_distinct_names(manifest).params, source, {}).mismatches.throw_if_any(headline);
  }

  void move_into(const Path& folder, const Manifest& manifest) const {
    for (const FileRecord& file : manifest.files) {
      if (!plan_.amends || is_there(partial_ / file.name))
        rename_over(partial_ / file.name, folder / file.name);
    }
    File::sync_folder(folder);
    rename_over(partial_ / manifest_name, folder / manifest_name);
    File::sync_folder(folder);
  }

  void remove_replaced_files(const Path& folder, const Manifest& manifest) const {
    for (const std::string& name : names_in(folder)) {
      const bool is_new =
          std::ranges::find(manifest.files, name, &FileRecord::name) != manifest.files.end();
      if (name.starts_with("rank-") && name.ends_with(".safetensors") && !is_new)
        try_removing(*plan_.history, [&] { remove_tree(folder / name); });
    }
  }

  Path run_;
  Path partial_;
  Plan plan_;
  int ranks_;
  std::optional<FileLock> marker_;
};

}  // namespace shardopt::detail::checkpoint
