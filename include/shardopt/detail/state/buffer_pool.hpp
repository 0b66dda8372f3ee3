#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/state/rank_context.hpp"

namespace shardopt::detail {

/// Buffers that each hold one whole segment while a lease is open, or a transfer under way.
///
/// The largest segments get a buffer each. The others share `max_open_leases` equal buffers, and
/// the split falls where the total is least. One huge embedding therefore costs its size once, and
/// any `max_open_leases` units fit whatever the order in which they open and close. Each type of
/// segment has buffers of its own.
///
/// Ranks that make the same calls pick the same buffers, which the collectives rely on.
class BufferPool {
 public:
  struct Buffer {
    Region region;
    /// Recorded when the last lease on it closed.
    const Event* closed = nullptr;
    /// The segment that it was last claimed for, until `forget`.
    std::optional<std::size_t> segment{};
    int leases = 0;
    std::uint64_t last_use = 0;
    /// The last transfer from or into it.
    Work work{};

    [[nodiscard]] std::byte* data() const { return region.data(); }
  };

  /// `shard_of(unit_layout)` gives the elements per shard that a buffer holds of that segment.
  /// `spare` more buffers are shared, for transfers that run ahead of the leases. With no arena,
  /// the buffers have no memory, and the pool only counts leases. `claim` chooses among the first
  /// `most_idle` idle buffers, so that a CPU's others get pages only if they are needed.
  template <class ShardOf>
  BufferPool(RankContext& context, std::optional<Arena> arena, const ShardOf& shard_of,
             int spare = 0, std::size_t most_idle = SIZE_MAX)
      : context_(context), most_idle_(most_idle) {
    for (const SegmentLayout& segment : context.layout.segments)
      segments_.push_back({segment.bytes(context.shards * shard_of(segment))});
    for (const DType type : all_dtypes) {
      reserve(type, arena,
              static_cast<std::size_t>(context.options.max_open_leases) +
                  static_cast<std::size_t>(spare));
    }
  }

  /// Gives further segments a buffer each, from the first on, up to so many of their elements. The
  /// pool then has less than `most_bytes`.
  void dedicate(std::optional<Arena> arena, std::int64_t elements, std::int64_t most_bytes) {
    for (std::size_t index = 0; index < segments_.size(); ++index) {
      Segment& segment = segments_[index];
      const std::int64_t size = context_.shards * context_.layout.segments[index].shard();
      const std::int64_t bytes = arena ? segment.bytes + (6 * alignment) : 0;  // With its padding.
      if (!serves(index) || is_dedicated(index) || size > elements || bytes_ + bytes >= most_bytes)
        continue;
      elements -= size;
      bytes_ += bytes;
      segment.dedicated = &kept_.emplace_back(make_buffer(arena, segment.bytes));
    }
  }
  [[nodiscard]] bool is_dedicated(std::size_t segment) const {
    return segments_[segment].dedicated != nullptr;
  }

  /// Adds a note to the plan if the buffers take half or more of what sharding `what` saves.
  void note_if_costly(std::string_view what, std::int64_t saving) const {
    if (bytes_ == 0 || 2 * bytes_ < saving) return;
    context_.planner.add_note(formatted(
        "sharding the {} saves {}, but their lease buffers take {}. The largest unit is '{}' "
        "({}): split it, or lower max_open_leases",
        what, format_bytes(saving), format_bytes(bytes_), context_.segment_name(largest_),
        format_bytes(segments_[largest_].bytes)));
  }

  /// False for a segment with nothing to hold, which must not be claimed or opened.
  [[nodiscard]] bool serves(std::size_t segment) const { return segments_[segment].bytes > 0; }

  /// The buffer that holds `segment`, or null.
  [[nodiscard]] Buffer* find(std::size_t segment) const { return segments_[segment].holder; }

  [[nodiscard]] bool is_leased(std::size_t segment) const {
    return find(segment) != nullptr && find(segment)->leases > 0;
  }

  /// Throws UsageError if a lease on `segment` would be one too many.
  void require_room(std::size_t segment) const {
    const int limit = context_.options.max_open_leases;
    const OfType& same = of_type(segment);
    if (!serves(segment) || same.leased < limit || is_leased(segment)) return;
    std::string open;
    for (std::size_t other = 0; other < segments_.size(); ++other) {
      if (is_leased(other) && &of_type(other) == &same)
        open += formatted("{}'{}'", open.empty() ? "" : ", ", context_.segment_name(other));
    }
    fail("cannot open a lease on '{}': max_open_leases is {}, and leases are open on {}",
         context_.segment_name(segment), limit, open);
  }

  /// Grows with each use of a buffer.
  [[nodiscard]] std::uint64_t clock() const { return clock_; }
  /// Counts as a use of the buffer that holds `segment`.
  void touch(std::size_t segment) { find(segment)->last_use = ++clock_; }

