#pragma once

// ZeRO-Offload (Ren et al., 2021): the gradient sums and the slots lie in host memory, and the CPU
// makes the update. Both directions pass through small buffers, a chunk at a time. The segments
// that `offload_ratio` leaves on the device go the way of the base classes.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "shardopt/detail/device/cpu/cpu_context.hpp"
#include "shardopt/detail/state/grad_shard.hpp"
#include "shardopt/detail/state/host_gather.hpp"
#include "shardopt/detail/state/updater.hpp"

namespace shardopt::detail {

/// In elements: the largest shard, or 16 MiB of fp32.
inline std::int64_t offload_chunk(const Layout& layout) {
  return std::min(layout.largest_trainable_shard, std::int64_t{512} * tile_elements);
}

/// Sums are still made on the device, in two alternating buffers. Stream::offload copies them out
/// during backward, so that no transfer queues behind the host link.
class HostGradShard final : public DeviceGradShard {
 public:
  HostGradShard(RankContext& context, const StatePartition& state, const TileTable& tiles)
      : DeviceGradShard(context, state, tiles),
        chunk_(offload_chunk(context.layout)),
        chunk_bytes_(chunk_ *
                     size_of(context.layout.widest_trained(
                         [&](const SegmentLayout& segment) { return context.sum_type(segment); }))),
        staging_(context.planner.reserve(state.gathers_gradients() ? Arena::shared : Arena::device,
                                         &MemoryUse::buffers,
                                         std::max<std::int64_t>(2, state.shards()) * chunk_bytes_)),
        summed_(context.reserve_event()),
        ready_{&context.reserve_event(), &context.reserve_event()} {}

  void receive(std::size_t segment, Range part, const Sources& sources) override {
    if (!context_.is_offloaded(segment)) return DeviceGradShard::receive(segment, part, sources);
    DeviceContext& device = context_.device();
    part.in_chunks(chunk_, [&](Range chunk) {
      const std::size_t turn = turns_++ % 2;
      ReduceJob job = next_reduction(segment, chunk, sources);
      job.sources.skip += chunk.begin - part.begin;
      job.sum = staging_.data() + (static_cast<std::int64_t>(turn) * chunk_bytes_);
      std::byte* on_host = sum_at(segment, context_.own_shard(segment).begin + chunk.begin);
      if (job.accumulate) {
        copy(job.sum, on_host, bytes(segment, chunk.size()));
        device.record(*ready_[turn], Stream::offload);
      }
      device.wait(Stream::transfer, *ready_[turn]);
      device.reduce(job, Stream::transfer);
      device.record(summed_, Stream::transfer);
      device.wait(Stream::offload, summed_);
      copy(on_host, job.sum, bytes(segment, chunk.size()));
      device.record(*ready_[turn], Stream::offload);
    });
  }

  void all_gather(std::size_t segment) override {
    if (!context_.is_offloaded(segment)) return DeviceGradShard::all_gather(segment);
    gather_on_host(
        context_, {nullptr, sum_at(segment, 0), bytes(segment, context_.own_shard(segment).size())},
        staging_.data(), chunk_bytes_, Stream::offload);
  }

 protected:
  void measure(std::size_t segment) override {
    if (!context_.is_offloaded(segment)) return DeviceGradShard::measure(segment);
    const Range own = context_.own_shard(segment);
    Range{0, own.size()}.in_chunks(chunk_, [&](Range chunk) {
      context_.device().copy(staging_.data(), sum_at(segment, own.begin + chunk.begin),
                             bytes(segment, chunk.size()), Stream::transfer);
      measure_at(segment, chunk, staging_.data());
    });
  }

 private:
  void copy(void* target, const void* source, std::int64_t bytes) const {
    context_.device().copy(target, source, bytes, Stream::offload);
  }

  std::int64_t chunk_;
  std::int64_t chunk_bytes_;
  Region staging_;
  const Event& summed_;
  /// For each buffer: once the next reduction may use it.
  std::array<const Event*, 2> ready_;
  std::size_t turns_ = 0;
};

/// The CPU's update is work on Stream::offload, so `step` does not wait for it, and the next
/// forward pass waits only for the segment that it has got to. The CPU writes new weights into two
/// alternating buffers, so that one chunk goes back to the device while the next is computed.
class HostUpdater final : public DeviceUpdater {
 public:
  HostUpdater(RankContext& context, const Operands& operands)
      : DeviceUpdater(context, operands),
        chunk_(offload_chunk(context.layout)),
        computed_(context.reserve_event()) {
    if (context.policies.offloads_weights && !context.has_ema()) return;  // Nothing goes back.
    const DType widest = context.layout.widest_trained(std::mem_fn(&SegmentLayout::type));
    for (Buffer& buffer : buffers_) {
      buffer = {context.planner.reserve(Arena::host, &MemoryUse::buffers, chunk_ * size_of(widest)),
                &context.reserve_event()};
    }
  }

