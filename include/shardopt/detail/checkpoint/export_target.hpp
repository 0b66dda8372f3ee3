#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <system_error>
#include <vector>

#include "shardopt/detail/checkpoint/run_folder.hpp"
#include "shardopt/detail/checkpoint/weight_set.hpp"
#include "shardopt/detail/io/file_lock.hpp"

namespace shardopt::detail::checkpoint {

/// Where an export goes. Its files are written under hidden names, and then replace the set of
/// weights that was there. At each moment, and after a crash, a loader finds one whole export.
class ExportTarget {
 public:
  /// `may_shard` lets a name with no ending stand for a folder. Throws FileError.
  ExportTarget(const Path& path, bool may_shard) : folder_(path.parent_path()) {
    const std::string name = path.filename().string();
    const std::optional<WeightSet> named = WeightSet::named(name);
    if (is_folder(path) || name.empty() || (may_shard && !named)) {
      folder_ = path;
      const std::optional<Path> usual = find_usual_weights_in(path);
      set_ = usual ? *WeightSet::named(usual->filename().string()) : WeightSet{"model"};
    } else {
      set_ = named;
      wants_index_ = named && name == named->index();
    }
    single_ = set_ ? set_->single() : name;
    require_replaceable(single_);
    if (set_) require_replaceable(set_->index());

    make_folder(folder_);
    auto lock = FileLock::exclusive(folder_ / formatted(".{}.lock", single_));
    if (!lock) fail<Locked>("another job is exporting to '{}'", path.string());
    lock_.emplace(std::move(*lock));
    // Where locks do not reach, two exports must still share no file.
    unique_ = formatted("{:08x}", std::random_device()());
  }

  ~ExportTarget() {
    std::error_code ignored;
    for (const Path& path : temporary_) std::filesystem::remove(path, ignored);
    std::filesystem::remove(lock_->path(), ignored);
  }

  /// The index of the set that is there now, if it has one.
  [[nodiscard]] std::optional<Path> old_index() const {
    return set_ && is_there(folder_ / set_->index()) ? std::optional(folder_ / set_->index())
                                                     : std::nullopt;
  }

  /// A path for the next shard, in order.
  Path add_shard() {
    return temporary_.emplace_back(folder_ / hidden(std::to_string(shards_++), "partial"));
  }

  /// The text of an index, for shards with these names.
  using IndexText = std::function<std::string(const std::vector<std::string>& shards)>;

  /// Once all shards are synced. Returns the path that a loader takes.
  Path commit(const IndexText& index_text) {
    std::vector<std::string> names{single_};
    if (shards_ > 1 || wants_index_) {
      names.clear();
      while (names.size() < shards_) names.push_back(set_->shard(names.size() + 1, shards_));
      const auto is_taken = [&](const std::string& name) { return is_there(folder_ / name); };
      if (old_index() && std::ranges::any_of(names, is_taken)) turn_index_aside(index_text);
    }
    for (std::size_t i = 0; i < shards_; ++i) rename_over(temporary_[i], folder_ / names[i]);
    File::sync_folder(folder_);
    const bool is_single = names.front() == single_;
    if (!is_single) put_index(index_text(names));
    // Loaders differ in whether they prefer the single file or the index.
    if (set_) remove_tree(folder_ / (is_single ? set_->index() : single_));
    File::sync_folder(folder_);
    for (const std::string& name : names_in(listable())) {
      const bool is_old = set_ && set_->is_shard(name) && std::ranges::count(names, name) == 0;
      if (is_old || is_hidden(name)) temporary_.push_back(folder_ / name);
    }
    return folder_ / (is_single ? single_ : set_->index());
  }

  /// Gives back the room that exports which were killed have taken.
  void remove_partials() const {
    for (const std::string& name : names_in(listable())) {
      std::error_code ignored;
      if (is_hidden(name) && name.ends_with(".partial"))
        std::filesystem::remove(folder_ / name, ignored);
    }
  }

 private:
  [[nodiscard]] Path listable() const { return folder_.empty() ? "." : folder_; }
  [[nodiscard]] std::string hidden(std::string_view what, std::string_view ending) const {
    return formatted(".{}.export-{}.{}.{}", single_, unique_, what, ending);
  }
  [[nodiscard]] bool is_hidden(std::string_view name) const {
    return name.starts_with(formatted(".{}.export-", single_));
  }

  void require_replaceable(const std::string& name) const {
    const Path path = folder_ / name;
    using std::filesystem::file_type;
    if (const file_type type = type_of(path);
        type != file_type::not_found && type != file_type::regular) {
      fail<FileError>("'{}' is a folder or a device. Name a file, such as model.safetensors",
                      path.string());
    }
    if ((name == manifest_name || name.starts_with("rank-")) && holds_checkpoint(listable()))
      fail<FileError>("'{}' is a part of the checkpoint there. Name another file", path.string());
  }

  void put_index(const std::string& text) {
    const Path& partial = temporary_.emplace_back(folder_ / hidden("index", "partial"));
    write_whole_file(partial, text);
    rename_over(partial, folder_ / set_->index());
    File::sync_folder(folder_);
  }

  /// The new shards take the names of the old one by one. Meanwhile the index names second links to
  /// them or, on a file system with no links, is not there.
  void turn_index_aside(const IndexText& index_text) {
    std::vector<std::string> links;
    for (std::size_t i = 0; i < shards_; ++i) {
      links.push_back(hidden(std::to_string(i), "safetensors"));
      if (::link(temporary_[i].c_str(), (folder_ / links.back()).c_str()) == 0) continue;
      if (errno != EPERM && errno != ENOTSUP && errno != ENOSYS)
        fail_on(folder_ / links.back(), "create");
      remove_tree(folder_ / set_->index());
      return File::sync_folder(folder_);
    }
    File::sync_folder(folder_);
    put_index(index_text(links));
  }

  Path folder_;
  /// Empty for a file with a name of another kind.
  std::optional<WeightSet> set_;
  std::string single_;
  bool wants_index_ = false;
  std::optional<FileLock> lock_;
  std::string unique_;
  std::size_t shards_ = 0;
  /// To be removed at the end. The shards come first.
  std::vector<Path> temporary_;
};

}  // namespace shardopt::detail::checkpoint
