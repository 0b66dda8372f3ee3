#pragma once

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/io/file.hpp"

namespace shardopt::detail {

/// Direct I/O takes only addresses, offsets and sizes that are multiples of this.
inline constexpr std::int64_t sector_bytes = 4096;

inline std::byte* next_sector(std::byte* address) {
  return address + (-reinterpret_cast<std::uintptr_t>(address) % sector_bytes);
}

/// A file of zeros with all its space reserved. It loses its name at once, so it ends with the
/// process however that does. Its bytes bypass the page cache. Any thread may read it.
class ScratchFile {
 public:
  ScratchFile(const Path& folder, std::int64_t bytes) : file_(create_in(folder)) {
    std::error_code unknown;
    if (const std::uintmax_t free = std::filesystem::space(folder, unknown).available;
        std::cmp_less(free, bytes)) {
      fail<FileError>("'{}' has {} bytes free, but a rank needs {}", folder.string(), free, bytes);
    }
    if (const int error = ::posix_fallocate(descriptor(), 0, round_up(bytes, sector_bytes)))
      fail_on(path(), formatted("reserve {} bytes for", bytes), {error, std::generic_category()});
    if (::fcntl(descriptor(), F_SETFL, O_DIRECT) != 0) fail_on(path(), "use direct I/O on");
  }

  [[nodiscard]] const Path& path() const { return file_.path(); }
  [[nodiscard]] int descriptor() const { return file_.descriptor_.get(); }

  // These take any range, and wait.

  void read(Range bytes, std::byte* target) const {
    through_sectors(bytes, [&](Range part, std::int64_t start, std::span<std::byte> sectors) {
      file_.read(start, sectors);
      std::copy_n(sectors.data() + (part.begin - start), part.size(),
                  target + (part.begin - bytes.begin));
    });
  }

  void write(Range bytes, const std::byte* source) const {
    through_sectors(bytes, [&](Range part, std::int64_t start, std::span<std::byte> sectors) {
      const std::int64_t end = start + std::ssize(sectors);
      if (part.begin > start) file_.read(start, sectors.first(sector_bytes));
      if (part.end < end) file_.read(end - sector_bytes, sectors.last(sector_bytes));
      std::copy_n(source + (part.begin - bytes.begin), part.size(),
                  sectors.data() + (part.begin - start));
      file_.write(start, sectors);
    });
  }

 private:
  static File create_in(const Path& folder) {
    make_folder(folder);
    std::string name = folder / "shardopt-state-XXXXXX";
    Descriptor descriptor(::mkostemp(name.data(), O_CLOEXEC));
    if (descriptor.get() < 0) fail_on(folder, "create a file in");
    if (::unlink(name.c_str()) != 0) fail_on(name, "remove");
    return {name, std::move(descriptor)};
  }

  /// Calls `visit` with each part, and the offset of the sectors around it and room for them.
  template <class Visitor>
  static void through_sectors(Range bytes, const Visitor& visit) {
    constexpr std::int64_t most = std::int64_t{1} << 20U;
    std::vector<std::byte> room(
        static_cast<std::size_t>(std::min(bytes.size(), most) + (3 * sector_bytes)));
    bytes.in_chunks(most, [&](Range part) {
      const std::int64_t start = part.begin / sector_bytes * sector_bytes;
      visit(part, start,
            {next_sector(room.data()),
             static_cast<std::size_t>(round_up(part.end, sector_bytes) - start)});
    });
  }

  File file_;
};

/// Reads and writes whole sectors of a ScratchFile in the background, by Linux's native AIO. Unlike
/// io_uring, containers allow that. Each of its slots has at most one transfer under way.
class IoQueue {
 public:
  enum class Direction : std::uint8_t { read, write };

  IoQueue(const ScratchFile& file, std::size_t slots) : file_(file), slots_(slots) {
    if (::syscall(SYS_io_setup, slots, &context_) != 0)
      fail_on(file.path(), "start asynchronous I/O on");
  }
  IoQueue(const IoQueue&) = delete;
  IoQueue& operator=(const IoQueue&) = delete;
  /// Waits for what is under way.
  ~IoQueue() { ::syscall(SYS_io_destroy, context_); }

  void start(std::size_t slot, Direction direction, Range bytes, std::byte* memory) {
    iocb request{};
    request.aio_data = slot;
    request.aio_lio_opcode = direction == Direction::read ? IOCB_CMD_PREAD : IOCB_CMD_PWRITE;
    request.aio_fildes = static_cast<std::uint32_t>(file_.descriptor());
    request.aio_buf = reinterpret_cast<std::uintptr_t>(memory);
    request.aio_nbytes = static_cast<std::uint64_t>(bytes.size());
    request.aio_offset = bytes.begin;
    iocb* requests = &request;
    const Transfer transfer{direction == Direction::read ? "read" : "write", bytes.size()};
    if (::syscall(SYS_io_submit, context_, 1, &requests) != 1)
      fail_on(file_.path(), transfer.action);
    slots_[slot] = transfer;
  }

  /// Until the slot is free. Throws FileError if any transfer has failed meanwhile.
  void wait(std::size_t slot, std::chrono::seconds timeout) {
    while (slots_[slot].action != nullptr) {
      io_event event{};
      timespec patience{timeout.count(), 0};
      const auto found = ::syscall(SYS_io_getevents, context_, 1, 1, &event, &patience);
      if (found < 0 && errno == EINTR) continue;
      if (found == 0) errno = ETIMEDOUT;
      if (found <= 0) fail_on(file_.path(), slots_[slot].action);
      const Transfer done = std::exchange(slots_[event.data], {});
      if (event.res == done.bytes) continue;
      fail_on(file_.path(), done.action,
              {event.res < 0 ? static_cast<int>(-event.res) : EIO, std::generic_category()});
    }
  }

 private:
  struct Transfer {
    const char* action = nullptr;
    std::int64_t bytes = 0;
  };

  const ScratchFile& file_;
  std::vector<Transfer> slots_;
  aio_context_t context_ = 0;
};

}  // namespace shardopt::detail
