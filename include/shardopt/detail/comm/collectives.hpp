#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/comm/call.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/detail/layout/coordinates.hpp"
#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/device.hpp"
#include "shardopt/options.hpp"
#include "shardopt/topology.hpp"

namespace shardopt::detail {

/// Names a transfer that was started. The default names none, and waiting for it is free.
struct Work {
  std::uint64_t number = 0;
  /// It is only the same on all ranks if this many calls are.
  std::uint64_t calls = 0;
};

/// Takes the ranks' gradients for this rank's shard, and sums them.
class GradientSink {
 public:
  /// `sources` hold elements `part` of the shard, and can be read on Stream::transfer.
  /// The parts of a shard come in order, and start on multiples of `tile_elements`.
  virtual void receive(std::size_t segment, Range part, const Sources& sources) = 0;

 protected:
  ~GradientSink() = default;
};

struct ReduceScatter {
  /// This rank's gradient: one shard for each rank of the scope, in the shared arena. It may be
  /// clobbered.
  std::byte* whole = nullptr;
  DType type = DType::fp32;
  std::int64_t shard_elements = 0;
  std::size_t segment = 0;
  GradientSink* sink = nullptr;
  Scope scope = Scope::shard_group;
};

struct AllGather {
  /// In the shared arena. It may be this rank's own part of `whole`.
  const std::byte* shard = nullptr;
  std::byte* whole = nullptr;
  std::int64_t shard_bytes = 0;
  Scope scope = Scope::shard_group;
};

/// Any ranks send each other any parts of their shared arenas.
struct AllToAll {
  struct Part {
    int sender = 0;
    int receiver = 0;
    /// Offsets in the sender's and in the receiver's arena.
    std::int64_t source = 0;
    std::int64_t target = 0;
    std::int64_t bytes = 0;
  };

  /// Those that this rank sends or receives, in an order that all ranks share. They are borrowed
  /// until the transfer has been issued, and no target is in use meanwhile.
  std::span<const Part> parts;
};

/// Where slices from other ranks land, if they cannot be read in place.
struct Staging {
  /// In the shared arena.
  std::int64_t offset = 0;
  /// Elements of a shard per exchange.
  std::int64_t chunk = 0;
  DType type = DType::fp32;
  /// Whether the slices for one peer are first laid end to end, and go as one message.
  bool packs = false;
};

struct CollectivesSpec {
  /// The size of the shared arena.
  std::int64_t shared_bytes = 0;
  /// The most transfers that are unfinished at any time.
  std::size_t max_transfers = 0;
  Device device{};
  TransportKind kind = TransportKind::threads;
  Reduction reduction = Reduction::exact;
  Staging staging{};
  /// As in Options.
  int shard_size = 0;
  Staging replica_staging{};
  /// The size of the common arena, which only ranks that are all peers can have.
  std::int64_t common_bytes = 0;

  [[nodiscard]] const Staging& staging_of(Scope scope) const {
    return scope == Scope::replicas ? replica_staging : staging;
  }
};

/// One optimizer's transfers. All ranks start the same ones in the same order, at the same offsets
/// of `memory()`. Those of one kind run in that order.
class Collectives {
 public:
  explicit Collectives(Allocation arena) : arena_(std::move(arena)) {}
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  /// The shared arena, zero-filled.
  [[nodiscard]] const Allocation& arena() const { return arena_; }
  [[nodiscard]] std::byte* memory() const { return arena_.get(); }
  /// The same memory on all ranks, zero-filled.
  [[nodiscard]] const Allocation& common_arena() const { return common_arena_; }
  /// A hint: whether this rank will soon read that part of another's memory.
  virtual void advise(const std::byte* /*start*/, std::int64_t /*bytes*/,
                      bool /*is_needed*/) const {}

  // These do not wait for other ranks. The buffers are ready once `producer` gets to this point.
  virtual Work start(const ReduceScatter& transfer, Stream producer) = 0;
  virtual Work start(const AllGather& transfer, Stream producer) = 0;
  virtual Work start(const AllToAll& transfer, Stream producer) = 0;

  /// Holds `consumer` until this rank has the result. A reduce-scatter needs `drain`.
  virtual void await_result(Work work, Stream consumer) = 0;
  /// Holds `writer` until, besides, no other rank reads this rank's input any more.
  virtual void await_release(Work work, Stream writer) = 0;
  /// Collective. Returns once every transfer started is on the device, and its sink has been
  /// called.
  virtual void drain() = 0;
  /// Drains, and holds the calling thread until the device is idle.
  virtual void synchronize() = 0;
  /// Holds the calling thread until no other rank needs it to pass on the data of an all-gather.
  virtual void finish_relays() {}

  /// Does what can be done without waiting.
  virtual void progress() = 0;
  /// Local, and the last call. What is then on the device needs no other rank to finish.
  virtual void close() = 0;

  /// The members of the scope whose gradients make up a sink's source.
  [[nodiscard]] virtual Range members_in(int source, Scope scope) const = 0;

 protected:
  Allocation arena_;
  Allocation common_arena_;
};

class Connector;
class ProcessGroup;

/// What a Group is made of.
struct GroupParts {
  std::shared_ptr<ProcessGroup> ranks;
  std::shared_ptr<Connector> connector;
};

/// Makes the Collectives of a group's optimizers.
class Connector {
 public:
  Connector() = default;
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  virtual ~Connector() = default;

  /// Local. What an optimizer with these options must plan for. Throws UsageError if it cannot run.
  [[nodiscard]] virtual Topology topology(const Options& options) const = 0;
  /// Collective.
  virtual std::shared_ptr<Collectives> connect(const Call& call, DeviceContext& device,
                                               const CollectivesSpec& spec) = 0;
  /// Collective. A group of the same kind, of the given ranks, in that order. This one is among
  /// them. The caller keeps this Connector for as long as it uses the new one.
  virtual GroupParts split(const Call& call, const std::vector<int>& members) = 0;

  /// Local. Gives `memory` an owner that frees it only when that cannot stall the transport.
  virtual Allocation adopt(Allocation memory) { return memory; }
};

}  // namespace shardopt::detail
