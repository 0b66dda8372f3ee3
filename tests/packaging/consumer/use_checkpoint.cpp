#include <cstdio>
#include <shardopt/checkpoint.hpp>
#include <shardopt/shardopt.hpp>

int main() try {
  shardopt::Group group = shardopt::single_rank_group();
  shardopt::Optimizer<shardopt::Stage1> opt(group, {});
  opt.step();
  shardopt::save(opt, "run");
  return shardopt::resume(opt, "run").value().step == 1 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
