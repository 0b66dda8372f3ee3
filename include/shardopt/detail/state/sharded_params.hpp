#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/staging.hpp"
#include "shardopt/detail/layout/segment_array.hpp"
#include "shardopt/detail/state/buffer_pool.hpp"
#include "shardopt/detail/state/exact_vectors.hpp"
#include "shardopt/detail/state/host_gather.hpp"
#include "shardopt/detail/state/prefetch_order.hpp"
#include "shardopt/detail/state/stage_parts.hpp"

namespace shardopt::detail {

/// ZeRO-3: a rank holds only its shard of the weights, and a lease all-gathers its segment into a
/// pooled buffer. Nothing is gathered after the update.
///
/// A lease also starts the gathers of the units expected next, which then overlap the trainer's
/// work. A segment stays in its buffer until that is needed, so the last units of forward are there
/// for backward.
///
/// If all ranks have one memory, their shards lie side by side in it. A lease then gathers nothing,
/// and only waits until all have updated the segment.
///
/// With Gather::int8, a buffer has room for the quantized blocks and the ExactVectors after the
/// weights. Those are what is gathered, and the first lease decodes them all, so that every rank
/// sees the same.
///
/// With hybrid sharding a rank also holds its replicas' shards, which it gathers after the update.
/// A lease then needs only the shard group.
class ShardedParams final : public Params {
 public:
  /// The state must be sharded too.
  ShardedParams(RankContext& context, const StatePartition& /*state*/)
      : context_(context),
        on_host_(context.policies.offloads_weights && context.separate_memories()),
        is_whole_(!on_host_ && !context.options.poison_leases &&
                  context.options.gather == Gather::exact && has_one_memory(context)),
        vectors_(ExactVectors::of(context)),
        pool_(
            context, pool_arena(),
            [&](const SegmentLayout& segment) {
              const std::int64_t blocks =
                  context.is_quantized(segment) ? quantized_bytes(segment.shard()) : 0;
              return segment.shard() + (blocks / size_of(segment.type)) +
                     vectors_[segment.index].elements;
            },
            std::max(0, context.options.prefetch_depth - 1)),
        order_(context.layout.units.size()),
        segments_(context.layout.segments.size()),
        shards_(context.layout, [&](const SegmentLayout& segment) {
          return segment.bytes((is_whole_ ? context.shards : context.replicas) * segment.shard());
        }) {
    const Layout& layout = context.layout;
    const Space space = context.policies.offloads_weights ? Space::host : Space::device;
    const std::int64_t bytes = shards_.bytes() / (is_whole_ ? context.shards : 1);
    const Arena arena = is_whole_ && context.shards > 1 ? Arena::common : Arena::shared;
    shards_.region =
        context.planner.reserve(on_host_ ? Arena::host : arena, space, &MemoryUse::weights, bytes);
    const std::int64_t saving = bytes * (context.shard_size - (space == Space::host ? 0 : 1));
    pool_.note_if_costly("weights", saving);
    pool_.dedicate(pool_arena(), context.options.keep_gathered, saving);
    for (Segment& segment : segments_) segment.updated = &context.reserve_event();
    if (!on_host_ || !context.is_hybrid()) return;
    chunk_ = std::min(layout.largest_trainable_shard,
                      round_up(divide_up(std::int64_t{8} << 20U, context.replicas), tile_elements));
    staging_ = context.planner.reserve(
        Arena::shared, &MemoryUse::buffers,
        context.replicas * chunk_ *
            size_of(layout.widest_trained(std::mem_fn(&SegmentLayout::type))));
  }

  [[nodiscard]] bool collective() const override { return true; }
  void require_room(std::size_t segment) const override { pool_.require_room(segment); }

  const std::byte* unshard(std::size_t segment) override {
    if (!pool_.serves(segment)) return nullptr;
    if (pool_.find(segment) == nullptr) fetch(segment, *pool_.claim(segment, Stream::fetch));
    const BufferPool::Buffer& buffer = pool_.open(segment);
    context_.collectives().await_result(buffer.work, Stream::trainer);
    decode(segment);
    const std::size_t unit = context_.layout.segments[segment].unit;
    if (buffer.leases == 1 && segment == context_.layout.units[unit].back())
      prefetch(order_.after(unit));
    if (!is_whole_) return buffer.data();
    context_.device().wait(Stream::trainer, *segments_[segment].updated);
    context_.collectives().await_result(std::exchange(segments_[segment].gather, {}),
                                        Stream::trainer);
    if (buffer.leases == 1) advise(segment, true);
    return shards_[segment];
  }

  void reshard(std::size_t segment) override {
    pool_.close(segment);
    if (is_whole_ && !pool_.is_leased(segment)) advise(segment, false);
  }

