#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/memory_plan.hpp"

namespace shardopt::detail {

/// Every allocation, and every region of one, starts on a multiple of this.
inline constexpr std::int64_t alignment = 256;

enum class Space : std::uint8_t {
  device,
  host,
  pageable,  ///< Host memory that no stream copies while training, and so need not be pinned.
  disk,
};

/// An optimizer makes one allocation for each, and every buffer is a region of one of them.
enum class Arena : std::uint8_t {
  device,
  shared,  ///< Device memory that other ranks read. The collectives own it.
  host,
  pageable,
  /// One for all ranks, which each count their share of it. The collectives own it.
  common,
  /// The gradient sums of the CPU device, which a trainer may free between two steps.
  sums,
  /// A DiskArena.
  disk,
};

/// A buffer's place in an arena. It has an address once the arena has been allocated.
struct Region {
  std::byte* const* arena = nullptr;
  std::int64_t offset = 0;

  template <class T = std::byte>
  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(*arena + offset);
  }
};

/// Hands out the regions of the arenas, and adds them up. Each part of the engine reserves its
/// buffers in its constructor and has no others, so the plan cannot drift from the allocation.
class MemoryPlanner {
 public:
  /// The line of the plan that some bytes count towards.
  using Item = std::int64_t MemoryUse::*;

  MemoryPlanner() = default;
  MemoryPlanner(const MemoryPlanner&) = delete;
  MemoryPlanner& operator=(const MemoryPlanner&) = delete;

  Region reserve(Arena arena, Item item, std::int64_t bytes) {
    return reserve(arena, space_of(arena), item, bytes);
  }

  static Space space_of(Arena arena) {
    if (arena == Arena::disk) return Space::disk;
    return arena == Arena::host || arena == Arena::pageable ? Space::host : Space::device;
  }

  Region reserve(Arena arena, Space counted_as, Item item, std::int64_t bytes) {
    const Region region{&starts_[index(arena)], sizes_[index(arena)]};
    const std::int64_t padded = round_up(bytes, alignment);
    skip(arena, counted_as, item, padded);
    skip(arena, counted_as, &MemoryUse::buffers, gap_after(padded));
    return region;
  }

  /// Arrays that lie a power of two apart fight over the same cache lines. On a Zen 3, that made
  /// the update of 64 Mi parameters five times as slow.
  static constexpr std::int64_t gap = 5 * alignment;
  static std::int64_t gap_after(std::int64_t padded) {
    return padded >= (1 << 20) && padded % 4096 == 0 ? gap : 0;
  }

  /// Room that this rank does not use, and that keeps its plan the same as the others'.
  void skip(Arena arena, Space counted_as, Item item, std::int64_t bytes) {
    MemoryUse& in_memory = counted_as == Space::host ? plan_.host : plan_.device;
    MemoryUse& use = counted_as == Space::disk ? plan_.disk : in_memory;
    use.*item += bytes;
    sizes_[index(arena)] += bytes;
  }

  void add_note(std::string note) { plan_.notes.push_back(std::move(note)); }

  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }
  [[nodiscard]] std::int64_t bytes(Arena arena) const { return sizes_[index(arena)]; }

  /// Gives an arena's regions their addresses.
  void place(Arena arena, std::byte* start) { starts_[index(arena)] = start; }

 private:
  static std::size_t index(Arena arena) { return static_cast<std::size_t>(arena); }

  static constexpr std::size_t arenas = static_cast<std::size_t>(Arena::disk) + 1;

  MemoryPlan plan_;
  std::array<std::int64_t, arenas> sizes_{};
  std::array<std::byte*, arenas> starts_{};
};

}  // namespace shardopt::detail
