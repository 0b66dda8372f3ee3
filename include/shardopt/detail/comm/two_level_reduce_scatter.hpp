#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/comm/collectives.hpp"
#include "shardopt/detail/comm/network.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/detail/ops/jobs.hpp"

namespace shardopt::detail {

/// A reduce-scatter by messages, with the bits of one that reads the ranks' memory. It says what to
/// send for one chunk of the shards; a transport does the sending, and calls the phases in order.
/// Between two ranks, messages match in the order given. A rank may send to itself. Ranks that can
/// read each other's memory send each other no slices.
///
/// Up to 8 ranks, each sends every other its slice. With more, that would cost up to 8 times the
/// traffic of a ring between 8-GPU machines. So each run of 8 first shares out all destinations and
/// sums for them, and only those fp32 partial sums cross between runs.
class TwoLevelReduceScatter {
 public:
  /// Of the staging buffer, on all ranks: the last run may be shorter, and its members then serve
  /// more ranks.
  static std::int64_t bytes(int ranks, const Staging& staging) {
    if (ranks <= ranks_per_run) return (ranks - 1) * staging.chunk * size_of(staging.type);
    return std::max(Areas(ranks, ranks_per_run, staging).end,
                    Areas(ranks, run_around(ranks - 1, ranks).size(), staging).end);
  }

  /// `in_reach` has, by rank, the memory of those that this rank can read, and else null.
  TwoLevelReduceScatter(int rank, int ranks, const Staging& staging, std::byte* memory,
                        std::vector<const std::byte*> in_reach = {})
      : rank_(rank),
        ranks_(ranks),
        run_(run_around(rank, ranks)),
        staging_(staging),
        areas_(ranks, run_.size(), staging),
        memory_(memory),
        staged_(memory + staging.offset),
        in_reach_(std::move(in_reach)),
        no_peers_(in_reach_.empty()) {
    in_reach_.resize(static_cast<std::size_t>(ranks));
    if (!two_levels()) in_reach_[static_cast<std::size_t>(rank)] = memory;
    messages_.reserve((2 * static_cast<std::size_t>(ranks)) + (2 * std::size_t{ranks_per_run}));
    sources_.reserve(static_cast<std::size_t>(ranks));
  }

  [[nodiscard]] std::int64_t chunk() const { return staging_.chunk; }
  [[nodiscard]] bool two_levels() const { return ranks_ > ranks_per_run; }

  /// Before phase 1, if the staging packs. The slices that this rank sums go straight to their
  /// place.
  void pack(const ReduceScatter& transfer, Range part, DeviceContext& device, Stream stream) const {
    const std::int64_t size = part.size() * size_of(transfer.type);
    const std::int64_t pitch = run_.size() * transfer.shard_elements * size_of(transfer.type);
    for (int member = 0; member < run_.size(); ++member) {
      const bool is_own = run_.begin + member == rank_;
      device.pack(is_own ? staged_ + (member * served() * size) : packed(member, size),
                  {slice(transfer, part, member), size, pitch, served_by(member)}, stream);
    }
  }

  /// Phase 1: the slices, within this rank's run.
  const std::vector<Message>& slices(const ReduceScatter& transfer, Range part) {
    messages_.clear();
    const std::int64_t size = part.size() * size_of(transfer.type);
    for (int member = 0; staging_.packs && member < run_.size(); ++member) {
      const auto peer = static_cast<int>(run_.begin + member);
      if (peer == rank_) continue;
      messages_.push_back(
          {Message::Direction::send, packed(member, size), served_by(member) * size, peer});
      messages_.push_back({Message::Direction::receive, staged_ + (member * served() * size),
                           served() * size, peer});
    }
    if (staging_.packs) return messages_;

    for (int to = 0; to < ranks_; ++to) {
      const int reducer = reducer_for(to, run_);
      if (memory_of(reducer) != nullptr) continue;
      messages_.push_back({Message::Direction::send, slice(transfer, part, to), size, reducer});
    }
    std::byte* next = staged_;
    for (auto from = static_cast<int>(run_.begin); from < run_.end; ++from) {
      if (memory_of(from) != nullptr) continue;
      for (std::int64_t i = 0; i < served(); ++i, next += size) {
        messages_.push_back({Message::Direction::receive, next, size, from});
      }
    }
    return messages_;
  }

  /// Phase 2, once the slices have arrived: sums them, if there are several runs.
  void sum_slices(const ReduceScatter& transfer, Range part, DeviceContext& device) {
    if (!two_levels()) return;
    // A rank's staged slices lie end to end, so one launch can sum them all.
    Range{0, served()}.in_chunks(no_peers_ ? served() : 1, [&](Range turns) {
      point_at_slices(transfer, part, turns.begin);
      auto* sums = reinterpret_cast<float*>(staged_ + areas_.sums_out);
      device.reduce({.tiles = TileList::over(turns.size() * part.size()),
                     .sources = {sources_.data(), static_cast<int>(run_.size()), transfer.type},
                     .sum = sums + (turns.begin * part.size()),
                     .reports = reinterpret_cast<TileReport*>(staged_ + areas_.reports)},
                    Stream::transfer);
    });
  }