  [[nodiscard]] WeightTarget target(std::size_t segment) const override {
    const std::int64_t before =
        context_.own_shard(segment).begin - context_.replicated_shards(segment).begin;
    return {held(segment, false) + context_.bytes(segment, before),
            on_host_ ? Space::host : Space::device};
  }

  void publish(std::size_t segment) override {
    if (context_.is_hybrid()) gather_from_replicas(segment);
    if (is_whole_ && context_.shards > 1) {  // It carries nothing, and ends once all have begun it.
      std::byte* nothing = context_.collectives().memory();
      segments_[segment].gather =
          context_.collectives().start(AllGather{nothing, nothing, 0}, Stream::update);
    }
    context_.device().record(*segments_[segment].updated, Stream::update);
    invalidate(segment);
  }

  void next_step() override {
    order_.next_step();
    for (Segment& segment : segments_) segment.gather = {};
  }

  [[nodiscard]] LocalTensor local(std::size_t param) const override {
    const Layout& layout = context_.layout;
    const ParamLayout& at = layout.params[param];
    const int first = context_.shard - (context_.shard % context_.replicas);
    const Range own{layout.shard_around(param, first).begin,
                    layout.shard_around(param, first + context_.replicas).begin};
    const Range elements = layout.piece(param, own);
    if (elements.empty()) return {nullptr, elements, layout.segment_of(param).type};
    return {held(at.segment, at.frozen) +
                context_.bytes(at.segment, at.range.begin + elements.begin - own.begin),
            elements, layout.segment_of(param).type};
  }

  void invalidate(std::size_t segment) override {
    if (!pool_.is_leased(segment)) return pool_.forget(segment);
    fetch(segment, *pool_.find(segment));
    decode(segment);
  }

 private:
  /// What a fetch waits for: this rank's update, and those of its replicas or peers.
  struct Segment {
    const Event* updated = nullptr;
    Work gather;
    /// Whether its buffer has only the blocks so far.
    bool is_encoded = false;
  };

  static bool has_one_memory(const EngineConfig& config) {
    return config.shards == 1 || (!config.separate_memories() && !config.is_hybrid() &&
                                  all_in_reach(config.topology, config.shards));
  }

  [[nodiscard]] std::optional<Arena> pool_arena() const {
    return is_whole_ ? std::nullopt : std::optional(Arena::shared);
  }

  /// The start of what this rank holds of the trainable range, or of the frozen one.
  [[nodiscard]] std::byte* held(std::size_t segment, bool frozen) const {
    const SegmentLayout& layout = context_.layout.segments[segment];
    const std::int64_t before = frozen ? layout.trainable_shard : 0;
    if (!is_whole_) return shards_[segment] + held_bytes(segment, before);
    const std::int64_t shard = frozen ? layout.frozen_shard : layout.trainable_shard;
    return shards_[segment] + layout.bytes((context_.shards * before) + (context_.shard * shard));
  }

  /// Of the other ranks' shards, unless the segment stays gathered.
  void advise(std::size_t segment, bool is_needed) const {
    if (pool_.is_dedicated(segment)) return;
    const SegmentLayout& layout = context_.layout.segments[segment];
    const Collectives& peers = context_.collectives();
    for (const bool frozen : {false, true}) {
      const std::int64_t bytes =
          layout.bytes(frozen ? layout.frozen_shard : layout.trainable_shard);
      const std::byte* own = held(segment, frozen);
      peers.advise(own - (context_.shard * bytes), context_.shard * bytes, is_needed);
      peers.advise(own + bytes, (context_.shards - 1 - context_.shard) * bytes, is_needed);
    }
  }

  /// What this rank holds, where one shard has so many elements.
  [[nodiscard]] std::int64_t held_bytes(std::size_t segment, std::int64_t elements) const {
    return context_.bytes(segment, context_.replicas * elements);
  }

  void gather_from_replicas(std::size_t segment) {
    const AllGather transfer{target(segment).data, shards_[segment],
                             context_.bytes(segment, context_.own_shard(segment).size()),
                             Scope::replicas};
    if (on_host_) {
      return gather_on_host(context_, transfer, staging_.data(), context_.bytes(segment, chunk_),
                            Stream::update);
    }
    segments_[segment].gather = context_.collectives().start(transfer, Stream::update);
  }

  /// A segment never takes the buffer of one that is expected before it.
  void prefetch(std::span<const std::size_t> expected) {
    const auto depth = static_cast<std::size_t>(context_.options.prefetch_depth);
    const std::uint64_t start = pool_.clock();
    for (const std::size_t unit : expected.first(std::min(depth, expected.size()))) {
      for (const std::size_t segment : context_.layout.units[unit]) {
        if (!pool_.serves(segment)) continue;
        if (pool_.find(segment) != nullptr) {
          pool_.touch(segment);
        } else if (BufferPool::Buffer* buffer = pool_.claim(segment, Stream::fetch, start)) {
          fetch(segment, *buffer);
        }
      }
    }
  }

