#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <string>

#include "shardopt/detail/io/scratch_file.hpp"

namespace shardopt::detail {

/// An arena whose bytes lie in a file. Its addresses have no memory, so a use that does not go
/// through `read` or `write` faults at once. They let the rest of the engine lay out and name state
/// on a disk as it does any other.
class DiskArena {
 public:
  DiskArena(const Path& folder, std::int64_t bytes)
      : file_(folder, bytes),
        bytes_(static_cast<std::size_t>(bytes)),
        start_(::mmap(nullptr, bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (start_ == MAP_FAILED) fail_on(file_.path(), "find addresses for");
  }
  DiskArena(const DiskArena&) = delete;
  DiskArena& operator=(const DiskArena&) = delete;
  ~DiskArena() { ::munmap(start_, bytes_); }

  [[nodiscard]] const ScratchFile& file() const { return file_; }
  [[nodiscard]] std::byte* start() const { return static_cast<std::byte*>(start_); }
  [[nodiscard]] bool holds(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(start_) <
           bytes_;
  }

  /// At set-up: says which bytes of the file the addresses from this one on stand for.
  void place(const std::byte* address, Range in_file) { extents_[address] = in_file; }

  void read(std::byte* target, const std::byte* address, std::int64_t bytes) const {
    for_each_extent(address, bytes,
                    [&](Range in_file, std::int64_t done) { file_.read(in_file, target + done); });
  }
  void write(const std::byte* address, const std::byte* source, std::int64_t bytes) const {
    for_each_extent(address, bytes,
                    [&](Range in_file, std::int64_t done) { file_.write(in_file, source + done); });
  }

  /// Once, if an update was cut short. Some of the state is then of one step and some of the last,
  /// so nothing may read it any more.
  void mark_damaged(const FileError& cause) {
    cause_ = cause.what();
    is_damaged_ = true;
  }
  [[nodiscard]] bool is_damaged() const { return is_damaged_; }
  void require_intact() const {
    if (is_damaged_) fail<FileError>("{}. Resume from the last checkpoint", cause_);
  }

 private:
  template <class Visitor>
  void for_each_extent(const std::byte* address, std::int64_t bytes, const Visitor& visit) const {
    require_intact();
    for (std::int64_t done = 0; done < bytes;) {
      const auto& [first, extent] = *std::prev(extents_.upper_bound(address + done));
      const Range part =
          Range{done, bytes}.shifted(extent.begin + (address - first)).within(extent);
      visit(part, done);
      done += part.size();
    }
  }

  ScratchFile file_;
  std::size_t bytes_;
  void* start_;
  std::map<const std::byte*, Range, std::less<>> extents_;
  std::string cause_;
  std::atomic<bool> is_damaged_{false};
};

}  // namespace shardopt::detail
