// Usage: peak_memory TABLE RANKS STAGE
// Takes two bf16 steps with a model of the table's shapes, and prints the process's peak resident
// memory beside the plan. The ranks are threads, so the peak is that of all of them.

#include <sys/resource.h>

#include <shardopt/shardopt.hpp>

#include "job.hpp"
#include "model_file.hpp"

namespace so = shardopt;

namespace {

template <class Optimizer>
std::int64_t planned_after_steps(so::Group& group, const so::Model& model) {
  Optimizer opt(group, model, bench::job_options(0));
  bench::set_ones(opt);
  for (int step = 0; step < 2; ++step) {
    bench::forward_backward(opt, group.rank());
    opt.step();
  }
  return opt.memory().device_bytes();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: peak_memory TABLE RANKS STAGE");
  const so::Model model = command::make_model(command::read_table(argv[1]));
  const int ranks = std::stoi(argv[2]);
  const auto steps = so::with_optimizer_type<so::Bf16>(
      {std::stoi(argv[3]), so::DType::bf16}, []<class Optimizer>(std::type_identity<Optimizer>) {
        return &planned_after_steps<Optimizer>;
      });
  std::int64_t planned = 0;
  so::run_ranks(ranks, [&](so::Group& group) {
    const std::int64_t bytes = steps(group, model);
    if (group.rank() == 0) planned = bytes;
  });
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const double measured = static_cast<double>(usage.ru_maxrss) * 1024 / ranks;
  fmt::print("per rank: planned {:.0f} MiB, measured {:.0f} MiB ({:+.1f}%)\n",
             static_cast<double>(planned) / 0x1p20, measured / 0x1p20,
             100 * (measured / static_cast<double>(planned) - 1));
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
