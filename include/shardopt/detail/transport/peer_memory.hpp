#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "shardopt/detail/backend.hpp"
#include "shardopt/detail/transport/transport.hpp"

namespace shardopt::detail {

/// The collectives between ranks that can read each other's memory: each pulls what it needs. A
/// buffer has the same offset on all of them. The transport says when a transfer may be read.
class PeerMemory {
 public:
  /// `by_rank` has each rank's memory, or null for one that is out of reach.
  PeerMemory(int rank, std::vector<const std::byte*> by_rank)
      : rank_(rank),
        by_rank_(std::move(by_rank)),
        reaches_all_(std::ranges::count(by_rank_, nullptr) == 0),
        sources_(by_rank_.size()) {}

  [[nodiscard]] const std::vector<const std::byte*>& by_rank() const { return by_rank_; }
  [[nodiscard]] bool reaches(int rank) const { return memory_of(rank) != nullptr; }
  [[nodiscard]] bool reaches_all() const { return reaches_all_; }

  /// Gives the sink this rank's shard of every rank's gradient. All must be in reach.
  void reduce(const ReduceScatter& transfer) {
    const std::int64_t shard_bytes = transfer.shard_elements * size_of(transfer.type);
    const std::byte* my_shard = transfer.whole + (rank_ * shard_bytes);
    for (int rank = 0; rank < ranks(); ++rank)
      sources_[static_cast<std::size_t>(rank)] = on(rank, my_shard);
    transfer.sink->receive(transfer.unit, {0, transfer.shard_elements},
                           {sources_.data(), ranks(), transfer.type});
  }

  /// Copies the shards of the ranks in reach.
  void gather(const AllGather& transfer, Backend& backend) const {
    const std::int64_t bytes = transfer.shard_bytes;
    const bool in_place = transfer.shard == transfer.whole + (rank_ * bytes);
    for (int turn = in_place ? 1 : 0; turn < ranks(); ++turn) {
      const int rank = (rank_ + turn) % ranks();  // Spreads the readers out.
      if (!reaches(rank)) continue;
      std::byte* part = transfer.whole + (rank * bytes);
      backend.copy(part, on(rank, in_place ? part : transfer.shard), bytes, Stream::transfer);
    }
  }

 private:
  [[nodiscard]] int ranks() const { return static_cast<int>(by_rank_.size()); }
  [[nodiscard]] const std::byte* memory_of(int rank) const {
    return by_rank_[static_cast<std::size_t>(rank)];
  }

  /// The address in `rank`'s memory that matches `mine` in this rank's.
  [[nodiscard]] const std::byte* on(int rank, const std::byte* mine) const {
    return memory_of(rank) + (mine - memory_of(rank_));
  }

  int rank_;
  std::vector<const std::byte*> by_rank_;
  bool reaches_all_;
  std::vector<const void*> sources_;
};

}  // namespace shardopt::detail
