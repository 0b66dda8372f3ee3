#pragma once

#include <sys/file.h>

#include <cerrno>
#include <optional>
#include <utility>

#include "shardopt/detail/io/file.hpp"

namespace shardopt::detail {

/// For a path that another holds the lock of.
class Locked : public FileError {
 public:
  using FileError::FileError;
};

/// An advisory lock, against other processes and threads. It ends with this object or with the
/// process. A file system with no locks counts as giving each.
class FileLock {
 public:
  // These are empty if another has the lock. NFS takes only those of files to other machines.
  static std::optional<FileLock> on_folder(const Path& folder) {
    return take({folder, O_RDONLY | O_DIRECTORY, "open"}, LOCK_EX);
  }
  static std::optional<FileLock> shared(const Path& file) {
    return take(File::open(file), LOCK_SH);
  }

  /// Makes the file if it is not there. Its holder may remove it.
  static std::optional<FileLock> exclusive(const Path& file) {
    std::optional<FileLock> lock = take({file, O_RDWR | O_CREAT, "create"}, LOCK_EX);
    if (lock && !lock->file_.is_at_its_path()) lock.reset();
    return lock;
  }

  /// False for a file that cannot be opened.
  static bool is_held(const Path& file) {
    // NFS gives an exclusive lock only to a writer.
    const int mode = ::access(file.c_str(), W_OK) == 0 ? O_RDWR : O_RDONLY;
    try {
      return !take({file, mode | O_NONBLOCK, "open"}, LOCK_EX);
    } catch (const FileError&) {
      return false;
    }
  }

  FileLock(FileLock&&) noexcept = default;
  /// Closing is not enough, while a child that is being started still has the descriptor.
  ~FileLock() {
    if (file_.descriptor_.get() >= 0) ::flock(file_.descriptor_.get(), LOCK_UN);
  }

  [[nodiscard]] const Path& path() const { return file_.path(); }

 private:
  explicit FileLock(File file) : file_(std::move(file)) {}

  static std::optional<FileLock> take(File file, int kind) {
    if (::flock(file.descriptor_.get(), kind | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      return std::nullopt;
    return FileLock(std::move(file));
  }

  File file_;
};

}  // namespace shardopt::detail
