#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/comm/lost_save.hpp"
#include "shardopt/detail/device/host_copier.hpp"
#include "shardopt/detail/engine/buffers.hpp"
#include "shardopt/detail/engine/gather_tensor.hpp"
#include "shardopt/detail/engine/grad_tracker.hpp"
#include "shardopt/detail/engine/lease_tracker.hpp"
#include "shardopt/detail/engine/model_parts.hpp"
#include "shardopt/detail/engine/step_counter.hpp"
#include "shardopt/detail/engine/weight_check.hpp"
#include "shardopt/detail/state/ema_params.hpp"
#include "shardopt/detail/state/frozen_masters.hpp"
#include "shardopt/detail/state/lent_arrays.hpp"
#include "shardopt/detail/state/optimizer_state.hpp"
#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

namespace checkpoint {
class SaveHistory;
}

/// An optimizer as checkpoints and adapters see it: what this rank holds of each named tensor,
/// whatever the stage, the offload and the rule. Tensors may be touched only after `begin`.
class StateDict {
 public:
  /// Collective.
  StateDict(const RankContext& the_context, const ModelParts& the_parts,
            const OptimizerState& the_slots, const FrozenMasters& frozen, StepCounts& the_counts,
            Params& params, EmaParams& ema, const LeaseTracker& leases, const GradTracker& grads)
      : context(the_context),
        parts(the_parts),
        counts(the_counts),
        job(context.group().all_values(context.call("Optimizer"), new_job()).front()),
        slots_(the_slots),
        frozen_(frozen),
        params_(params),
        ema_(ema),
        leases_(leases),
        grads_(grads),
        is_set_(context.layout.params.size()),
        unset_(context.layout.units.size()),
        lent_(context, own_arrays()) {
    for (std::size_t param = 0; param < is_set_.size(); ++param) {
      is_set_[param] = context.layout.params[param].range.empty();
      if (!is_set_[param]) ++unset_[context.layout.segment_of(param).unit];
    }
  }

  ~StateDict() { finish_own_save(); }

  /// Local. A failed save that nobody asked about must not pass unseen.
  void finish_own_save() {
    try {
      if (background_save.valid()) background_save.get();
    } catch (...) {
      fail_with_lost_save(context.group());
    }
  }

  const RankContext& context;
  const ModelParts& parts;
  StepCounts& counts;
  /// The same on all ranks. It tells this optimizer's checkpoints from another's.
  std::uint64_t job;
  std::weak_ptr<ModuleBuffers> buffers;
  /// It must touch neither the group nor the device.
  std::future<void> background_save;
  /// A background save has it to itself.
  std::shared_ptr<checkpoint::SaveHistory> save_history;

  /// The state of a trainable parameter, and the rule that updates it.
  [[nodiscard]] const SlotTable& slots(std::size_t param) const { return slots_.of(param); }
  [[nodiscard]] std::string_view rule(std::size_t param) const {
    return context.groups.rules()[context.groups.rule_of(param)].name;
  }

  /// Throws UsageError if the parameter has none of that name, or none that is a moment.
  [[nodiscard]] const Slot& find_slot(std::string_view function, ParamId param,
                                      std::string_view name, bool is_moment = false) const {
    const Model& model = context.model;
    if (model.options(param).frozen)
      fail("{}: '{}' is frozen, and has no moments", function, model.name(param));
    std::string known;
    for (const Slot& slot : slots(param.index())) {
      if (is_moment && slot.follows_weight()) continue;
      if (slot.name == name) return slot;
      known += formatted("{}'{}'", known.empty() ? "" : ", ", slot.name);
    }
    fail("{}: {} has no moment '{}'. For '{}' it keeps {}", function, rule(param.index()), name,
         model.name(param), known.empty() ? "none" : known);
  }

  /// Empty with no adapter.
  [[nodiscard]] BufferMap read_buffers() const {
    const auto module = buffers.lock();
    return module ? module->read() : BufferMap();
  }

  [[nodiscard]] WeightCheck weight_check() const { return WeightCheck(context); }

  /// Local. A call that needs all leases ended.
  [[nodiscard]] Call call(std::string_view function, std::string_view subject,
                          std::size_t key) const {
    context.group().throw_if_failed();
    leases_.require_none_open(function);
    return context.call(function, subject, key);
  }

  /// Collective. Returns once all ranks have made such a call, and have no work under way.
  [[nodiscard]] Call begin(std::string_view function, std::string_view subject,
                           std::size_t key) const {
    const Call call = this->call(function, subject, key);
    context.synchronize(call);
    return call;
  }

  /// Whether this rank has contributed gradients that no step has applied.
  [[nodiscard]] bool has_gradients() const {
    return std::ranges::any_of(grads_.touched(),
                               [](std::byte bits) { return bits != std::byte{0}; });
  }

