#include <shardopt/shardopt.hpp>

#include "support/deferred_device.hpp"
#include "support/shard_checks.hpp"

namespace test {
namespace {

TEST_CASE("a step and the leases follow what a trainer writes to its shards") {
  for (const int ranks : {1, 3}) {
    for (const auto& all :
         {all_policies(so::DType::fp32), all_policies(so::DType::fp16), all_lean_policies()}) {
      for (const Policies& policies : all) {
        check_shards({ranks, policies});
        check_shards({ranks, policies, {}, deferred_machine(WorkOrder::newest_first)});
      }
    }
  }
  for (const int stage : {1, 3}) {
    check_shards(
        {4, {stage, so::DType::bf16}, {.shard_size = 2}, deferred_machine(WorkOrder::lazy)});
  }
}

TEST_CASE("shards are refused where they would mislead") {
  const TwoUnits m;
  so::Group alone = so::single_rank_group();
  so::Optimizer<so::Stage1> opt(alone, m.model, {});
  check_error([&] { opt.reduce_gradients(); }, {"keeps_gradient_sums"});
  check_error([&] { (void)opt.shard(m.a, so::slot::gradient); }, {"reduce_gradients first"});
  check_error([&] { (void)opt.shard(m.a, "velocity"); }, {"no moment 'velocity'"});
  check_error([&] { opt.write_shard(m.a, so::slot::master, Values(3)); },
              {"700 elements", "3 were given"});
}

}  // namespace
}  // namespace test