  /// Phase 3: those sums, between the runs.
  const std::vector<Message>& partial_sums(Range part) {
    messages_.clear();
    if (!two_levels()) return messages_;
    const std::int64_t size = part.size() * size_of(DType::fp32);
    for (std::int64_t i = 0; i < served(); ++i) {
      messages_.push_back(
          {Message::Direction::send, staged_ + areas_.sums_out + (i * size), size, served_rank(i)});
    }
    for (int run = 0; run < runs(); ++run) {
      messages_.push_back({Message::Direction::receive, staged_ + areas_.sums_in + (run * size),
                           size, reducer_for(rank_, run_around(run * ranks_per_run, ranks_))});
    }
    return messages_;
  }

  /// Phase 4, once those have arrived: hands this rank's part to the sink.
  void deliver(const ReduceScatter& transfer, Range part) {
    if (two_levels()) {
      const auto* sums = reinterpret_cast<const float*>(staged_ + areas_.sums_in);
      sources_.clear();
      for (int run = 0; run < runs(); ++run) sources_.push_back(sums + (run * part.size()));
      transfer.sink->receive(transfer.segment, part,
                             {sources_.data(), runs(), DType::fp32, runs()});
    } else {
      point_at_slices(transfer, part, 0);
      transfer.sink->receive(transfer.segment, part, {sources_.data(), ranks_, transfer.type});
    }
  }

  /// The ranks whose gradients make up one of the sources that `deliver` hands over.
  [[nodiscard]] Range ranks_in(int source) const {
    return two_levels() ? run_around(source * ranks_per_run, ranks_) : Range{source, source + 1};
  }

 private:
  /// The staging buffer with two levels: the slices come first.
  struct Areas {
    Areas(int ranks, std::int64_t run_size, const Staging& staging) {
      const std::int64_t served = divide_up(ranks, run_size) * staging.chunk;
      packed = run_size * served * size_of(staging.type);
      sums_out = staging.packs ? 2 * packed : packed;
      sums_in = sums_out + (served * size_of(DType::fp32));
      reports = sums_in + (divide_up(ranks, ranks_per_run) * staging.chunk * size_of(DType::fp32));
      end = reports + (divide_up(served, tile_elements) * std::int64_t{sizeof(TileReport)});
    }

    std::int64_t packed;
    std::int64_t sums_out;
    std::int64_t sums_in;
    std::int64_t reports;
    std::int64_t end;
  };

  static Range run_around(int rank, int ranks) {
    const int first = rank - (rank % ranks_per_run);
    return {first, std::min(first + ranks_per_run, ranks)};
  }

  /// The member of `run` that sums the run's slices for rank `to`.
  static int reducer_for(int to, Range run) {
    return static_cast<int>(run.begin + (to % run.size()));
  }

  [[nodiscard]] int runs() const { return static_cast<int>(divide_up(ranks_, ranks_per_run)); }
  /// The number of ranks that a member of the run sums for, and that this one does.
  [[nodiscard]] std::int64_t served_by(std::int64_t member) const {
    return divide_up(ranks_ - member, run_.size());
  }
  [[nodiscard]] std::int64_t served() const { return served_by(rank_ - run_.begin); }
  /// Where slices of `size` bytes are packed for a member.
  [[nodiscard]] std::byte* packed(int member, std::int64_t size) const {
    return staged_ + areas_.packed + (member * served_by(0) * size);
  }
  [[nodiscard]] int served_rank(std::int64_t turn) const {
    return static_cast<int>(rank_ - run_.begin + (turn * run_.size()));
  }
  [[nodiscard]] const std::byte* memory_of(int rank) const {
    return in_reach_[static_cast<std::size_t>(rank)];
  }

  static std::byte* slice(const ReduceScatter& transfer, Range part, int to) {
    return transfer.whole +
           (((to * transfer.shard_elements) + part.begin) * size_of(transfer.type));
  }

  /// Makes the sources the run's slices for `served_rank(turn)`.
  void point_at_slices(const ReduceScatter& transfer, Range part, std::int64_t turn) {
    const std::int64_t size = part.size() * size_of(transfer.type);
    const std::ptrdiff_t offset = slice(transfer, part, served_rank(turn)) - memory_;
    const std::byte* staged = staged_ + (turn * size);
    sources_.clear();
    for (auto from = static_cast<int>(run_.begin); from < run_.end; ++from) {
      sources_.push_back(memory_of(from) != nullptr
                             ? memory_of(from) + offset
                             : std::exchange(staged, staged + (served() * size)));
    }
  }

  int rank_;
  int ranks_;
  Range run_;
  Staging staging_;
  Areas areas_;
  std::byte* memory_;
  std::byte* staged_;
  std::vector<const std::byte*> in_reach_;
  bool no_peers_;
  std::vector<Message> messages_;
  std::vector<const void*> sources_;
};

}  // namespace shardopt::detail
