#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/state/slot_table.hpp"

namespace shardopt::detail {

/// A SlotTable for each rule and type of weight, for the segments that are `offloaded` or for the
/// others. They share the master weights and the EMA, while a rule's moments have only what this
/// rank updates of that rule's parameters, end to end.
class SlotTables {
 public:
  SlotTables(RankContext& context, const StatePartition& state, const Params& weights,
             bool offloaded)
      : context_(context),
        state_(state),
        offloaded_(offloaded),
        origins_(context.layout.params.size()) {
    std::vector<Slot> masters;
    masters.reserve(all_dtypes.size());
    for (const DType type : all_dtypes) masters.push_back(reserve_master(context, type, weights));
    const std::vector<std::int64_t> own = place_moments();
    std::vector<std::vector<Slot>> by_rule;
    for (std::size_t rule = 0; rule < own.size(); ++rule) {
      for (Slot& slot : by_rule.emplace_back(moments_of(rule))) {
        for (const SlotArray& array : slot.codec.arrays(slot.name)) {
          slot.arrays.push_back({array, context.planner.reserve(arena(), &MemoryUse::moments,
                                                                array.bytes(own[rule]))});
        }
      }
    }
    if (own.size() > 1) pad_to_fullest_rank(context, footprint(own));
    if (context.has_ema()) {
      const SegmentArray& ema = reserve(context, &MemoryUse::ema,
                                        [](const SegmentLayout&) { return size_of(DType::fp32); });
      for (std::vector<Slot>& slots : by_rule)
        slots.push_back({slot::ema, Slot::Role::ema, {}, {{{std::string(slot::ema)}, {}, &ema}}});
    }
    for (const std::vector<Slot>& rest : by_rule) {
      for (const Slot& master : masters) {
        std::vector<Slot> slots{master};
        slots.insert(slots.end(), rest.begin(), rest.end());
        tables_.emplace_back(context.layout, state, origins_, std::move(slots));
      }
    }
  }

  [[nodiscard]] const SlotTable& of(std::size_t param) const {
    return tables_[(context_.groups.rule_of(param) * all_dtypes.size()) +
                   static_cast<std::size_t>(context_.layout.segment_of(param).type)];
  }

 private:
  [[nodiscard]] Arena arena() const {
    if (!offloaded_) return Arena::device;
    return context_.policies.uses_disk ? Arena::disk : Arena::pageable;
  }

  template <class BytesOf>
  const SegmentArray& reserve(RankContext& context, MemoryPlanner::Item item,
                              const BytesOf& bytes_of) {
    SegmentArray& array = arrays_.emplace_back(state_.array(offloaded_, bytes_of));
    array.region = context.planner.reserve(arena(), item, array.bytes());
    return array;
  }

  /// For the segments of one type.
  Slot reserve_master(RankContext& context, DType type, const Params& weights) {
    Slot master{slot::master, Slot::Role::master, {.is_split = context.is_lean(type)}};
    bool is_weights = (master.codec.is_split || type == DType::fp32) &&
                      offloaded_ == context.policies.offloads_weights;
    for (const SlotArray& array : master.codec.arrays(master.name)) {
      Slot::Array& added = master.arrays.emplace_back(Slot::Array{array});
      if (std::exchange(is_weights, false)) {
        added.weights = &weights;
      } else {
        added.by_segment = &reserve(context, &MemoryUse::master, [&](const SegmentLayout& segment) {
          return segment.type == type ? array.value_bytes : 0;
        });
      }
    }
    return master;
  }

  [[nodiscard]] std::vector<Slot> moments_of(std::size_t index) const {
    const RuleInfo& rule = context_.groups.rules()[index];
    std::vector<Slot> slots;
    slots.reserve(rule.moments.size());
    for (std::size_t i = 0; i < rule.moments.size(); ++i) {
      slots.push_back({rule.moments[i], Slot::Role::moment,
                       rule.codings.empty() ? Codec{} : Codec{rule.codings[i]}});
    }
    return slots;
  }

  /// Returns this rank's elements, by rule.
  std::vector<std::int64_t> place_moments() {
    std::vector<std::int64_t> elements(context_.groups.rules().size());
    for (std::size_t segment = 0; segment < context_.layout.segments.size(); ++segment) {
      if (context_.is_offloaded(segment) != offloaded_) continue;
      for (const RuleRun& run : context_.groups.runs(segment)) {
        const Range part = run.range.within(state_.range(segment));
        origins_[run.first_param] = elements[run.rule] - part.begin;
        elements[run.rule] += part.size();
      }
      auto next = context_.groups.runs(segment).begin();
      std::int64_t origin = 0;
      for (const std::size_t param : context_.layout.segments[segment].trainable_params) {
        if (next != context_.groups.runs(segment).end() && next->first_param == param)
          origin = origins_[(next++)->first_param];
        origins_[param] = origin;
      }
    }
    return elements;
  }

  /// What the moments of so many elements add to the plan.
  [[nodiscard]] MemoryUse footprint(const std::vector<std::int64_t>& elements) const {
    MemoryUse use;
    for (std::size_t rule = 0; rule < elements.size(); ++rule) {
      for (const Slot& slot : moments_of(rule)) {
        for (const SlotArray& array : slot.codec.arrays(slot.name)) {
          const std::int64_t bytes = round_up(array.bytes(elements[rule]), alignment);
          use.moments += bytes;
          use.buffers += MemoryPlanner::gap_after(bytes);
        }
      }
    }
    return use;
  }

  /// The ranks hold different shares of each rule, and must all have one plan.
  void pad_to_fullest_rank(RankContext& context, const MemoryUse& own) const {
    std::vector elements(static_cast<std::size_t>(context.shards / state_.shards()),
                         std::vector<std::int64_t>(context.groups.rules().size()));
    for (std::size_t segment = 0; segment < context.layout.segments.size(); ++segment) {
      if (context.is_offloaded(segment) != offloaded_) continue;
      const std::int64_t size = state_.range(segment).size();
      for (const RuleRun& run : context.groups.runs(segment)) {
        for (std::int64_t at = run.range.begin / size; at * size < run.range.end; ++at) {
          elements[static_cast<std::size_t>(at)][run.rule] +=
              run.range.within({at * size, (at + 1) * size}).size();
        }
      }
    }
    MemoryUse most;
    for (const std::vector<std::int64_t>& of_rank : elements) {
      const MemoryUse use = footprint(of_rank);
      most.moments = std::max(most.moments, use.moments);
      most.buffers = std::max(most.buffers, use.buffers);
    }
    for (const auto item : {&MemoryUse::moments, &MemoryUse::buffers}) {
      context.planner.skip(arena(), MemoryPlanner::space_of(arena()), item, most.*item - own.*item);
    }
  }

  const RankContext& context_;
  const StatePartition& state_;
  bool offloaded_;
  /// By parameter.
  std::vector<std::int64_t> origins_;
  std::deque<SegmentArray> arrays_;
  std::vector<SlotTable> tables_;
};

/// The slots of all trainable parameters.
class OptimizerState {
 public:
  OptimizerState(RankContext& context, const StatePartition& state, const Params& weights)
      : context_(context),
        kept_(context, state, weights, false),
        offloaded_(context, state, weights, true) {}

  [[nodiscard]] const SlotTable& of(std::size_t param) const {
    return (context_.is_offloaded(context_.layout.params[param].segment) ? offloaded_ : kept_)
        .of(param);
  }

 private:
  const RankContext& context_;
  SlotTables kept_;
  SlotTables offloaded_;
};

}  // namespace shardopt::detail
