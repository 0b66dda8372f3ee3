#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "shardopt/detail/extent.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// Moves one parameter between the user and the ranks that hold it, as fp32 and a chunk at a time,
/// so that no rank needs room for all of it. The ranks must have settled. `first` is always the
/// index, in the parameter, of a chunk's first value.
class TensorCourier {
 public:
  using ChunkFunction = std::function<void(std::int64_t first, std::span<float> values)>;

  TensorCourier(const Runtime& runtime, const Call& call, std::size_t param)
      : runtime_(runtime),
        call_(call),
        param_(param),
        size_(runtime.layout().params[param].extent.size()),
        values_(static_cast<std::size_t>(std::min(size_, chunk_elements))) {}

  /// Collective. Rank 0 calls `produce` for all of the parameter, and every rank `consume`.
  void from_rank_0(const ChunkFunction& produce, const ChunkFunction& consume) {
    Extent{0, size_}.in_chunks(chunk_elements, [&](Extent chunk) {
      if (runtime_.rank() == 0) produce(chunk.begin, buffer(chunk));
      runtime_.channel().broadcast(call_, std::as_writable_bytes(buffer(chunk)), 0);
      consume(chunk.begin, buffer(chunk));
    });
  }

  /// Collective. Each rank calls `produce` for its own piece, and every rank `consume` for all.
  void from_owners(const ChunkFunction& produce, const ChunkFunction& consume) {
    std::vector<float> mine(values_.size());
    const std::int64_t shard = runtime_.layout().shard_around(param_, 0).size();
    Extent{0, std::min(shard, size_)}.in_chunks(chunk_elements, [&](Extent round) {
      const auto chunk_of = [&](int rank) {
        return round.shifted(piece(rank).begin).within(piece(rank));
      };
      const Extent own = chunk_of(runtime_.rank());
      if (!own.empty()) produce(own.begin, std::span(mine).first(buffer(own).size()));
      for (int owner = 0; owner < runtime_.ranks(); ++owner) {
        const Extent chunk = chunk_of(owner);
        if (chunk.empty()) continue;
        if (owner == runtime_.rank()) std::copy_n(mine.begin(), chunk.size(), values_.begin());
        runtime_.channel().broadcast(call_, std::as_writable_bytes(buffer(chunk)), owner);
        consume(chunk.begin, buffer(chunk));
      }
    });
  }

  /// Local. Calls `produce` and then `consume` for this rank's own piece.
  void within_rank(const ChunkFunction& produce, const ChunkFunction& consume) {
    piece(runtime_.rank()).in_chunks(chunk_elements, [&](Extent chunk) {
      produce(chunk.begin, buffer(chunk));
      consume(chunk.begin, buffer(chunk));
    });
  }

 private:
  static constexpr std::int64_t chunk_elements = std::int64_t{1} << 16U;

  [[nodiscard]] Extent piece(int rank) const {
    return runtime_.layout().piece(param_, runtime_.layout().shard_around(param_, rank));
  }

  std::span<float> buffer(Extent chunk) {
    return std::span(values_).first(static_cast<std::size_t>(chunk.size()));
  }

  const Runtime& runtime_;
  Call call_;
  std::size_t param_;
  std::int64_t size_;
  std::vector<float> values_;
};

}  // namespace shardopt::detail
