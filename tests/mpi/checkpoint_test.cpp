#include "mpi/world.hpp"
#include "support/checkpoints.hpp"

namespace test {
namespace {

/// Rank 0's folder, for all processes.
fs::path shared(const ScratchFolder& own) {
  std::string name = own;
  so::mpi::Group(world()).broadcast(name);
  return name;
}

TEST_CASE("processes save, in the background too, and resume as they or threads do") {
  const Script script = standard_script(2, 5);
  for (const so::mpi::GroupOptions& placement : all_placements()) {
    const ScratchFolder own;
    const fs::path run = shared(own);
    so::mpi::Group group(world(), placement);
    const Policies policies{2, so::DType::fp16};
    auto opt = make_optimizer(policies, group, script.model, script.options);
    play_part(script, *opt, group, 0, 2);
    const std::vector<Values> saved = whole_state(*opt, true);
    save(*opt, run, {.background = placement.shared_windows});
    const Outcome unbroken = play_part(script, *opt, group, 2, 5);
    wait_for_save(*opt);

    opt = make_optimizer(policies, group, script.model, script.options);
    resume(*opt, run);
    check_same_bits(play_part(script, *opt, group, 2, 5), unbroken);
    train({2, {3, so::DType::fp16}, script.options}, script.model,
          [&](TestOptimizer& threaded, so::Group&) {
            resume(threaded, run);
            CHECK((whole_state(threaded, true) == saved));
          });
    group.barrier();
  }
}

TEST_CASE("processes that do not share the folder are told so") {
  const ScratchFolder own;
  const fs::path before = fs::current_path();
  fs::current_path(own);
  so::mpi::Group group(world());
  const auto opt = make_optimizer({2}, group, TwoUnits().model);
  opt->set_all(1);
  check_error<so::FileError>([&] { save(*opt, "run"); }, {"does not see", "share the file system"});
  fs::current_path(before);
}

}  // namespace
}  // namespace test
