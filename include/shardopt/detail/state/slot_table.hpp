#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/device/host_copier.hpp"
#include "shardopt/detail/state/codec.hpp"
#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

/// One kind of optimizer state, with a number for each trainable element.
struct Slot {
  enum class Role : std::uint8_t { master, moment, ema };

  struct Array : SlotArray {
    // It lies in one of these.
    /// A moment, which has only the elements of one rule's parameters.
    Region region{};
    const SegmentArray* by_segment = nullptr;
    /// Beside the state, these serve as an fp32 master or as its upper halves.
    const Params* weights = nullptr;
  };

  std::string_view name;
  Role role = Role::moment;
  Codec codec;
  std::vector<Array> arrays{};

  /// Setting a weight sets these too. The others start from 0.
  [[nodiscard]] bool follows_weight() const { return role != Role::moment; }
};

/// The state on this rank of the parameters with one rule and type: the master weights, each of the
/// rule's moments, and the EMA if there is one. Planning, offload, checkpoints and gathering walk
/// this table, and know no rule.
class SlotTable {
 public:
  /// A parameter's moments have the element at `offset` of its segment's range at `origin +
  /// offset`.
  SlotTable(const Layout& layout, const StatePartition& state,
            const std::vector<std::int64_t>& origins, std::vector<Slot> slots)
      : layout_(layout), state_(state), origins_(origins), slots_(std::move(slots)) {}

  [[nodiscard]] auto begin() const { return slots_.begin(); }
  [[nodiscard]] auto end() const { return slots_.end(); }

  /// The first with this role, which must exist.
  const Slot& operator[](Slot::Role role) const {
    return *std::ranges::find(slots_, role, &Slot::role);
  }

  /// The elements of a trainable parameter whose state this rank holds.
  [[nodiscard]] Range elements(std::size_t param) const {
    return layout_.piece(param, state_.range(layout_.params[param].segment));
  }

  /// Where an array has its value for one of those elements.
  [[nodiscard]] std::byte* address(const Slot::Array& array, std::size_t param,
                                   std::int64_t element) const {
    const ParamLayout& at = layout_.params[param];
    const std::int64_t offset = at.range.begin + element;
    if (array.weights == nullptr && array.by_segment == nullptr)
      return array.region.data() + array.bytes(origins_[param] + offset);
    std::byte* start = array.weights != nullptr ? array.weights->target(at.segment).data
                                                : (*array.by_segment)[at.segment];
    return start + array.bytes(offset - state_.range(at.segment).begin);
  }

  /// For an array of floats. Halves show as bf16.
  [[nodiscard]] LocalTensor local(const Slot::Array& array, std::size_t param) const {
    const Range own = elements(param);
    return {own.empty() ? nullptr : address(array, param, own.begin), own,
            array.value_bytes == 2 ? DType::bf16 : DType::fp32};
  }

  /// Where an array starts in a DiskState's record of so many elements. With none, where the last
  /// ends.
  [[nodiscard]] std::int64_t offset_in_record(const Slot::Array* wanted,
                                              std::int64_t elements) const {
    std::int64_t offset = 0;
    for (const Slot& slot : slots_) {
      for (const Slot::Array& array : slot.arrays) {
        if (&array == wanted) return offset;
        if (array.weights == nullptr)
          offset += round_up(array.bytes(elements), alignment) + MemoryPlanner::gap;
      }
    }
    return offset;
  }

  /// Points a job at a run's state for `part` of the segment's range. Unless it is null, `record`
  /// has that.
  void bind(UpdateJob& job, const RuleRun& run, Range part, std::byte* record) const {
    const auto at = [&](const Slot::Array& array) {
      if (record != nullptr && array.weights == nullptr)
        return record + offset_in_record(&array, part.size());
      return address(array, run.first_param, part.begin - run.range.begin);
    };
    std::size_t moment = 0;
    for (const Slot& slot : slots_) {
      const auto floats = [&](const Slot::Array& array) {
        return reinterpret_cast<float*>(at(array));
      };
      if (slot.codec.is_split) {
        job.uppers = reinterpret_cast<Bits16*>(at(slot.arrays.front()));
        job.remainders = reinterpret_cast<Bits16*>(at(slot.arrays.back()));
        continue;
      }
      if (slot.follows_weight()) {
        (slot.role == Slot::Role::master ? job.master : job.ema) = floats(slot.arrays.front());
        continue;
      }
      if (slot.codec.coding) job.peaks[moment] = floats(slot.arrays.back());
      job.moments[moment++] = at(slot.arrays.front());
    }
  }

 private:
  const Layout& layout_;
  const StatePartition& state_;
  const std::vector<std::int64_t>& origins_;
  std::vector<Slot> slots_;
};

}  // namespace shardopt::detail
