#include <shardopt/checkpoint.hpp>

#include "support/files.hpp"
#include "support/little_job.hpp"

namespace test {
namespace {

TEST_CASE_TEMPLATE("memory stays flat over 100,000 steps with saves", Stage, so::Stage1,
                   so::Stage3) {
  // Or a save's thread may get a new arena, which keeps what it frees.
  mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe)
  const TwoUnits m;
  const ScratchFolder run;
  run_ranks(2, [&](so::Group& group) {
    check_long_run<Stage>(group, m, [&](auto& opt) {
      so::save(opt, run, {.keep = 2, .background = true});
      so::resume(opt, run);
    });
  });
}

}  // namespace
}  // namespace test
