#pragma once

#include <cstddef>
#include <cstdint>

#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/stage/parts.hpp"
#include "shardopt/detail/state_arrays.hpp"

namespace shardopt::detail {

/// State that the device's kernels can reach, and work on in place.
class ResidentState : public GradientSink {
 public:
  struct Plan {
    explicit Plan(Blueprint& blueprint, Space where = Space::device)
        : space(where), arrays(blueprint, where) {}

    Space space;
    StateArrays::Plan arrays;
  };

  ResidentState(const Plan& plan, Runtime& runtime)
      : runtime_(runtime), arrays_(plan.arrays, runtime), updated_(runtime.backend().make_event()) {
    const PolicyFacts& policies = runtime.blueprint().policies;
    if (plan.space == Space::device && policies.foreign_rule)
      runtime.backend().require_foreign_rule(policies.rule);
  }
  ResidentState(const ResidentState&) = delete;
  ResidentState& operator=(const ResidentState&) = delete;
  virtual ~ResidentState() = default;

  [[nodiscard]] StateArrays& arrays() { return arrays_; }

  void receive(std::size_t unit, Extent part, const Sources& sources) override {
    // The last step's update may still be reading the sums.
    runtime_.backend().wait(Stream::transfer, updated_);
    const Extent in_range = part.shifted(arrays_.own_shard(unit).begin);
    runtime_.backend().reduce(arrays_.next_reduction(unit, in_range, sources), Stream::transfer);
  }

  /// At stage 0, gives every rank the whole of a sum of which each has reduced a shard.
  virtual void replicate_sum(std::size_t unit) {
    const Extent mine = arrays_.own_shard(unit);
    runtime_.transport().start(
        AllGather{reinterpret_cast<std::byte*>(arrays_.sum_at(unit, mine.begin)),
                  reinterpret_cast<std::byte*>(arrays_.sum_at(unit, 0)),
                  mine.size() * size_of(DType::fp32)},
        Stream::transfer);
  }

  /// The settings must have been filled in.
  void begin_updates() { arrays_.settings().upload(Stream::update); }

  /// The unit's new weights are in `target` once Stream::update gets to this point.
  virtual void update(std::size_t unit, const Update& update, WeightTarget target) {
    runtime_.backend().update(
        update.kernel,
        arrays_.update_job(unit, runtime_.updated_part(unit), update, target.data, Space::device),
        Stream::update);
  }

  void end_updates() { runtime_.backend().record(updated_, Stream::update); }

  /// This rank's shard of the EMA is in `target`, on the device and in the compute type, once
  /// Stream::update gets to this point.
  virtual void round_ema(std::size_t unit, std::byte* target) {
    runtime_.backend().add(arrays_.ema_job(unit, arrays_.own_shard(unit), target), Stream::update);
  }

 protected:
  Runtime& runtime_;
  StateArrays arrays_;

 private:
  Event updated_;
};

}  // namespace shardopt::detail
