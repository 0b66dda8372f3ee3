#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// Buffers that each hold one whole unit while a lease is open, or a transfer under way.
///
/// The largest units get a buffer each. The others share `max_open_leases` equal buffers, and the
/// split falls where the total is least. One huge embedding therefore costs its size once, and any
/// `max_open_leases` units fit whatever the order in which they open and close.
///
/// Ranks that make the same calls pick the same buffers, which the transports rely on.
class BufferPool {
 public:
  class Plan {
   public:
    /// `shard_of(unit_layout)` gives the elements per rank that a buffer holds of that unit.
    template <class ShardOf>
    Plan(Blueprint& blueprint, Arena arena, const ShardOf& shard_of) {
      for (const UnitLayout& unit : blueprint.layout.units) {
        unit_bytes_.push_back(blueprint.compute_bytes(blueprint.layout.ranks * shard_of(unit)));
      }
      reserve(blueprint, arena);
    }

    /// Adds a note if the buffers take half or more of what sharding `what` saves.
    void weigh_against(Blueprint& blueprint, std::string_view what, std::int64_t saving) const {
      if (bytes_ == 0 || 2 * bytes_ < saving) return;
      const std::size_t largest = by_size_.front();
      blueprint.add_note(formatted(
          "sharding the {} saves {}, but their lease buffers take {}. The largest unit is '{}' "
          "({}): split it, or lower max_open_leases",
          what, format_bytes(saving), format_bytes(bytes_),
          blueprint.model.name(blueprint.model.units()[largest]),
          format_bytes(unit_bytes_[largest])));
    }

   private:
    friend class BufferPool;

    void reserve(Blueprint& blueprint, Arena arena) {
      for (std::size_t unit = 0; unit < unit_bytes_.size(); ++unit) {
        if (unit_bytes_[unit] > 0) by_size_.push_back(unit);
      }
      std::ranges::sort(by_size_, [&](std::size_t a, std::size_t b) {
        return unit_bytes_[a] != unit_bytes_[b] ? unit_bytes_[a] > unit_bytes_[b] : a < b;
      });
      const auto leases = static_cast<std::size_t>(blueprint.options.max_open_leases);
      const auto shared_count = [&](std::size_t dedicated) {
        return std::min(leases, by_size_.size() - dedicated);
      };

      std::int64_t dedicated_bytes = 0;
      for (std::size_t dedicated = 0; dedicated < by_size_.size(); ++dedicated) {
        const std::int64_t next = unit_bytes_[by_size_[dedicated]];
        const std::int64_t total =
            dedicated_bytes + (static_cast<std::int64_t>(shared_count(dedicated)) * next);
        if (dedicated == 0 || total < bytes_) {
          bytes_ = total;
          dedicated_ = dedicated;
        }
        dedicated_bytes += next;
      }
      for (std::size_t i = 0; i < dedicated_ + shared_count(dedicated_); ++i) {
        const std::int64_t bytes = unit_bytes_[by_size_[std::min(i, dedicated_)]];
        regions_.push_back(blueprint.reserve(arena, &MemoryUse::buffers, bytes));
      }
    }

    std::vector<std::int64_t> unit_bytes_;
    std::vector<std::size_t> by_size_;
    std::size_t dedicated_ = 0;
    std::int64_t bytes_ = 0;
    std::vector<Region> regions_;
  };

  struct Buffer {
    std::byte* data = nullptr;
    /// The unit that it was last claimed for, until `forget`.
    std::optional<std::size_t> unit{};
    int leases = 0;
    std::uint64_t last_use = 0;
    /// The last transfer from or into it.
    Ticket ticket{};
    /// Recorded when the last lease on it closed.
    Event closed{};
  };

  BufferPool(const Plan& plan, Runtime& runtime)
      : runtime_(runtime),
        unit_bytes_(plan.unit_bytes_),
        first_shared_(plan.dedicated_),
        dedicated_(unit_bytes_.size()),
        holder_(unit_bytes_.size()) {
    buffers_.reserve(plan.regions_.size());
    for (const Region region : plan.regions_) {
      buffers_.push_back({.data = runtime.at(region), .closed = runtime.backend().make_event()});
    }
    for (std::size_t i = 0; i < first_shared_; ++i) dedicated_[plan.by_size_[i]] = &buffers_[i];
  }

  /// False for a unit with nothing to hold. The members below are not for such a unit.
  [[nodiscard]] bool serves(std::size_t unit) const { return unit_bytes_[unit] > 0; }

  /// The buffer that holds `unit`, or null.
  [[nodiscard]] Buffer* find(std::size_t unit) const { return holder_[unit]; }

  /// Throws UsageError if a lease on `unit` would be one too many.
  void require_room(std::size_t unit) const {
    const int limit = runtime_.options().max_open_leases;
    if (leased_ < limit || (find(unit) != nullptr && find(unit)->leases > 0)) return;
    std::string open;
    for (const Buffer& buffer : buffers_) {
      if (buffer.leases == 0 || !buffer.unit) continue;
      open += formatted("{}'{}'", open.empty() ? "" : ", ", runtime_.unit_name(*buffer.unit));
    }
    fail("cannot open a lease on '{}': max_open_leases is {}, and leases are open on {}",
         runtime_.unit_name(unit), limit, open);
  }

  /// Gives `unit` the buffer that has been idle longest. Null if none is idle, which cannot happen
  /// after `require_room`. `writer` waits until the buffer's earlier users are done.
  Buffer* claim(std::size_t unit, Stream writer) {
    Buffer* buffer = dedicated_[unit] != nullptr ? dedicated_[unit] : longest_idle();
    if (buffer == nullptr) return nullptr;
    runtime_.transport().await_release(buffer->ticket, writer);
    runtime_.backend().wait(writer, buffer->closed);
    forget(*buffer);
    buffer->unit = unit;
    buffer->ticket = {};
    buffer->last_use = ++clock_;
    return holder_[unit] = buffer;
  }

  void open(Buffer& buffer) {
    if (buffer.leases++ == 0) ++leased_;
  }

  void close(std::size_t unit) {
    Buffer& buffer = *find(unit);
    if (--buffer.leases > 0) return;
    --leased_;
    buffer.last_use = ++clock_;
    if (runtime_.options().poison_leases) {
      runtime_.transport().await_release(buffer.ticket, Stream::trainer);
      runtime_.backend().fill(buffer.data, nan_byte, unit_bytes_[unit], Stream::trainer);
      forget(buffer);
    }
    runtime_.backend().record(buffer.closed, Stream::trainer);
  }

  /// Marks what the buffer holds of `unit`, if any does, as out of date.
  void forget(std::size_t unit) {
    if (find(unit) != nullptr) forget(*find(unit));
  }

 private:
  void forget(Buffer& buffer) {
    if (buffer.unit && holder_[*buffer.unit] == &buffer) holder_[*buffer.unit] = nullptr;
    buffer.unit.reset();
  }

  Buffer* longest_idle() {
    Buffer* best = nullptr;
    for (std::size_t i = first_shared_; i < buffers_.size(); ++i) {
      Buffer& buffer = buffers_[i];
      if (buffer.leases == 0 && (best == nullptr || buffer.last_use < best->last_use))
        best = &buffer;
    }
    return best;
  }

  Runtime& runtime_;
  std::vector<std::int64_t> unit_bytes_;
  std::vector<Buffer> buffers_;
  std::size_t first_shared_;
  // By unit.
  std::vector<Buffer*> dedicated_;
  std::vector<Buffer*> holder_;
  int leased_ = 0;
  std::uint64_t clock_ = 0;
};

}  // namespace shardopt::detail