  void start() override {
    DeviceUpdater::start();
    cpu_.emplace(context_.threads());
    std::int64_t chunks = 0;
    for (const SegmentLayout& segment : context_.layout.segments)
      chunks += segment.trainable_shard > 0 ? divide_up(segment.trainable_shard, chunk_) : 0;
    tasks_.resize(static_cast<std::size_t>(operands_.state.shards() * chunks));
  }

  /// On the calling thread, since the device has nothing to do until it is done.
  void make_directions() override {
    DeviceUpdater::make_directions();
    launch_directions(*cpu_, Space::host);
  }

  void update(std::size_t segment, WeightTarget target) override {
    if (!context_.is_offloaded(segment)) return DeviceUpdater::update(segment, target);
    const Range part = operands_.state.range(segment);
    if (target.space == Space::host) return enqueue({this, segment, part, target.data});
    part.in_chunks(context_.own_shard(segment).size(), [&](Range shard) {
      send_to_device(segment, shard,
                     target.data + context_.bytes(segment, shard.begin - part.begin),
                     [&](Range chunk, const Buffer& buffer) {
                       context_.device().wait(Stream::offload, *buffer.sent);
                       enqueue({this, segment, chunk, buffer.region.data()});
                     });
    });
  }

  void end_step() override {
    if (!context_.policies.uses_disk) return;
    run_on_host([](void* disk) { static_cast<DiskState*>(disk)->finish(); }, &disk_);
  }

  /// On the calling thread, since there may be any number of these between two steps.
  void cast_ema(std::size_t segment, std::byte* target) override {
    if (!context_.is_offloaded(segment)) return DeviceUpdater::cast_ema(segment, target);
    context_.device().synchronize(computed_);
    send_to_device(segment, context_.own_shard(segment), target,
                   [&](Range chunk, const Buffer& buffer) {
                     context_.device().synchronize(*buffer.sent);
                     launch_cast(*cpu_, segment, chunk, buffer.region.data());
                   });
  }

 private:
  struct Buffer {
    Region region;
    const Event* sent = nullptr;
  };

  struct Task {
    HostUpdater* updater = nullptr;
    std::size_t segment = 0;
    Range part;
    std::byte* weights = nullptr;

    static void run(void* erased) {
      const Task& task = *static_cast<const Task*>(erased);
      task.updater->launch_update(*task.updater->cpu_, Space::host, task.segment, task.part,
                                  task.weights);
      task.updater->clear_padding(task);
    }
  };

  /// A buffer has other weights there, which would count towards a quantized run's scale.
  void clear_padding(const Task& task) const {
    for (const std::size_t param : context_.layout.segments[task.segment].trainable_params) {
      const std::int64_t end = context_.layout.params[param].range.end;
      const Range padding = Range{end, round_up(end, block_elements)}.within(task.part);
      std::fill_n(task.weights + context_.bytes(task.segment, padding.begin - task.part.begin),
                  context_.bytes(task.segment, padding.size()), std::byte{0});
    }
  }

  void enqueue(const Task& task) {
    run_on_host(Task::run, &(tasks_[enqueued_++ % tasks_.size()] = task));
  }

  /// Stream::update waits for it.
  void run_on_host(void (*function)(void*), void* argument) {
    DeviceContext& device = context_.device();
    device.run_on_host(function, argument, Stream::offload);
    device.record(computed_, Stream::offload);
    device.wait(Stream::update, computed_);
  }

  /// `produce` writes the weights of each chunk of `shard`, and they go to `target` on the device.
  template <class Produce>
  void send_to_device(std::size_t segment, Range shard, std::byte* target, const Produce& produce) {
    DeviceContext& device = context_.device();
    shard.in_chunks(chunk_, [&](Range chunk) {
      const Buffer& buffer = buffers_[turn_++ % buffers_.size()];
      produce(chunk, buffer);
      device.copy(target + context_.bytes(segment, chunk.begin - shard.begin), buffer.region.data(),
                  context_.bytes(segment, chunk.size()), Stream::update);
      device.record(*buffer.sent, Stream::update);
    });
  }

  std::int64_t chunk_;
  const Event& computed_;
  std::optional<CpuContext> cpu_;
  std::array<Buffer, 2> buffers_;
  std::size_t turn_ = 0;
  /// A ring with room for one step's, which have all run before the next step's are enqueued.
  std::vector<Task> tasks_;
  std::size_t enqueued_ = 0;
};

}  // namespace shardopt::detail
