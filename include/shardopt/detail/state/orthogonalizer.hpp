#pragma once

// Muon needs whole matrices, and ZeRO cuts them anywhere. So between the reduction and the update,
// the gradient sums of its parameters are replaced in place:
//
//     on each shard    the momentum moves, and gives a direction
//     all-to-all       the pieces of each matrix go to its owner
//     on the owner     the Newton-Schulz iteration
//     all-to-all       the pieces go back
//
// The update then runs as for any rule. No stage knows of this, and all give the same bits.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "shardopt/detail/layout/matrix_schedule.hpp"
#include "shardopt/detail/state/grad_shard.hpp"
#include "shardopt/detail/state/newton_schulz.hpp"
#include "shardopt/detail/state/updater.hpp"

namespace shardopt::detail {

class Orthogonalizer {
 public:
  Orthogonalizer(RankContext& context, const StatePartition& state, GradShard& sums,
                 Updater& updater)
      : context_(context), state_(state), sums_(sums), updater_(updater) {
    std::int64_t most_held = 0;
    std::int64_t most_owned = 0;
    for (std::vector<Matrix>& matrices : schedule_matrices(context)) {
      Round& round = rounds_.emplace_back(Round{std::move(matrices)});
      std::map<int, std::int64_t> held;
      for (const Matrix& matrix : round.matrices) {
        add_pieces(round, matrix, held);
        most_owned = std::max(most_owned, matrix.start + matrix.range.size());
        iteration_.make_room_for(matrix);
      }
      for (const auto& [shard, elements] : held) most_held = std::max(most_held, elements);
    }
    pieces_ = context.planner.reserve(Arena::shared, &MemoryUse::buffers, bytes(most_held));
    owned_ = context.planner.reserve(Arena::shared, &MemoryUse::buffers, bytes(most_owned));
    iteration_.reserve(context);
    for (Round& round : rounds_) {
      for (AllToAll::Part& part : round.to_owners) {
        part.source += pieces_.offset;
        part.target += owned_.offset;
        round.back.push_back({part.receiver, part.sender, part.target, part.source, part.bytes});
      }
    }
  }

  /// Collective. A GPU loads each of cuBLAS's kernels, and NCCL connects two ranks, at their first
  /// use. Both allocate and may wait for the other ranks' GPUs, so that is done now, on zeros.
  void warm_up(const Call& call) {
    if (rounds_.empty() || !context_.separate_memories()) return;
    together<DeviceError>(context_.group(), call, [&] {
      iteration_.start(context_.device());
      std::set<std::pair<std::int64_t, std::int64_t>> shapes;
      for (const Round& round : rounds_) {
        for (const Matrix& matrix : round.matrices) {
          if (matrix.owner == context_.rank && shapes.emplace(matrix.rows, matrix.columns).second)
            iterate(matrix);
        }
      }
      context_.device().synchronize();
    });
    context_.group().failing_together([&] {
      for (const Round& round : rounds_) {
        exchange(round.to_owners);
        exchange(round.back);
      }
    });
    context_.synchronize(call);
  }

  /// Collective, with no transfer under way. `has_gradient(param)` is the same on all ranks.
  template <class HasGradient>
  void run(const Call& call, const HasGradient& has_gradient) {
    if (rounds_.empty()) return;
    const ProfilerRange range(context_.device(), "shardopt orthogonalize");
    const auto is_updated = [&](const Matrix& matrix) { return has_gradient(matrix.param); };
    updater_.make_directions();
    for (const Round& round : rounds_) {
      if (std::ranges::none_of(round.matrices, is_updated)) continue;
      for (const Piece& piece : round.pieces) copy(staged(piece), in_sums(piece), piece);
      exchange(round.to_owners);
      for (const Matrix& matrix : round.matrices) {
        if (matrix.owner == context_.rank && is_updated(matrix)) iterate(matrix);
      }
      exchange(round.back);
      for (const Piece& piece : round.pieces) copy(in_sums(piece), staged(piece), piece);
    }
    // Each rank now has the result for its own shard, as it has a sum after the reduction.
    context_.collectives().synchronize();
    if (!state_.gathers_gradients()) return;
    for (std::size_t segment = 0; segment < context_.layout.segments.size(); ++segment)
      state_.after_reduction(segment, sums_);
    context_.synchronize(call);
  }

 private:
  /// What this rank's shard has of a matrix.
  struct Piece {
    std::size_t segment = 0;
    Range range;
    /// Among the pieces of its round.
    std::int64_t start = 0;
  };

  struct Round {
    std::vector<Matrix> matrices;
    std::vector<Piece> pieces{};
    std::vector<AllToAll::Part> to_owners{};
    std::vector<AllToAll::Part> back{};
  };

  static std::int64_t bytes(std::int64_t elements) { return elements * size_of(DType::fp32); }

  /// `held` has each shard's elements of the round so far.
  void add_pieces(Round& round, const Matrix& matrix, std::map<int, std::int64_t>& held) const {
    const std::size_t segment = context_.layout.params[matrix.param].segment;
    const std::int64_t size = context_.layout.segments[segment].trainable_shard;
    for (auto shard = static_cast<int>(matrix.range.begin / size); shard * size < matrix.range.end;
         ++shard) {
      const Range range = matrix.range.within({shard * size, (shard + 1) * size});
      const std::int64_t start = std::exchange(held[shard], held[shard] + range.size());
      if (shard == context_.shard) round.pieces.push_back({segment, range, start});
      if (shard != context_.shard && matrix.owner != context_.rank) continue;
      round.to_owners.push_back({context_.owner_of(shard), matrix.owner, bytes(start),
                                 bytes(matrix.start + range.begin - matrix.range.begin),
                                 bytes(range.size())});
    }
  }

  [[nodiscard]] float* staged(const Piece& piece) const {
    return pieces_.data<float>() + piece.start;
  }
  [[nodiscard]] float* in_sums(const Piece& piece) const {
    return reinterpret_cast<float*>(sums_.sum_at(piece.segment, piece.range.begin));
  }
  void copy(float* target, const float* source, const Piece& piece) const {
    context_.device().copy(target, source, bytes(piece.range.size()), Stream::update);
  }

  void exchange(const std::vector<AllToAll::Part>& parts) const {
    Collectives& collectives = context_.collectives();
    collectives.await_release(collectives.start(AllToAll{parts}, Stream::update), Stream::update);
  }

  void iterate(const Matrix& matrix) const {
    const AnyRule& rule = context_.groups.of(matrix.param).rule;
    iteration_.run(context_.device(), matrix, owned_.data<float>() + matrix.start,
                   rule.info().iteration(rule.object(), static_cast<double>(matrix.rows),
                                         static_cast<double>(matrix.columns)));
  }

  const RankContext& context_;
  const StatePartition& state_;
  GradShard& sums_;
  Updater& updater_;
  std::vector<Round> rounds_;
  Region pieces_;
  Region owned_;
  NewtonSchulzRunner iteration_;
};

}  // namespace shardopt::detail