  [[nodiscard]] bool is_set(std::size_t param) const { return is_set_[param]; }

  void mark_set(std::size_t param, bool set = true) {
    if (is_set_[param] != set) unset_[context.layout.segment_of(param).unit] += set ? -1 : 1;
    is_set_[param] = set;
  }

  void require_set(std::string_view call, ParamId param) const {
    if (is_set_[param.index()]) return;
    fail("{}: '{}' was never set. Call set_weight or initialize on it first", call,
         context.model.name(param));
  }

  void require_set(std::string_view call, UnitId unit) const {
    if (unset_[unit.index()] == 0) return;
    for (const ParamId param : context.model.params(unit)) require_set(call, param);
  }

  [[nodiscard]] bool is_frozen(std::size_t param) const {
    return context.layout.params[param].frozen;
  }

  /// In the type that leases show.
  [[nodiscard]] LocalTensor weight(std::size_t param) const { return params_.local(param); }

  [[nodiscard]] bool has_frozen_master(std::size_t param) const { return frozen_.has(param); }

  /// A frozen parameter's most exact values, which include this rank's shard.
  [[nodiscard]] LocalTensor frozen(std::size_t param) const {
    return frozen_.has(param) ? frozen_.local(param) : weight(param);
  }

  /// The elements that this rank holds of the master, or of a frozen weight.
  [[nodiscard]] Range elements(std::size_t param) const {
    return is_frozen(param) ? weight(param).elements : slots(param).elements(param);
  }

  /// Makes `values` the weight and master of those elements that this rank holds, and perhaps their
  /// EMA. `invalidate` or `publish` must go with it.
  void assign(HostCopier& copier, std::size_t param, const Values& values, bool ema = true) const {
    if (frozen_.has(param)) copier.store(frozen_.local(param), values);
    if (is_frozen(param)) return copier.store(weight(param), values);
    const SlotTable& table = slots(param);
    const auto store = [&](const Slot::Array& array, const Values& part) {
      if (array.weights == nullptr) copier.store(table.local(array, param), part);
    };
    if (ema && context.has_ema()) store(table[Slot::Role::ema].arrays.front(), values);
    const Slot& master = table[Slot::Role::master];
    if (!master.codec.is_split) {
      copier.store(weight(param), values);
      return store(master.arrays.front(), values);
    }
    const auto count = static_cast<std::size_t>(values.elements.size());
    std::vector<std::byte> halves(4 * count);
    std::byte* remainders = halves.data() + (2 * count);
    split_floats(Converter()(values, DType::fp32).data, count, halves.data(), remainders);
    copier.store(weight(param), {halves.data(), values.elements, DType::bf16});
    store(master.arrays.front(), {halves.data(), values.elements, DType::bf16});
    store(master.arrays.back(), {remainders, values.elements, DType::bf16});
  }

  /// Encodes those of a moment's values that this rank holds. `first` is the start of a block.
  void assign(const Slot& slot, std::size_t param, std::int64_t first,
              std::span<const float> values) const {
    const Range own = Range{first, first + std::ssize(values)}.within(elements(param));
    if (own.empty()) return;
    std::vector<std::vector<std::byte>> stored;
    stored.reserve(slot.arrays.size());
    for (const Slot::Array& array : slot.arrays) stored.emplace_back(array.bytes(own.size()));
    slot.codec.from_floats(values.subspan(static_cast<std::size_t>(own.begin - first),
                                          static_cast<std::size_t>(own.size())),
                           stored);
    for (std::size_t i = 0; i < stored.size(); ++i) {
      HostCopier(context.device())
          .copy(slots(param).address(slot.arrays[i], param, own.begin), stored[i].data(),
                std::ssize(stored[i]));
    }
  }

  /// What is wrong with those values of a moment, or nothing.
  [[nodiscard]] std::string fault_in(const Slot& slot, std::size_t param, std::int64_t index,
                                     std::span<const float> values) const {
    const bool is_square = slot.codec.coding == Coding::fourth_root ||
                           slot.name == context.groups.of(param).rule.info().squared_moment;
    for (const float value : values) {
      if (!is_finite(value) || (is_square && value < 0)) {
        return formatted("'{}' of '{}' is {} at index {}, but must be finite{}", slot.name,
                         context.model.name(context.model.params()[param]), value, index,
                         is_square ? " and at least 0" : "");
      }
      ++index;
    }
    return {};
  }

  void invalidate(std::size_t segment) const {
    params_.invalidate(segment);
    ema_.invalidate(segment);
  }

  /// Collective, once all ranks have written their shards of the segment.
  void publish(std::size_t segment) const {
    ema_.invalidate(segment);
    context.own_shard(segment).empty() ? params_.invalidate(segment) : params_.publish(segment);
  }