  void fetch(std::size_t segment, BufferPool::Buffer& buffer) {
    if (is_whole_) return;
    context_.device().wait(Stream::fetch, *segments_[segment].updated);
    context_.collectives().await_result(std::exchange(segments_[segment].gather, {}),
                                        Stream::fetch);
    const SegmentLayout& layout = context_.layout.segments[segment];
    segments_[segment].is_encoded = context_.is_quantized(layout);
    std::int64_t before = 0;
    for (const std::int64_t elements : {layout.trainable_shard, layout.frozen_shard}) {
      if (elements > 0) buffer.work = gather(layout, buffer, before, elements);
      before += elements;
    }
    if (!vectors_[segment].pieces.empty()) buffer.work = gather_vectors(layout, buffer);
  }

  Work gather_vectors(const SegmentLayout& layout, const BufferPool::Buffer& buffer) {
    const int member = context_.team(Scope::shard_group).member;
    std::byte* own = vectors_in(buffer, layout, member);
    for (const ExactVectors::Piece& piece : vectors_[layout.index].pieces) {
      if (piece.member != member) continue;
      context_.device().copy(own + layout.bytes(piece.offset), local(piece.param).data,
                             layout.bytes(piece.elements.size()), Stream::fetch);
    }
    return context_.collectives().start(AllGather{own, vectors_in(buffer, layout, 0),
                                                  layout.bytes(vectors_[layout.index].elements)},
                                        Stream::fetch);
  }

  /// The range in which one shard has so many elements, and so many `before` them.
  Work gather(const SegmentLayout& layout, const BufferPool::Buffer& buffer, std::int64_t before,
              std::int64_t elements) {
    const std::int64_t member = context_.team(Scope::shard_group).member;
    const std::int64_t bytes = held_bytes(layout.index, elements);
    std::byte* whole = buffer.data() + layout.bytes(context_.shards * before);
    std::byte* shard = shards_[layout.index] + held_bytes(layout.index, before);
    if (on_host_) {  // Each shard crosses the host link once, and goes on from device to device.
      context_.device().copy(whole + (member * bytes), shard, bytes, Stream::fetch);
      shard = whole + (member * bytes);
    }
    if (!context_.is_quantized(layout))
      return context_.collectives().start(AllGather{shard, whole, bytes}, Stream::fetch);
    const std::int64_t count = context_.replicas * elements / block_elements;
    QuantizedBlock* all = blocks_in(buffer, layout) + (context_.shards * before / block_elements);
    QuantizedBlock* own = all + (member * count);
    context_.device().quantize({shard, layout.type, own, count}, Stream::fetch);
    return context_.collectives().start(
        AllGather{reinterpret_cast<std::byte*>(own), reinterpret_cast<std::byte*>(all),
                  quantized_bytes(count * block_elements)},
        Stream::fetch);
  }

  [[nodiscard]] QuantizedBlock* blocks_in(const BufferPool::Buffer& buffer,
                                          const SegmentLayout& layout) const {
    return reinterpret_cast<QuantizedBlock*>(buffer.data() +
                                             layout.bytes(context_.shards * layout.shard()));
  }

  [[nodiscard]] std::byte* vectors_in(const BufferPool::Buffer& buffer, const SegmentLayout& layout,
                                      int member) const {
    const std::int64_t whole = context_.shards * layout.shard();
    return buffer.data() + quantized_bytes(whole) +
           layout.bytes(whole + (member * vectors_[layout.index].elements));
  }

  void decode(std::size_t segment) {
    if (!std::exchange(segments_[segment].is_encoded, false)) return;
    const BufferPool::Buffer& buffer = *pool_.find(segment);
    const SegmentLayout& layout = context_.layout.segments[segment];
    context_.collectives().await_result(buffer.work, Stream::trainer);
    context_.device().quantize({buffer.data(), layout.type, blocks_in(buffer, layout),
                                context_.shards * layout.shard() / block_elements, true},
                               Stream::trainer);
    for (const ExactVectors::Piece& piece : vectors_[segment].pieces) {
      context_.device().copy(buffer.data() + context_.layout.offset_in_segment(piece.param) +
                                 layout.bytes(piece.elements.begin),
                             vectors_in(buffer, layout, piece.member) + layout.bytes(piece.offset),
                             layout.bytes(piece.elements.size()), Stream::trainer);
    }
  }

  const RankContext& context_;
  bool on_host_;
  /// Whether `shards_` has whole segments, which a lease shows where they are.
  bool is_whole_;
  std::vector<ExactVectors> vectors_;
  BufferPool pool_;
  PrefetchOrder order_;
  std::vector<Segment> segments_;
  /// What it holds of each trainable range, and then of the frozen one.
  SegmentArray shards_;
  // For gathering from replicas whose shards are on the host. The chunk is in elements.
  std::int64_t chunk_ = 0;
  Region staging_;
};

}  // namespace shardopt::detail
