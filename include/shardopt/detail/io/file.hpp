#pragma once

// POSIX files. Every failure is a FileError that names the path.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/io/descriptor.hpp"

// NOLINTBEGIN(*StdCLibraryFunctions): in a forked child the descriptor is -1, so that calls fail
namespace shardopt::detail {

using Path = std::filesystem::path;

[[noreturn]] inline void fail_on(const Path& path, std::string_view action,
                                 std::error_code error = {errno, std::generic_category()}) {
  fail<FileError>("cannot {} '{}': {}", action, path.string(), error.message());
}

/// Runs `parse`, and puts the file's name before the FileError that it throws.
template <class Parse>
auto parsing(const Path& path, const Parse& parse) {
  try {
    return parse();
  } catch (const FileError& error) {
    fail<FileError>("'{}': {}", path.string(), error.what());
  }
}

class File {
 public:
  /// Refuses anything but a regular file. A pipe could block for ever.
  static File open(const Path& path) {
    File file(path, O_RDONLY | O_NONBLOCK, "open");
    if (!S_ISREG(file.status().st_mode)) fail<FileError>("'{}' is not a file", path.string());
    return file;
  }
  /// Empties a file that is there.
  static File create(const Path& path) { return {path, O_WRONLY | O_CREAT | O_TRUNC, "create"}; }
  static File open_to_write(const Path& path) { return {path, O_WRONLY, "open"}; }

  /// Makes the names in a folder survive a power cut.
  static void sync_folder(const Path& folder) {
    const File file(folder.empty() ? "." : folder, O_RDONLY | O_DIRECTORY, "open");
    // Some network file systems refuse, and keep names durable by themselves.
    if (::fsync(file.descriptor_.get()) != 0 && errno != EINVAL) fail_on(folder, "sync");
  }

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return status().st_size; }

  /// False once the path has been removed, or given to another file.
  [[nodiscard]] bool is_at_its_path() const {
    struct stat there{};
    return ::stat(path_.c_str(), &there) == 0 && there.st_ino == status().st_ino;
  }

  /// Whether the process has plenty of descriptors left. A new one is always the lowest free.
  [[nodiscard]] bool may_stay_open() const {
    return descriptor_.get() < ::sysconf(_SC_OPEN_MAX) / 2;
  }

  void read(std::int64_t offset, std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t done = ::pread(descriptor_.get(), bytes.data(), bytes.size(), offset);
      if (done == 0) fail<FileError>("'{}' ends early, at byte {}", path_.string(), offset);
      advance(bytes, offset, done, "read");
    }
  }

  void write(std::int64_t offset, std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      advance(bytes, offset, ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), offset),
              "write");
    }
  }

  /// A hint to start on the disk now, so that it works while more is written.
  void start_writeback([[maybe_unused]] Range bytes) const {
#ifdef __linux__
    ::sync_file_range(descriptor_.get(), bytes.begin, bytes.size(), SYNC_FILE_RANGE_WRITE);
#endif
  }

  /// Returns once the contents would survive a power cut.
  void sync_and_close() {
    if (::fsync(descriptor_.get()) != 0) fail_on(path_, "sync");
    if (descriptor_.close() != 0) fail_on(path_, "write");
  }

 private:
  friend class FileLock;
  friend class ScratchFile;

  File(Path path, Descriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  File(Path path, int flags, std::string_view action)
      : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
    if (descriptor_.get() < 0) fail_on(path_, action);
  }

  [[nodiscard]] struct stat status() const {
    struct stat result{};
    if (::fstat(descriptor_.get(), &result) != 0) fail_on(path_, "examine");
    return result;
  }

  template <class Bytes>
  void advance(Bytes& left, std::int64_t& offset, ssize_t done, std::string_view action) const {
    if (done < 0 && errno == EINTR) return;
    if (done < 0) fail_on(path_, action);
    left = left.subspan(static_cast<std::size_t>(done));
    offset += done;
  }

  Path path_;
  Descriptor descriptor_;
};

inline std::string read_whole_file(const Path& path, std::int64_t max_bytes) {
  const File file = File::open(path);
  const std::int64_t size = file.size();
  if (size > max_bytes) {
    fail<FileError>("'{}' has {} bytes, but the limit is {}", path.string(), size, max_bytes);
  }
  std::string text(static_cast<std::size_t>(size), '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

inline void write_whole_file(const Path& path, std::string_view text) {
  File file = File::create(path);
  file.write(0, std::as_bytes(std::span(text)));
  file.sync_and_close();
}

/// Follows links. Unlike a missing path, one that cannot be examined is an error.
inline std::filesystem::file_type type_of(const Path& path) {
  std::error_code error;
  const auto type = std::filesystem::status(path, error).type();
  if (type == std::filesystem::file_type::none) fail_on(path, "examine", error);
  return type;
}
inline bool is_there(const Path& path) {
  return type_of(path) != std::filesystem::file_type::not_found;
}
inline bool is_folder(const Path& path) {
  return type_of(path) == std::filesystem::file_type::directory;
}

inline std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (error) fail_on(folder, "list", error);
  return names;
}

/// Another process may make it at the same time.
inline void make_one_folder(const Path& folder) {
  if (::mkdir(folder.c_str(), 0777) == 0) return;
  const std::error_code error(errno, std::generic_category());
  if (!is_folder(folder)) fail_on(folder, "create the folder", error);
}

/// With its parents, all of which survive a power cut.
// NOLINTNEXTLINE(misc-no-recursion): once per part of the path
inline void make_folder(const Path& folder) {
  if (folder.empty() || is_folder(folder)) return;
  make_folder(folder.parent_path());
  make_one_folder(folder);
  File::sync_folder(folder.parent_path());
}

inline void rename_over(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_on(to, "put in place");
}

inline void remove_tree(const Path& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  if (error) fail_on(path, "remove", error);
}

/// Throws unless a name that a file gave stays in that file's folder.
inline void require_plain_name(std::string_view name) {
  const bool has_separator =
      name.find_first_of(std::string_view("/\\\0", 3)) != std::string_view::npos;
  if (name.empty() || name == "." || name == ".." || has_separator) {
    fail<FileError>("'{}' is not the plain name of a file in the same folder", name);
  }
}

}  // namespace shardopt::detail
// NOLINTEND(*StdCLibraryFunctions)
