#pragma once

#include <cstdint>
#include <shardopt/model.hpp>
#include <shardopt/options.hpp>
#include <shardopt/policy_choice.hpp>

namespace command {

namespace so = shardopt;

/// A step that takes each unit through one forward and one backward lease per micro-batch.
struct StepShape {
  int ranks = 1;
  /// A machine is this many consecutive ranks.
  int ranks_per_machine = 1;
  int micro_batches = 1;
  std::int64_t muon_elements = 0;
  bool on_cpu = false;
  so::Gather gather = so::Gather::exact;
  double offload_ratio = 1;
};

/// The bytes that a rank sends in such a step, on average over the first machine. At stage 3 it
/// gathers somewhat less, since a few units are still in their buffers when they are next needed.
struct Traffic {
  std::int64_t within_machine = 0;
  std::int64_t between_machines = 0;
  /// Either way between the device and the host.
  std::int64_t host_link = 0;

  [[nodiscard]] std::int64_t wire() const { return within_machine + between_machines; }
};

Traffic count_traffic(const so::Model& model, const StepShape& step,
                      const so::PolicyChoice& policies, int shard_size);

}  // namespace command
