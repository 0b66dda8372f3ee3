#include <cstdio>
#include <shardopt/cuda.hpp>

#include "one_step.hpp"

int main() try {
  shardopt::Group host = shardopt::single_rank_group();
  const shardopt::Device gpu = shardopt::cuda::device(0);
  shardopt::cuda::Group group(host, gpu, {.peer_reads = false});
  return one_step(group, {.device = gpu});
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
