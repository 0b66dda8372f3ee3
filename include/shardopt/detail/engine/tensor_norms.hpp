#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "shardopt/detail/state/grad_shard.hpp"
#include "shardopt/detail/state/tile_table.hpp"
#include "shardopt/detail/state/updater.hpp"

namespace shardopt::detail {

/// Each tensor's norms. The kernels leave sums of squares by tile. Each rank adds those up for its
/// own pieces of the tensors, and all ranks then add up all pieces in the same order.
class TensorNorms {
 public:
  struct Squares {
    double gradient = 0;
    double weight = 0;
    double update = 0;
  };

  TensorNorms(const RankContext& context, const TileTable& tiles)
      : context_(context), tiles_(tiles), by_param_(context.layout.params.size()) {
    std::int64_t count = 0;
    for (int shard = 0; shard < context.shards; ++shard) {
      if (shard == context.shard) own_.begin = count;
      for_each_piece(shard, [&](std::size_t /*param*/) { ++count; });
      if (shard == context.shard) own_.end = count;
    }
    pieces_.resize(static_cast<std::size_t>(count));
  }

  /// For a step that takes none.
  void forget() { is_taken_ = false; }

  /// After the reduction. `divisor` is what averages and unscales the sums.
  void take_gradients(const GradShard& sums, double divisor) {
    divisor_ = divisor;
    for_each_own_piece([&](Squares& piece, std::size_t segment, Range tiles) {
      piece = {};
      for (std::int64_t tile = tiles.begin; sums.has_sum(segment) && tile < tiles.end; ++tile)
        piece.gradient += sums.squares(tile);
    });
  }

  /// Collective, after the update has been enqueued.
  void take_weights(const Call& call, const Updater& updater) {
    updater.request_norms();
    context_.collectives().synchronize();
    for_each_own_piece([&](Squares& piece, std::size_t /*segment*/, Range tiles) {
      for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        piece.weight += updater.norms(tile).weight;
        piece.update += updater.norms(tile).update;
      }
    });
    constexpr std::int64_t size = sizeof(Squares);
    context_.group().gather(call, std::as_writable_bytes(std::span(pieces_)),
                            {own_.begin * size, own_.end * size});
    std::ranges::fill(by_param_, Squares());
    auto piece = pieces_.begin();
    for (int shard = 0; shard < context_.shards; ++shard) {
      for_each_piece(shard, [&](std::size_t param) {
        for (const auto item : {&Squares::gradient, &Squares::weight, &Squares::update})
          by_param_[param].*item += (*piece).*item;
        ++piece;
      });
    }
    is_taken_ = true;
  }

  [[nodiscard]] double norm(std::string_view call, ParamId param, double Squares::* item) const {
    const std::size_t index = context_.model.index_of(param);
    if (!is_taken_) fail("{}: the last step took no norms. Pass it {{.tensor_norms = true}}", call);
    if (item == &Squares::weight && context_.layout.params[index].frozen)
      fail("{}: '{}' is frozen, so the update does not read it", call, context_.model.name(param));
    const double root = opaque(std::sqrt(by_param_[index].*item));
    if (item != &Squares::gradient) return root;
    if (divisor_ == 0) return 0;
    return is_finite(root) ? root / divisor_ : HUGE_VAL;
  }

 private:
  /// Calls `visit` with each trainable parameter of which the shard has a part.
  template <class Visitor>
  void for_each_piece(int shard, const Visitor& visit) const {
    const Layout& layout = context_.layout;
    for (const SegmentLayout& segment : layout.segments) {
      const std::int64_t begin = shard * segment.trainable_shard;
      auto param = std::ranges::partition_point(segment.trainable_params, [&](std::size_t each) {
        return layout.params[each].range.end <= begin;
      });
      for (; param != segment.trainable_params.end() &&
             layout.params[*param].range.begin < begin + segment.trainable_shard;
           ++param)
        visit(*param);
    }
  }

  template <class Visitor>
  void for_each_own_piece(const Visitor& visit) {
    auto piece = pieces_.begin() + own_.begin;
    for_each_piece(context_.shard, [&](std::size_t param) {
      const ParamLayout& at = context_.layout.params[param];
      visit(*piece++, at.segment,
            tiles_.find(at.segment, at.range.within(context_.own_shard(at.segment))));
    });
  }

  const RankContext& context_;
  const TileTable& tiles_;
  /// Of all ranks, rank by rank.
  std::vector<Squares> pieces_;
  Range own_;
  std::vector<Squares> by_param_;
  double divisor_ = 1;
  bool is_taken_ = false;
};

}  // namespace shardopt::detail
