// Reduce-scatter and all-gather of bf16 between ranks that are threads, waiting included. The
// probes move the same bytes within each rank's own memory. Bytes are those that all ranks read and
// write.

#include <shardopt/run_ranks.hpp>

#include "collective_rank.hpp"

namespace bench {
namespace {

void reduce_scatter(benchmark::State& state) {
  const std::int64_t bytes = state.range(0);
  const auto ranks = static_cast<int>(state.range(1));
  so::run_ranks(ranks, [&](so::Group& group) {
    Rank rank(group, bytes);
    rank.reduce_scatter();
    require_answer("the sum", rank.last_sum(), ranks * (ranks + 1) / 2.0);
    measure(
        state, group, [&] { rank.reduce_scatter(); }, [&] { rank.reduce_scatter_probe(); },
        bytes * (ranks + 2));
  });
}

void all_gather(benchmark::State& state) {
  const std::int64_t bytes = state.range(0);
  const auto ranks = static_cast<int>(state.range(1));
  so::run_ranks(ranks, [&](so::Group& group) {
    Rank rank(group, bytes);
    rank.all_gather();
    require_answer("the last rank's weight", rank.last_weight(), ranks);
    measure(
        state, group, [&] { rank.all_gather(); }, [&] { rank.all_gather_probe(); },
        2 * bytes * (ranks - 1));
  });
}

void configure(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"bytes", "ranks"})->ArgsProduct({{4 << 10, 1 << 20, 64 << 20, 256 << 20}, {2}});
  cases->UseManualTime()->Unit(benchmark::kMicrosecond)->Iterations(31);
}

BENCHMARK(reduce_scatter)->Apply(configure);
BENCHMARK(all_gather)->Apply(configure);

}  // namespace
}  // namespace bench
