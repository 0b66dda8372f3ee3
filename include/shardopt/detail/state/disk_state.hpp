#pragma once

// ZeRO-Infinity (Rajbhandari et al., 2021): the slots lie in a file, and pass through the update a
// record at a time. A record has all arrays of some consecutive elements, so it takes one read and
// one write, and a step goes through the file in order:
//
//     being written     in the kernel     being read
//     | 3 | 4 | 5 |         | 6 |          | 7 | 8 |

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "shardopt/detail/device/disk_arena.hpp"
#include "shardopt/detail/state/optimizer_state.hpp"

namespace shardopt::detail {

/// With no state on a disk it holds nothing. One thread at a time may use it, and after `start` no
/// member throws: an error marks the arena as damaged, and makes all later records NaN.
class DiskState {
 public:
  DiskState(RankContext& context, const StatePartition& state, const OptimizerState& slots)
      : context_(context), state_(state), slots_(slots) {
    std::int64_t padding = 0;
    for (std::size_t segment = 0; segment < context.layout.segments.size(); ++segment) {
      if (!context.is_on_disk(segment)) continue;
      const std::int64_t shard = context.own_shard(segment).size();
      const auto& runs = context.groups.runs(segment);
      for (const RuleRun& run : runs) {
        buffer_bytes_ =
            std::max(buffer_bytes_, record_bytes(run, std::min(shard, record_elements)));
      }
      padding +=
          most_padding * ((state.shards() * divide_up(shard, record_elements)) + std::ssize(runs));
    }
    if (buffer_bytes_ == 0) return;
    context.planner.skip(Arena::disk, Space::disk, &MemoryUse::buffers, padding);
    buffers_ = context.planner.reserve(Arena::pageable, &MemoryUse::buffers,
                                       (std::ssize(loaded_) * buffer_bytes_) + sector_bytes);
  }

  /// A run may have nothing to store: no moments, and weights that are their own masters.
  [[nodiscard]] bool holds(std::size_t segment, const RuleRun& run) const {
    return context_.is_on_disk(segment) && record_bytes(run, 1) > 0;
  }

  /// Once, when the file has been made.
  void start() {
    if (buffer_bytes_ == 0) return;
    for (std::size_t segment = 0; segment < context_.layout.segments.size(); ++segment) {
      // They are cut where tiles are, and wherever an update may be.
      state_.range(segment).in_chunks(context_.own_shard(segment).size(), [&](Range shard) {
        shard.in_chunks(record_elements, [&](Range chunk) {
          for (const RuleRun& run : context_.groups.runs(segment))
            add_record(segment, run, run.range.within(chunk));
        });
      });
    }
    timeout_ = std::chrono::ceil<std::chrono::seconds>(context_.group().timeout());
    context_.group().failing_together(
        [&] { queue_.emplace(context_.disk().file(), loaded_.size()); });
  }

  /// Calls `visit(elements, record)` for the records in `part` of a segment's range. If it `writes`
  /// to them, they then go back. The next ones are read ahead, even those of the next segment.
  template <class Visitor>
  void stream(std::size_t segment, Range part, bool writes, const Visitor& visit) {
    const auto first_from = [&](std::int64_t offset) {
      const auto place = [](const Record& each) {
        return std::tuple(each.segment, each.part.begin);
      };
      return static_cast<std::size_t>(
          std::ranges::lower_bound(records_, std::tuple(segment, offset), {}, place) -
          records_.begin());
    };
    for (std::size_t index = first_from(part.begin), end = first_from(part.end); index < end;
         ++index) {
      unless_damaged([&] {
        for (std::size_t next = index; next <= index + read_ahead; ++next) request(next);
        queue_->wait(slot_of(index), timeout_);
      });
      if (context_.disk().is_damaged()) std::fill_n(buffer_of(index), buffer_bytes_, nan_byte);
      visit(records_[index].part, buffer_of(index));
      if (writes) unless_damaged([&] { transfer(index, IoQueue::Direction::write); });
    }
  }

  /// After the last `stream`. The file then has all, and others may use it.
  void finish() {
    if (!queue_) return;
    unless_damaged([&] {
      for (std::size_t slot = 0; slot < loaded_.size(); ++slot) queue_->wait(slot, timeout_);
    });
    loaded_.fill(std::nullopt);
  }

 private:
  struct Record {
    std::size_t segment = 0;
    Range part;
    Range in_file;
  };

  /// For Adam that is 1.5 MiB, so that all buffers stay in the cache. With four times as much, a
  /// step on a Zen 5 took a fifth longer.
  static constexpr std::int64_t record_elements = std::int64_t{16} * tile_elements;
  static constexpr std::size_t read_ahead = 2;
  /// Of a record: the gaps after its arrays, and the rest of its last sector.
  static constexpr std::int64_t most_padding =
      ((alignment + MemoryPlanner::gap) * (3 + 2 * max_moments)) + sector_bytes;

  [[nodiscard]] std::int64_t record_bytes(const RuleRun& run, std::int64_t elements) const {
    return round_up(slots_.of(run.first_param).offset_in_record(nullptr, elements), sector_bytes);
  }

  void add_record(std::size_t segment, const RuleRun& run, Range part) {
    if (part.empty() || !holds(segment, run)) return;
    const std::int64_t bytes = record_bytes(run, part.size());
    const std::int64_t start = records_.empty() ? 0 : records_.back().in_file.end;
    records_.push_back({segment, part, {start, start + bytes}});
    const SlotTable& table = slots_.of(run.first_param);
    for (const Slot& slot : table) {
      for (const Slot::Array& array : slot.arrays) {
        if (array.weights != nullptr) continue;
        context_.disk().place(table.address(array, run.first_param, part.begin - run.range.begin),
                              Range{0, array.bytes(part.size())}.shifted(
                                  start + table.offset_in_record(&array, part.size())));
      }
    }
  }

  [[nodiscard]] std::size_t slot_of(std::size_t index) const { return index % loaded_.size(); }
  [[nodiscard]] std::byte* buffer_of(std::size_t index) const {
    return next_sector(buffers_.data()) +
           (static_cast<std::int64_t>(slot_of(index)) * buffer_bytes_);
  }

  void request(std::size_t index) {
    if (index >= records_.size() || std::exchange(loaded_[slot_of(index)], index) == index) return;
    queue_->wait(slot_of(index), timeout_);
    transfer(index, IoQueue::Direction::read);
  }

  void transfer(std::size_t index, IoQueue::Direction direction) {
    queue_->start(slot_of(index), direction, records_[index].in_file, buffer_of(index));
  }

  template <class Body>
  void unless_damaged(const Body& body) {
    try {
      if (!context_.disk().is_damaged()) body();
    } catch (const FileError& error) {
      context_.disk().mark_damaged(error);
    }
  }

  const RankContext& context_;
  const StatePartition& state_;
  const OptimizerState& slots_;
  std::vector<Record> records_;
  std::int64_t buffer_bytes_ = 0;
  Region buffers_;
  /// The record that each buffer has, or is getting.
  std::array<std::optional<std::size_t>, 6> loaded_;
  std::chrono::seconds timeout_{};
  std::optional<IoQueue> queue_;
};

}  // namespace shardopt::detail