  /// Gives `segment` the buffer that has been idle longest. Null if none has been since
  /// `idle_since`. One is idle after `require_room`. `writer` waits until the buffer's earlier
  /// users are done.
  Buffer* claim(std::size_t segment, Stream writer, std::uint64_t idle_since = UINT64_MAX) {
    Buffer* buffer = segments_[segment].dedicated != nullptr ? segments_[segment].dedicated
                                                             : longest_idle(of_type(segment));
    if (buffer == nullptr || buffer->last_use > idle_since) return nullptr;
    context_.collectives().await_release(buffer->work, writer);
    context_.device().wait(writer, *buffer->closed);
    forget(*buffer);
    buffer->segment = segment;
    buffer->work = {};
    buffer->last_use = ++clock_;
    return segments_[segment].holder = buffer;
  }

  /// A buffer must hold the segment.
  Buffer& open(std::size_t segment) {
    if (find(segment)->leases++ == 0) ++of_type(segment).leased;
    return *find(segment);
  }

  void close(std::size_t segment) {
    if (!serves(segment)) return;
    Buffer& buffer = *find(segment);
    if (--buffer.leases > 0) return;
    --of_type(segment).leased;
    buffer.last_use = ++clock_;
    if (context_.options.poison_leases) {
      context_.collectives().await_release(buffer.work, Stream::trainer);
      context_.device().fill(buffer.data(), nan_byte, segments_[segment].bytes, Stream::trainer);
      forget(buffer);
    }
    context_.device().record(*buffer.closed, Stream::trainer);
  }

  /// Marks what the buffer holds of `segment`, if any does, as out of date.
  void forget(std::size_t segment) {
    if (find(segment) != nullptr) forget(*find(segment));
  }

 private:
  struct Segment {
    std::int64_t bytes = 0;
    Buffer* dedicated = nullptr;
    Buffer* holder = nullptr;
  };

  struct OfType {
    std::vector<Buffer> buffers;
    std::size_t first_shared = 0;
    int leased = 0;
  };

  OfType& of_type(std::size_t segment) {
    return by_type_[static_cast<std::size_t>(context_.type(segment))];
  }
  [[nodiscard]] const OfType& of_type(std::size_t segment) const {
    return by_type_[static_cast<std::size_t>(context_.type(segment))];
  }

  void reserve(DType type, std::optional<Arena> arena, std::size_t shared) {
    std::vector<std::size_t> by_size;
    for (std::size_t segment = 0; segment < segments_.size(); ++segment) {
      if (serves(segment) && context_.type(segment) == type) by_size.push_back(segment);
    }
    if (by_size.empty()) return;
    std::ranges::sort(by_size, {}, [&](std::size_t segment) {
      return std::pair(-segments_[segment].bytes, segment);
    });
    if (segments_[by_size.front()].bytes > segments_[largest_].bytes) largest_ = by_size.front();
    const auto shared_count = [&](std::size_t dedicated) {
      return std::min(shared, by_size.size() - dedicated);
    };
    auto& [buffers, first_shared, leased] = of_type(by_size.front());
    std::int64_t least = 0;
    std::int64_t dedicated_bytes = 0;
    for (std::size_t dedicated = 0; dedicated < by_size.size(); ++dedicated) {
      const std::int64_t next = segments_[by_size[dedicated]].bytes;
      const std::int64_t total =
          dedicated_bytes + (static_cast<std::int64_t>(shared_count(dedicated)) * next);
      if (dedicated == 0 || total < least) {
        least = total;
        first_shared = dedicated;
      }
      dedicated_bytes += next;
    }
    if (arena) bytes_ += least;
    buffers.resize(first_shared + shared_count(first_shared));
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      Segment& segment = segments_[by_size[std::min(i, first_shared)]];
      buffers[i] = make_buffer(arena, segment.bytes);
      if (i < first_shared) segment.dedicated = &buffers[i];
    }
  }

  Buffer make_buffer(std::optional<Arena> arena, std::int64_t bytes) {
    return {arena ? context_.planner.reserve(*arena, &MemoryUse::buffers, bytes) : Region{},
            &context_.reserve_event()};
  }

  void forget(Buffer& buffer) {
    if (buffer.segment && find(*buffer.segment) == &buffer)
      segments_[*buffer.segment].holder = nullptr;
    buffer.segment.reset();
  }

  Buffer* longest_idle(OfType& same) const {
    Buffer* best = nullptr;
    for (std::size_t i = same.first_shared, idle = 0; i < same.buffers.size() && idle < most_idle_;
         ++i) {
      Buffer& buffer = same.buffers[i];
      if (buffer.leases > 0) continue;
      ++idle;
      if (best == nullptr || buffer.last_use < best->last_use) best = &buffer;
    }
    return best;
  }

  RankContext& context_;
  std::size_t most_idle_;
  std::vector<Segment> segments_;
  std::array<OfType, all_dtypes.size()> by_type_;
  std::deque<Buffer> kept_;
  std::size_t largest_ = 0;
  std::int64_t bytes_ = 0;
  std::uint64_t clock_ = 0;
};

}  // namespace shardopt::detail
