#include <cstdio>
#include <fstream>
#include <shardopt/config.hpp>

int main() try {
  std::ofstream("launch.yaml")
      << "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n";
  return shardopt::read_config("launch.yaml").stage.value == 3 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
