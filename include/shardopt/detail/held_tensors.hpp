#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "shardopt/detail/porter.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/state_arrays.hpp"
#include "shardopt/detail/tensor_courier.hpp"

namespace shardopt::detail {

/// What this rank holds of each tensor, whatever the stage. The ranks must have settled.
class HeldTensors {
 public:
  /// How to reach the compute-type weights.
  struct Weights {
    bool sharded = false;
    std::function<Held(std::size_t param)> held;
    std::function<void(std::size_t unit)> invalidate;
    /// Collective. Shows the other ranks the trainable shard that this one has written.
    std::function<void(std::size_t unit)> publish;
  };

  HeldTensors(const Runtime& runtime, const StateArrays& state, Weights weights)
      : runtime_(runtime), state_(state), weights_(std::move(weights)) {}

  [[nodiscard]] const Weights& weights() const { return weights_; }

  /// The master weight or its average. A frozen parameter has only its weight.
  [[nodiscard]] Held best_copy(std::size_t param, bool ema) const {
    if (runtime_.layout().params[param].frozen) return weights_.held(param);
    return ema ? state_.ema(param) : state_.master(param);
  }

  /// Makes `values` the weight, master and perhaps average of those elements that this rank holds.
  void assign(Porter& porter, std::size_t param, const Values& values, bool ema) const {
    porter.store(weights_.held(param), values);
    if (runtime_.layout().params[param].frozen) return;
    porter.store(state_.master(param), values);
    if (ema) porter.store(state_.ema(param), values);
  }

  [[nodiscard]] TensorCourier::ChunkFunction reader_of(const Held& source) const {
    return [source, porter = Porter(runtime_.backend())](std::int64_t first,
                                                         std::span<float> values) mutable {
      porter.load(source, first, values);
    };
  }

  /// Collective. Each rank calls `read` for its own piece, and every rank `consume` for all, in no
  /// fixed order.
  void collect(const Call& call, std::size_t param, const TensorCourier::ChunkFunction& read,
               const TensorCourier::ChunkFunction& consume) const {
    runtime_.channel().failing_together(
        [&] { TensorCourier(runtime_, call, param).from_owners(read, consume); });
  }

 private:
  const Runtime& runtime_;
  const StateArrays& state_;
  Weights weights_;
};

}  // namespace shardopt::detail
