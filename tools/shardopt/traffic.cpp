#include "traffic.hpp"

#include <algorithm>
#include <cmath>
#include <shardopt/detail/layout/coordinates.hpp>
#include <shardopt/detail/layout/layout.hpp>
#include <shardopt/detail/ops/quantize.hpp>

namespace command {
namespace {

using namespace so::detail;

/// Adds up what one rank of the first machine sends.
class Sender {
 public:
  Sender(const StepShape& step, int rank, int shard_size)
      : step_(step), place_(rank, step.ranks, shard_size) {}

  /// As TwoLevelReduceScatter, with `elements` for each member.
  void reduce_scatter(Scope scope, std::int64_t elements, std::int64_t width) {
    const Team team = place_.team(scope);
    const bool is_direct =
        team.size <= ranks_per_run || (step_.on_cpu && is_near(team, team.size - 1));
    const int first = is_direct ? 0 : team.member - (team.member % ranks_per_run);
    const int run = is_direct ? team.size : std::min(ranks_per_run, team.size - first);
    for (int to = 0; to < team.size; ++to) {
      const int reducer = first + (to % run);
      reducer == team.member ? send(team, to, 4 * elements) : send(team, reducer, width * elements);
    }
  }

  /// The CPU sends a shard once to each other machine. NCCL's ring takes all shards but one out of
  /// each machine.
  void all_gather(Scope scope, std::int64_t shard_bytes) {
    const Team team = place_.team(scope);
    int near = 0;
    int other_machines = 0;
    for (int member = 0; member < team.size; ++member) {
      near += is_near(team, member) ? 1 : 0;
      other_machines +=
          member > 0 && machine_of(team, member) != machine_of(team, member - 1) ? 1 : 0;
    }
    const double far =
        step_.on_cpu || other_machines == 0 ? other_machines : (team.size - 1.0) / near;
    between += far * static_cast<double>(shard_bytes);
    within += (team.size - 1 - far) * static_cast<double>(shard_bytes);
  }

  /// Each shard goes first to the replicas, and then with theirs to the shard group.
  void gather_shards(std::int64_t shard_bytes) {
    all_gather(Scope::replicas, shard_bytes);
    all_gather(Scope::shard_group, place_.replicas * shard_bytes);
  }

  void all_to_all(std::int64_t bytes_each) {
    const Team world{0, 1, step_.ranks, place_.rank};
    for (int to = 0; to < world.size; ++to) send(world, to, bytes_each);
  }

  double within = 0;
  double between = 0;

 private:
  [[nodiscard]] int machine_of(const Team& team, int member) const {
    return team.rank_of(member) / step_.ranks_per_machine;
  }
  [[nodiscard]] bool is_near(const Team& team, int member) const {
    return machine_of(team, member) == 0;
  }

  void send(const Team& team, int member, std::int64_t bytes) {
    if (member != team.member)
      (is_near(team, member) ? within : between) += static_cast<double>(bytes);
  }

  const StepShape& step_;
  Coordinates place_;
};

/// Bytes per element, and how often each kind of transfer runs.
struct Counts {
  Counts(const StepShape& step, const so::PolicyChoice& policies)
      : width(size_of(policies.precision)),
        gradient_width(policies.stage < 2 && step.micro_batches > 1 ? 4 : width),
        sum_width(policies.lean && step.micro_batches == 1 && step.muon_elements == 0 ? 2 : 4),
        reductions(policies.stage < 2 ? 1 : step.micro_batches),
        lease_gathers(policies.stage == 3 ? 2 * step.micro_batches : 0),
        // Muon's directions go to their owners and back in fp32, and stage 0 then gathers them too.
        muon_bytes(step.muon_elements * 2 * 4 / step.ranks),
        sum_gathers(policies.stage > 0 ? 0 : 1 + (step.muon_elements > 0 ? 1 : 0)) {}

  std::int64_t width;
  std::int64_t gradient_width;
  std::int64_t sum_width;
  std::int64_t reductions;
  std::int64_t lease_gathers;
  std::int64_t muon_bytes;
  std::int64_t sum_gathers;
};

std::int64_t host_link_bytes(const Layout& layout, const Counts& counts,
                             const so::PolicyChoice& policies, std::int64_t replicas) {
  const std::int64_t shard = layout.trainable_shards;
  // A sum goes out after each reduction, and comes back for the next.
  const std::int64_t trips = replicas > 1 ? 1 : (2 * counts.reductions) - 1;
  const std::int64_t sums =
      ((trips + (counts.sum_gathers * (layout.shards + 1))) * shard * counts.sum_width) +
      counts.muon_bytes;
  if (!offloads_weights(policies.offload))
    return sums + ((policies.stage == 0 ? layout.shards : 1) * shard * counts.width);
  const std::int64_t leased = counts.lease_gathers * replicas * (shard + layout.frozen_shards);
  return sums + ((leased + (replicas > 1 ? (replicas + 1) * shard : 0)) * counts.width);
}

}  // namespace

Traffic count_traffic(const so::Model& model, const StepShape& step,
                      const so::PolicyChoice& policies, int shard_size) {
  const Layout layout(model, step.ranks);
  const Counts counts(step, policies);
  const std::int64_t shard = layout.trainable_shards;
  const std::int64_t replicas = Coordinates(0, step.ranks, shard_size).replicas;
  const int senders = step.ranks_per_machine < step.ranks ? step.ranks_per_machine : 1;
  double within = 0;
  double between = 0;
  for (int rank = 0; rank < senders; ++rank) {
    Sender sender(step, rank, shard_size);
    sender.reduce_scatter(Scope::shard_group, counts.reductions * replicas * shard,
                          counts.gradient_width);
    sender.reduce_scatter(Scope::replicas, shard, 4);
    if (policies.stage == 3) {
      sender.all_gather(Scope::replicas, shard * counts.width);
      const std::int64_t leased = counts.lease_gathers * replicas * (shard + layout.frozen_shards);
      sender.all_gather(Scope::shard_group, step.gather == so::Gather::int8
                                                ? quantized_bytes(leased)
                                                : leased * counts.width);
    } else {
      sender.gather_shards(
          shard * (policies.stage == 0 ? counts.sum_gathers * counts.sum_width : counts.width));
    }
    // It takes the owners to be any ranks, and the matrices to be spread evenly.
    sender.all_to_all(counts.muon_bytes / step.ranks);
    within += sender.within;
    between += sender.between;
  }
  const bool offloads = !step.on_cpu && policies.offload != so::OffloadKind::none;
  const auto host_link =
      static_cast<double>(offloads ? host_link_bytes(layout, counts, policies, replicas) : 0);
  return {std::llround(within / senders), std::llround(between / senders),
          std::llround(step.offload_ratio * host_link)};
}

}  // namespace command
