#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fault.hpp"

namespace gpusim {

/// A block's shared memory. It faults if two threads touch a byte with no barrier between them and
/// one of them writes, whatever order the threads happened to run in.
class SharedMemory {
 public:
  explicit SharedMemory(std::size_t bytes) : bytes_(bytes), history_(bytes) {}

  void pass_barrier() { ++phase_; }

  /// Makes every byte unwritten again.
  void start_block() { first_phase_ = ++phase_; }

  std::byte* access(std::uint64_t address, std::size_t bytes, unsigned thread, bool writes) {
    if (address % bytes != 0) fault("misaligned: {} bytes of shared memory at {}", bytes, address);
    if (address >= bytes_.size() || address + bytes > bytes_.size()) {
      fault("out of bounds: shared memory at {}, of {} bytes", address, bytes_.size());
    }
    for (std::size_t at = address; at < address + bytes; ++at) {
      History& past = history_[at];
      if (clashes(past.write, thread) || (writes && clashes(past.reads, thread))) {
        fault("missing barrier: thread {} races for shared byte {}", thread, at);
      }
      if (writes) {
        past.write = {phase_, thread};
      } else {
        if (past.write.phase < first_phase_)
          fault("missing barrier or write: thread {} reads unwritten shared byte {}", thread, at);
        past.reads = {phase_, clashes(past.reads, thread) ? several : thread};
      }
    }
    return &bytes_[address];
  }

 private:
  static constexpr unsigned several = ~0U;

  struct Touch {
    std::uint32_t phase = 0;
    unsigned thread = 0;
  };

  struct History {
    Touch write;
    Touch reads;
  };

  [[nodiscard]] bool clashes(Touch earlier, unsigned thread) const {
    return earlier.phase == phase_ && earlier.thread != thread;
  }

  std::vector<std::byte> bytes_;
  std::vector<History> history_;
  std::uint32_t phase_ = 0;
  std::uint32_t first_phase_ = 0;
};

}  // namespace gpusim
