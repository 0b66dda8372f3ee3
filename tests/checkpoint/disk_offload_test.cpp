#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <barrier>
#include <shardopt/detail/io/scratch_file.hpp>
#include <shardopt/dynamic_optimizer.hpp>

#include "support/alone_checks.hpp"
#include "support/checkpoints.hpp"
#include "support/checks.hpp"
#include "support/deferred_device.hpp"
#include "support/files.hpp"
#include "support/reference.hpp"
#include "support/rule_checks.hpp"
#include "support/shard_checks.hpp"

namespace test {
namespace {

/// The names under which this process can still reach its nameless files in `folder`.
std::vector<std::filesystem::path> open_files_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (read_symlink(entry, closed).parent_path() == canonical(folder)) found.push_back(entry);
  }
  return found;
}

std::int64_t cached_pages(const std::filesystem::path& file) {
  const std::size_t size = file_size(file);
  const so::detail::Descriptor descriptor(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  void* mapped = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor.get(), 0);
  std::vector<unsigned char> pages(size / 4096);
  REQUIRE(::mincore(mapped, size, pages.data()) == 0);
  ::munmap(mapped, size);
  return std::ranges::count_if(pages, [](unsigned char page) { return page % 2 == 1; });
}

so::Model model_of_size(std::int64_t units, std::int64_t elements) {
  so::Model model;
  for (std::int64_t unit = 0; unit < units; ++unit)
    model.add_param(model.add_unit(std::to_string(unit)), std::to_string(unit), {elements});
  return model;
}

TEST_CASE("state on a disk has the bits of state in memory, for every stage and rule") {
  const std::vector<Machine> machines = {cpu_machine(), deferred_machine(WorkOrder::lazy)};
  constexpr std::array precisions = {so::DType::bf16, so::DType::fp32, so::DType::fp16};
  for (int stage = 0; stage <= 3; ++stage) {
    const so::DType precision = precisions.at(static_cast<std::size_t>(stage) % 3);
    const std::vector<Policies> both = {{stage, precision}, {stage, precision, Offload::disk}};
    check_conformance(grouped_script(2, 3), 1 + (stage % 3), both, machines);
  }
  check_conformance(typed_script(2, 3), 2,
                    {{3, so::DType::bf16}, {3, so::DType::bf16, Offload::disk_all}}, machines);
  Script hybrid = standard_script(2, 3);
  hybrid.options.shard_size = 2;
  check_conformance(hybrid, 4,
                    {{3, so::DType::bf16, Offload::none, true, true},
                     {2, so::DType::bf16, Offload::disk, true, true},
                     {3, so::DType::bf16, Offload::disk_all, true, true}},
                    machines);
}

TEST_CASE("and does if a rule has nothing to store there") {
  Script script = standard_script(1, 2);
  script.options.ema = {};
  script.options.groups[""] = {.rule = so::Sgd()};
  check_same_bits(play(script, 2, {3, so::DType::fp32, Offload::disk_all}, cpu_machine()),
                  play(script, 2, {3, so::DType::fp32}, cpu_machine()));
}

TEST_CASE("and does with more records than buffers") {
  Script script = standard_script(1, 2);
  script.model.add_param(script.model.units().front(), "large", {1'100'001});
  const Outcome expected = play(script, 1, {2, so::DType::bf16}, cpu_machine());
  for (const Machine& machine : {cpu_machine(), deferred_machine(WorkOrder::newest_first)})
    check_same_bits(play(script, 1, {2, so::DType::bf16, Offload::disk}, machine), expected);
}

TEST_CASE("a share of the state may stay on the device, with the same bits") {
  for (int turn = 0; const double ratio : {0.0, 0.3, 0.6, 0.9}) {
    Script script = grouped_script(2, 3);
    const int stage = turn++;
    const Outcome expected = play(script, 2, {stage, so::DType::bf16}, cpu_machine());
    script.options.offload_ratio = ratio;
    for (const Offload offload : {Offload::cpu, Offload::disk}) {
      for (const Machine& machine : {cpu_machine(), deferred_machine(WorkOrder::lazy)})
        check_same_bits(play(script, 2, {stage, so::DType::bf16, offload}, machine), expected);
    }
  }
  const so::MemoryPlan mixed = plan({2, so::DType::bf16, Offload::disk}, model_of_size(10, 1024),
                                    {.offload_ratio = 0.75}, 1, {so::DeviceKind::cuda});
  CHECK(mixed.device.moments == 2 * 1024 * 8);
  CHECK(mixed.disk.moments == 8 * 1024 * 8);
  CHECK(mixed.host.gradients == 8 * 1024 * 4);
}

TEST_CASE("a trainer may work on its shards and take norms, wherever they lie") {
  for (const Job& job : {Job{2, {1, so::DType::bf16, Offload::disk}},
                         Job{2,
                             {3, so::DType::bf16, Offload::disk},
                             {.offload_ratio = 0.5},
                             deferred_machine(WorkOrder::lazy)},
                         Job{2,
                             {3, so::DType::bf16, Offload::cpu},
                             {.offload_ratio = 0.1},
                             deferred_machine(WorkOrder::lazy)}}) {
    check_shards(job);
    check_tensor_norms(job);
  }
}