  /// Collective. Each rank has assigned its own `elements`, and now gets the weights of the others.
  void publish(const Call& call) const {
    context.group().barrier(call);
    context.group().failing_together([&] {
      for (std::size_t segment = 0; segment < context.layout.segments.size(); ++segment)
        publish(segment);
    });
    context.synchronize(call);
  }

  [[nodiscard]] ChunkFunction reader(const LocalTensor& source) const {
    return [source, copier = HostCopier(context.device())](std::int64_t first,
                                                           std::span<float> values) mutable {
      copier.load(source, first, values);
    };
  }

  /// Decodes a slot, from the start of a block on. A frozen parameter has only one.
  [[nodiscard]] ChunkFunction reader(const Slot& slot, std::size_t param) const {
    if (is_frozen(param)) return reader(frozen(param));
    return [this, &slot, param, stored = std::vector<std::vector<std::byte>>(slot.arrays.size())](
               std::int64_t first, std::span<float> values) mutable {
      for (std::size_t i = 0; i < stored.size(); ++i) {
        stored[i].resize(static_cast<std::size_t>(slot.arrays[i].bytes(std::ssize(values))));
        HostCopier(context.device())
            .copy(stored[i].data(), slots(param).address(slot.arrays[i], param, first),
                  std::ssize(stored[i]));
      }
      slot.codec.to_floats(stored, values);
    };
  }

  [[nodiscard]] LentArrays& lent() { return lent_; }
  [[nodiscard]] const LentArrays& lent() const { return lent_; }

  /// Where a parameter's array is among those that are lent. With none it is the weight, and a
  /// frozen parameter has only one other.
  [[nodiscard]] LentArrays::Key key_of(std::size_t param, const Slot::Array* array) const {
    if (array == nullptr || is_frozen(param))
      return LentArrays::key_of(param, array != nullptr ? 1 : 0);
    std::size_t index = 1;
    for (const Slot& slot : slots(param)) {
      for (const Slot::Array& each : slot.arrays) {
        if (&each == array) return LentArrays::key_of(param, index);
        ++index;
      }
    }
    return LentArrays::key_of(param, index);
  }

  /// Decodes any rank's shard of a slot, from the start of a block on. With no slot it reads the
  /// weight.
  [[nodiscard]] ChunkFunction reader(int rank, std::size_t param, const Slot* slot) const {
    const int shard = Coordinates(rank, context.world_size, context.shard_size).shard;
    return [=, this, start = context.layout.piece(param, shard).begin,
            stored = std::vector<std::vector<std::byte>>(2)](std::int64_t first,
                                                             std::span<float> values) mutable {
      const auto fetch = [&](std::size_t i, const SlotArray& layout) {
        stored[i].resize(static_cast<std::size_t>(layout.bytes(std::ssize(values))));
        lent_.read(rank, key_of(param, slot != nullptr ? &slot->arrays[i] : nullptr),
                   Range{0, std::ssize(stored[i])}.shifted(layout.bytes(first - start)),
                   stored[i].data());
      };
      if (slot == nullptr || is_frozen(param)) {
        const DType type = (slot == nullptr ? weight(param) : frozen(param)).type;
        fetch(0, {"", size_of(type)});
        return convert(values.data(), DType::fp32,
                       {stored[0].data(), {0, std::ssize(values)}, type});
      }
      for (std::size_t i = 0; i < slot->arrays.size(); ++i) fetch(i, slot->arrays[i]);
      slot->codec.to_floats(stored, values);
    };
  }

 private:
  static std::uint64_t new_job() {
    std::random_device random;
    return (std::uint64_t{random()} << 32U) | random();
  }

  /// In the order of `key_of`.
  [[nodiscard]] std::vector<std::vector<LentArrays::Bytes>> own_arrays() const {
    std::vector<std::vector<LentArrays::Bytes>> all(context.layout.params.size());
    for (std::size_t param = 0; param < all.size(); ++param) {
      const Range own = context.layout.piece(param, context.shard);
      if (own.empty()) continue;
      const auto add = [&](const std::byte* data, std::int64_t bytes) {
        all[param].emplace_back(data, static_cast<std::size_t>(bytes));
      };
      add(weight(param).address(own.begin), own.size() * size_of(weight(param).type));
      if (is_frozen(param)) {
        add(frozen(param).address(own.begin), own.size() * size_of(frozen(param).type));
        continue;
      }
      for (const Slot& slot : slots(param)) {
        for (const Slot::Array& array : slot.arrays)
          add(slots(param).address(array, param, own.begin), array.bytes(own.size()));
      }
    }
    return all;
  }

  const OptimizerState& slots_;
  const FrozenMasters& frozen_;
  Params& params_;
  EmaParams& ema_;
  const LeaseTracker& leases_;
  const GradTracker& grads_;
  std::vector<bool> is_set_;
  /// By unit.
  std::vector<int> unset_;
  LentArrays lent_;
};

}  // namespace shardopt::detail
