#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "shardopt/detail/cpu/cpu_backend.hpp"
#include "shardopt/detail/offload/resident_state.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// State in host memory, updated by the CPU (ZeRO-Offload: Ren et al., 2021).
///
/// Sums are still made on the device, a chunk at a time in a staging buffer, and copied out during
/// backward. The CPU then writes new weights into two alternating buffers, so that one chunk goes
/// back to the device while the next is computed. On the CPU device nothing has to move, and this
/// is ResidentState counted as host memory.
class OffloadedState final : public ResidentState {
 public:
  struct Plan : ResidentState::Plan {
    /// 32 MiB of fp32.
    static constexpr std::int64_t max_chunk = std::int64_t{1024} * tile_elements;

    explicit Plan(Blueprint& blueprint) : ResidentState::Plan(blueprint, Space::host) {
      if (!blueprint.separate_memories()) return;
      std::int64_t largest = 0;
      for (const UnitLayout& unit : blueprint.layout.units) {
        largest = std::max(largest, unit.trainable_shard);
      }
      chunk = std::min(largest, max_chunk);
      // At stage 0 a chunk of every rank's sum passes through, on its way to all hosts.
      const int chunks = blueprint.policies.shards_state ? 1 : blueprint.layout.ranks;
      sum = blueprint.reserve(chunks > 1 ? Arena::shared : Arena::device, &MemoryUse::buffers,
                              chunks * chunk * size_of(DType::fp32));
      if (blueprint.policies.offloads_weights && !blueprint.has_ema()) return;
      for (Region& region : weights) {
        region =
            blueprint.reserve(Arena::host, &MemoryUse::buffers, blueprint.compute_bytes(chunk));
      }
    }

    std::int64_t chunk = 0;
    Region sum;
    std::array<Region, 2> weights;
  };

  OffloadedState(const Plan& plan, Runtime& runtime)
      : ResidentState(plan, runtime), chunk_(plan.chunk), staged_sum_(runtime.at<float>(plan.sum)) {
    if (!runtime.blueprint().separate_memories()) return;
    cpu_ = std::make_unique<CpuBackend>(runtime.threads());
    for (std::size_t i = 0; i < outboxes_.size(); ++i) {
      outboxes_[i] = {runtime.at(plan.weights[i]), runtime.backend().make_event()};
    }
  }

  void receive(std::size_t unit, Extent part, const Sources& sources) override {
    if (!cpu_) return ResidentState::receive(unit, part, sources);
    part.in_chunks(chunk_, [&](Extent chunk) {
      const Extent in_range = chunk.shifted(arrays_.own_shard(unit).begin);
      ReduceJob job = arrays_.next_reduction(unit, in_range, sources);
      job.sources.skip += chunk.begin - part.begin;
      float* on_host = std::exchange(job.sum, staged_sum_);
      if (job.accumulate) copy_floats(staged_sum_, on_host, chunk.size());
      runtime_.backend().reduce(job, Stream::transfer);
      copy_floats(on_host, staged_sum_, chunk.size());
    });
  }

  void replicate_sum(std::size_t unit) override {
    if (!cpu_) return ResidentState::replicate_sum(unit);
    const std::int64_t shard = arrays_.own_shard(unit).size();
    Extent{0, shard}.in_chunks(chunk_, [&](Extent chunk) {
      const auto on_host = [&](int rank) {
        return arrays_.sum_at(unit, (rank * shard) + chunk.begin);
      };
      const auto staged = [&](int rank) { return staged_sum_ + (rank * chunk.size()); };
      copy_floats(staged(runtime_.rank()), on_host(runtime_.rank()), chunk.size());
      const Ticket ticket = runtime_.transport().start(
          AllGather{reinterpret_cast<std::byte*>(staged(runtime_.rank())),
                    reinterpret_cast<std::byte*>(staged(0)), chunk.size() * size_of(DType::fp32)},
          Stream::transfer);
      runtime_.transport().await_release(ticket, Stream::transfer);
      for (int rank = 0; rank < runtime_.ranks(); ++rank) {
        copy_floats(on_host(rank), staged(rank), chunk.size());
      }
    });
  }

  void update(std::size_t unit, const Update& update, WeightTarget target) override {
    if (!cpu_) return ResidentState::update(unit, update, target);
    const auto run = [&](Extent part, std::byte* weights) {
      cpu_->update(update.kernel, arrays_.update_job(unit, part, update, weights, Space::host),
                   Stream::update);
    };
    const Extent part = runtime_.updated_part(unit);
    if (target.space == Space::host) return run(part, target.data);

    part.in_chunks(arrays_.own_shard(unit).size(), [&](Extent shard) {
      send_to_device(shard, target.data + runtime_.bytes(shard.begin - part.begin), run);
    });
  }

  void round_ema(std::size_t unit, std::byte* target) override {
    if (!cpu_) return ResidentState::round_ema(unit, target);
    send_to_device(arrays_.own_shard(unit), target, [&](Extent chunk, std::byte* weights) {
      cpu_->add(arrays_.ema_job(unit, chunk, weights), Stream::update);
    });
  }

 private:
  struct Outbox {
    std::byte* data = nullptr;
    Event sent;
  };

  /// `produce` writes the weights of each chunk of `shard`, and they go to `target` on the device.
  template <class Produce>
  void send_to_device(Extent shard, std::byte* target, const Produce& produce) {
    shard.in_chunks(chunk_, [&](Extent chunk) {
      const Outbox& outbox = outboxes_[turn_++ % outboxes_.size()];
      runtime_.backend().synchronize(outbox.sent);
      produce(chunk, outbox.data);
      runtime_.backend().copy(target + runtime_.bytes(chunk.begin - shard.begin), outbox.data,
                              runtime_.bytes(chunk.size()), Stream::update);
      runtime_.backend().record(outbox.sent, Stream::update);
    });
  }

  void copy_floats(float* target, const float* source, std::int64_t count) {
    runtime_.backend().copy(target, source, count * size_of(DType::fp32), Stream::transfer);
  }

  std::int64_t chunk_;
  float* staged_sum_;
  /// Null on the CPU device.
  std::unique_ptr<CpuBackend> cpu_;
  std::array<Outbox, 2> outboxes_;
  std::size_t turn_ = 0;
};

}  // namespace shardopt::detail
