#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shardopt/detail/comm/rendezvous.hpp"
#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/engine/gather_tensor.hpp"
#include "shardopt/detail/engine/state_dict.hpp"

namespace shardopt::detail {

/// Reads whole tensors as fp32, a chunk at a time: on all ranks together, or on this one alone.
class WholeReader {
 public:
  /// Collective unless `is_alone`.
  WholeReader(const StateDict& state, const Call& call, bool is_alone)
      : state_(state), context_(state.context), call_(call), is_alone_(is_alone) {
    if (!is_alone) context_.synchronize(call);
  }
  /// It is alone unless all ranks come.
  WholeReader(const StateDict& state, const Call& call)
      : WholeReader(state, call, !Rendezvous::is_joined(state.context.group(), call)) {}

  [[nodiscard]] bool is_alone() const { return is_alone_; }

  /// As `allocate_together`, among those that read.
  template <class Allocate>
  void allocate(const Allocate& body) const {
    is_alone_ ? body() : allocate_together(context_.group(), call_, body);
  }

  /// With no slot, it reads the weight as leases show it. Chunks come in no fixed order.
  void read(std::size_t param, const Slot* slot, const ChunkFunction& consume) const {
    if (!is_alone_) {
      return gather_tensor(context_, call_, param, state_.reader(context_.rank, param, slot),
                           consume);
    }
    for (int shard = 0; shard < context_.shards; ++shard) {
      const ChunkFunction produce = state_.reader(context_.owner_of(shard), param, slot);
      for_each_chunk(context_.layout.piece(param, shard),
                     [&](std::int64_t first, std::span<float> values) {
                       produce(first, values);
                       consume(first, values);
                     });
    }
  }

 private:
  const StateDict& state_;
  const RankContext& context_;
  Call call_;
  bool is_alone_;
};

}  // namespace shardopt::detail