TEST_CASE("the memory for that state is fixed, and its file has no name and is not cached") {
  const Policies policies{2, so::DType::bf16, Offload::disk};
  constexpr std::int64_t unit = 1 << 20;
  const so::MemoryPlan large = plan(policies, model_of_size(1000, unit), {}, 1);
  CHECK(large.disk.state() == 12'000 * unit);
  CHECK(large.host.master + large.host.moments == 0);
  CHECK(large.host.buffers < 10 << 20);

  const ScratchFolder folder;
  const so::Model model = model_of_size(2, unit);
  train({1, policies, {.offload_path = folder / "new"}}, model,
        [&](TestOptimizer& opt, so::Group&) {
          opt.set_all(1);
          opt.contribute(model.params().front(), 1);
          opt.step();
          CHECK(opt.master_weight(model.params().front()).back() < 1);
          CHECK(list_folder(folder / "new") == "");
          const auto files = open_files_in(folder / "new");
          REQUIRE(files.size() == 1);
          CHECK(std::cmp_equal(file_size(files[0]),
                               so::detail::round_up(opt.memory().disk_bytes(), 4096)));
          CHECK(cached_pages(files[0]) == 0);
        });
  CHECK(open_files_in(folder / "new").empty());
}

TEST_CASE("a disk that cannot hold the state is refused at set-up, on all ranks") {
  const ScratchFolder folder;
  check_error<so::FileError>([&] { so::detail::ScratchFile(folder, std::int64_t{1} << 55U); },
                             {folder.string(), "bytes free"});
  write_file(folder / "file", "");
  const TwoUnits m;
  run_ranks(2, [&](so::Group& group) {
    const auto make = [&](Offload offload, const so::Options& options) {
      return so::DynamicOptimizer<>(group, m.model, options, 3, offload);
    };
    const std::string path = folder / (group.rank() == 1 ? "file/below" : ".");
    check_error<so::FileError>([&] { make(Offload::disk, {.offload_path = path}); },
                               {"cannot create", "/file'"});
    check_error([&] { make(Offload::disk, {}); }, {"needs offload_path"});
    check_error([&] { make(Offload::cpu, {.offload_path = folder}); }, {"uses no disk"});
    check_error([&] { make(Offload::none, {.offload_ratio = 0.5}); }, {"needs CpuOffload"});
    check_error([&] { make(Offload::cpu_all, {.offload_ratio = 0.5}); }, {"needs CpuOffload"});
    check_error([&] { make(Offload::cpu, {.offload_ratio = 1.5}); }, {"must be 0 to 1"});
    make(Offload::disk, {.offload_path = folder});
  });
  CHECK(list_folder(folder) == "file");
}

TEST_CASE("an error of the disk names the file, and fails every rank before any saves") {
  const TwoUnits m;
  for (const Machine& machine : {cpu_machine(), deferred_machine(WorkOrder::lazy)}) {
    const ScratchFolder folder;
    std::vector<Values> saved;
    const Job job{
        2, {2, so::DType::bf16, Offload::disk}, {.offload_path = folder / "state"}, machine};
    train(job, m.model, [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(1);
      train_to(opt, 1);
      save(opt, folder / "run");
      const std::vector<Values> state = whole_state(opt);
      if (group.rank() == 0) saved = state;
    });
    const auto run_on = [&](TestOptimizer& opt, so::Group& group) {
      resume(opt, folder / "run");
      CHECK(whole_state(opt) == saved);
      group.barrier();
      if (group.rank() == 0) resize_file(open_files_in(folder / "state").front(), 0);
      group.barrier();
      train_to(opt, 2);
      opt.synchronize();
      save(opt, folder / "run");
    };
    for (int turn = 0; turn < 2; ++turn) {
      check_error<so::Error>([&] { train(job, m.model, run_on); },
                             {"cannot read", "state/shardopt-state-", "the last checkpoint"});
    }
    CHECK(list_folder(folder / "run") == "step-000001");
  }
}

TEST_CASE("checkpoints pass between a disk and memory, and one rank can save both ranks' files") {
  const std::vector<Job> jobs = {{2, {2, so::DType::bf16, Offload::disk}},
                                 {3, {3, so::DType::bf16}},
                                 {1,
                                  {3, so::DType::bf16, Offload::disk_all, false, true},
                                  {},
                                  deferred_machine(WorkOrder::lazy)}};
  for (const Job& saver : jobs) check_resumes(standard_script(2, 3), 2, saver, jobs);

  const ScratchFolder folder;
  std::barrier elsewhere(2);
  train({2,
         {3, so::DType::bf16, Offload::disk},
         {.ema = {.decay = 0.5}},
         deferred_machine(WorkOrder::lazy)},
        model_for_one_rank(), [&](TestOptimizer& opt, so::Group& group) {
          check_acts_alone(opt, group, 1, folder, [&] { elsewhere.arrive_and_wait(); });
        });
}

}  // namespace
}  // namespace test
