#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "shardopt/detail/backend.hpp"
#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/cpu/cpu_backend.hpp"
#include "shardopt/detail/preflight.hpp"
#include "shardopt/detail/transport/channel.hpp"
#include "shardopt/detail/transport/together.hpp"
#include "shardopt/group.hpp"

namespace shardopt::detail {

/// The part of one parameter that this rank holds in one array, in device or host memory.
struct Held {
  /// The address of element `elements.begin`.
  std::byte* data = nullptr;
  Extent elements;
  DType type = DType::fp32;

  [[nodiscard]] std::byte* address(std::int64_t element) const {
    return data + ((element - elements.begin) * size_of(type));
  }
};

/// A blueprint brought to life on one rank: the device, the transport and the memory that the
/// parts of an optimizer share. Construction is collective.
class Runtime {
 public:
  Runtime(const Group& group, Blueprint blueprint, const Staging& staging)
      : channel_(group.channel()), connector_(group.connector()), blueprint_(std::move(blueprint)) {
    const Device& device = blueprint_.options.device;
    backend_ = device.opener() != nullptr ? device.opener()(device)
                                          : std::make_unique<CpuBackend>(threads());
    const Call set_up("Optimizer");
    require_same_on_all_ranks(*channel_, set_up, describe(blueprint_));
    number_ = channel_->number_next_optimizer();
    // Limits may differ between the ranks, and all must know to try something smaller.
    allocate_together(*channel_, set_up, [&] { require_within_limits(blueprint_); });
    allocate_together(*channel_, set_up, [&] {
      device_memory_ = backend_->allocate(Space::device, blueprint_.bytes(Arena::device));
      host_memory_ = backend_->allocate(Space::host, blueprint_.bytes(Arena::host));
    });
    // A unit has at most three gathers (trainable, frozen, EMA) and one reduction under way.
    const std::size_t max_transfers = (4 * layout().units.size()) + 1;
    transport_ = connector_->connect(set_up, *backend_,
                                     {blueprint_.bytes(Arena::shared), max_transfers, device,
                                      blueprint_.topology.transport, options().reduction, staging});
  }

  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  /// Not collective. Work on the device must end before its memory is freed.
  ~Runtime() {
    try {
      transport_->close();
    } catch (const std::exception& error) {
      channel_->fail(error.what());
    }
  }

  [[nodiscard]] const Blueprint& blueprint() const { return blueprint_; }
  [[nodiscard]] const Model& model() const { return blueprint_.model; }
  [[nodiscard]] const Options& options() const { return blueprint_.options; }
  [[nodiscard]] const Layout& layout() const { return blueprint_.layout; }
  [[nodiscard]] DType compute() const { return blueprint_.policies.compute; }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const {
    return blueprint_.compute_bytes(elements);
  }

  [[nodiscard]] const std::string& unit_name(std::size_t unit) const {
    return model().name(model().units()[unit]);
  }

  [[nodiscard]] int rank() const { return channel_->rank(); }
  [[nodiscard]] int ranks() const { return channel_->size(); }
  [[nodiscard]] int threads() const {
    return options().threads > 0 ? options().threads : channel_->cores();
  }

  [[nodiscard]] Channel& channel() const { return *channel_; }
  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] Transport& transport() const { return *transport_; }

  template <class T = std::byte>
  [[nodiscard]] T* at(Region region) const {
    std::byte* arena = region.arena == Arena::host ? host_memory_.get() : device_memory_.get();
    if (region.arena == Arena::shared) arena = transport_->memory();
    return reinterpret_cast<T*>(arena + region.offset);
  }

  /// The part of a unit's trainable range that this rank updates: its shard, or at stage 0 all.
  [[nodiscard]] Extent updated_part(std::size_t unit) const {
    const std::int64_t shard = layout().units[unit].trainable_shard;
    if (!blueprint_.policies.shards_state) return {0, ranks() * shard};
    return {rank() * shard, (rank() + 1) * shard};
  }

  /// What this rank holds of `param` in an array at `data` that covers `part` of its range.
  [[nodiscard]] Held held(std::size_t param, std::byte* data, Extent part, DType type) const {
    const Extent elements = layout().piece(param, part);
    if (elements.empty()) return {nullptr, elements, type};
    const std::int64_t index = layout().params[param].extent.begin + elements.begin - part.begin;
    return {data + (index * size_of(type)), elements, type};
  }

  /// A user's call on this optimizer.
  [[nodiscard]] Call call(std::string_view function, std::string_view subject = {},
                          std::size_t key = 0) const {
    return Call(function, subject, static_cast<std::int64_t>(key), number_);
  }

  /// Collective. Returns when no rank has work under way for this optimizer.
  void settle(const Call& user_call) const {
    channel_->announce(user_call);
    transport_->synchronize();
    channel_->barrier(user_call);
  }

 private:
  std::shared_ptr<Channel> channel_;
  std::shared_ptr<Connector> connector_;
  Blueprint blueprint_;
  std::int64_t number_ = 0;
  std::unique_ptr<Backend> backend_;
  Allocation device_memory_;
  Allocation host_memory_;
  std::shared_ptr<Transport> transport_;
};

}  // namespace shardopt::detail
