#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <exception>
#include <shardopt/run_ranks.hpp>

#include "ranks.hpp"

void bench::on_ranks(const std::function<void(const Seat&)>& body) {
  shardopt::run_ranks(2, [&](shardopt::Group& group) { body({group, group.rank() == 0}); });
}

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
