// DiskOffload, beside a plain read and write of as many bytes. The files go under TMPDIR.

#include <sys/resource.h>

#include <future>
#include <shardopt/detail/device/host_memory.hpp>
#include <shardopt/detail/io/scratch_file.hpp>

#include "job.hpp"
#include "memory_use.hpp"

namespace bench {
namespace {

using so::detail::Range;

so::Model model_of(int units) {
  so::Model model;
  for (int unit = 0; unit < units; ++unit)
    model.add_param(model.add_unit(std::to_string(unit)), std::to_string(unit), {8 << 20});
  return model;
}

/// Direct I/O in order, 8 MiB at a time.
class PlainFile {
 public:
  explicit PlainFile(std::int64_t bytes)
      : file_(disk_options().offload_path, bytes), all_{0, bytes / part_bytes * part_bytes} {
    pass(::pwrite);
  }

  void read_then_write() const { pass(::pread), pass(::pwrite); }
  void read_while_writing() const {
    const auto reading = std::async(std::launch::async, [&] { pass(::pread); });
    pass(::pwrite);
    reading.wait();
  }

 private:
  static constexpr std::int64_t part_bytes = 8 << 20;

  template <class Transfer>
  void pass(const Transfer& transfer) const {
    const so::detail::Allocation buffer = so::detail::allocate_untouched(part_bytes);
    std::fill_n(buffer.get(), part_bytes, std::byte{1});
    all_.in_chunks(part_bytes, [&](Range part) {
      const ssize_t done = transfer(file_.descriptor(), buffer.get(), part_bytes, part.begin);
      require_answer("the bytes of a transfer", static_cast<double>(done), part_bytes, 0);
    });
  }

  so::detail::ScratchFile file_;
  Range all_;
};

/// `step()` alone, on 128 Mi parameters.
void update_on_disk(benchmark::State& state) {
  so::Group group = so::single_rank_group();
  so::Optimizer<so::Stage2, so::Bf16, so::DiskOffload> opt(group, model_of(16), disk_options());
  set_ones(opt);
  check_first_step(opt, group);
  const std::int64_t bytes = opt.memory().disk.state();
  const PlainFile plain(bytes);
  const auto probe =
      state.range(0) == 1 ? &PlainFile::read_while_writing : &PlainFile::read_then_write;
  BesideProbe timer;
  for ([[maybe_unused]] const auto iteration : state) {
    forward_backward(opt, 0);
    state.SetIterationTime(timer.round([&] { opt.step(); }, [&] { (plain.*probe)(); }));
  }
  timer.report(state, 2 * bytes);
}

BENCHMARK(update_on_disk)
    ->ArgName("probe_overlaps")
    ->DenseRange(0, 1)
    ->UseManualTime()
    ->Unit(benchmark::kMillisecond)
    ->Iterations(7);

/// Whole steps in a process whose memory is capped at a third of what lies in its file.
void capped_step(benchmark::State& state) {
  using Optimizer = so::Optimizer<so::Stage2, so::Bf16Lean, so::DiskOffload>;
  const so::Model model = model_of(32);
  so::Options options = disk_options();
  options.ema.decay = 0.999;
  const std::int64_t on_file = Optimizer::plan(model, options, 1).disk.state();
  rlimit before{};
  ::getrlimit(RLIMIT_DATA, &before);
  const rlimit cap{static_cast<rlim_t>(on_file / 3), before.rlim_max};
  require_answer("setrlimit's result", ::setrlimit(RLIMIT_DATA, &cap), 0);
  const PeakMemory memory;
  so::Group group = so::single_rank_group();
  Optimizer opt(group, model, options);
  set_ones(opt);
  check_first_step(opt, group);
  for ([[maybe_unused]] const auto iteration : state) {
    forward_backward(opt, 0);
    opt.step();
  }
  state.counters["peak MiB"] = memory.mib();
  state.counters["cap MiB"] = static_cast<double>(cap.rlim_cur) / 0x1p20;
  state.counters["file MiB"] = static_cast<double>(on_file) / 0x1p20;
  ::setrlimit(RLIMIT_DATA, &before);
}

BENCHMARK(capped_step)->UseRealTime()->Unit(benchmark::kMillisecond)->Iterations(2);

}  // namespace
}  // namespace bench
