#include "support/checkpoints.hpp"
#include "support/little_job.hpp"

namespace test {
namespace {

/// Runs `job` once for each allocation that it makes under the shortage, which fails that one. Each
/// run must end in an error about memory, and leak nothing. Returns the number of runs.
std::int64_t fail_each_allocation(Shortage kind, const std::function<void(Shortage&)>& job) {
  for (std::int64_t point = 0;; ++point) {
    Shortage shortage = kind;
    shortage.after = point;
    const std::int64_t before = live_allocations;
    bool threw = true;
    try {
      job(shortage);
      threw = false;
    } catch (const so::GroupError& error) {
      const std::string cause = error.what();
      CHECK_MESSAGE(
          (cause.ends_with("ran out of heap memory") || cause.ends_with("std::bad_alloc")), cause);
    } catch (const so::MemoryError&) {  // NOLINT(bugprone-empty-catch): noted in `threw`
    } catch (const std::bad_alloc&) {   // NOLINT(bugprone-empty-catch)
    }
    const std::int64_t leaked = live_allocations - before;
    CAPTURE(point);
    CHECK(leaked == 0);
    CHECK(threw == shortage.has_struck);
    if (!shortage.has_struck) return point;
  }
}

TEST_CASE_TEMPLATE("whichever allocation of set-up fails, no rank hangs and nothing leaks", Stage,
                   so::Stage1, so::Stage3) {
  const TwoUnits m;
  for (const int victim : {0, 2}) {
    for (const bool lasting : {false, true}) {
      const auto points = fail_each_allocation({.lasting = lasting}, [&](Shortage& shortage) {
        // Rank 0 runs on this thread, which also starts the others.
        const UnderShortage starting(victim == 0 ? &shortage : nullptr);
        run_ranks(3, [&](so::Group& group) {
          const UnderShortage own(group.rank() == victim ? &shortage : nullptr);
          so::Optimizer<Stage, so::Bf16> opt(group, m.model, little_options(3));
          set_zeros(opt, m);
          take_little_step(opt);
        });
      });
      CHECK(points > 100);
    }
  }
}

TEST_CASE("after such a failure, a second try works on all ranks or names the cause on all") {
  const TwoUnits m;
  int recoveries = 0;
  Shortage shortage{.has_struck = true};
  for (std::int64_t point = 0; shortage.has_struck; ++point) {
    shortage = {.after = point};
    std::atomic<int> retried = 0;
    std::atomic<int> trained = 0;
    std::atomic<int> told = 0;
    run_ranks(3, [&](so::Group& group) {
      try {
        const UnderShortage own(group.rank() == 1 ? &shortage : nullptr);
        const so::Optimizer<so::Stage3> first(group, m.model, little_options(1));
      } catch (const so::Error&) {
        ++retried;
      }
      try {
        so::Optimizer<so::Stage3> opt(group, m.model, little_options(1));
        set_zeros(opt, m);
        if (take_little_step(opt).grad_norm == std::sqrt(2.0 * TwoUnits::size) / 64) ++trained;
      } catch (const so::GroupError& error) {
        if (std::string_view(error.what()).starts_with("rank 1 ")) ++told;
      }
    });
    CAPTURE(point);
    CHECK(retried == (shortage.has_struck ? 3 : 0));
    CHECK((trained == 3 || told == 3));
    if (retried == 3 && trained == 3) ++recoveries;
  }
  CHECK(recoveries == 4);  // The four arenas.
}

TEST_CASE("a buffer that a file or a whole copy cannot have is an error, and harms no checkpoint") {
  so::Model model;
  const so::ParamId param = model.add_param(model.add_unit("unit"), "large", {100'000});
  const Job job{2, {3, so::DType::bf16}};
  const ScratchFolder run;
  train(job, model, [&](TestOptimizer& opt, so::Group&) { opt.set_all(2), save(opt, run); });
  for (const int victim : {0, 1}) {
    const auto points = fail_each_allocation({.least_bytes = 64 << 10}, [&](Shortage& shortage) {
      train(job, model, [&](TestOptimizer& opt, so::Group& group) {
        const UnderShortage own(group.rank() == victim ? &shortage : nullptr);
        resume(opt, run);
        CHECK(opt.master_weight(param).back() == 2);
        save(opt, run);
        export_weights(opt, run / "model.safetensors");
        load_weights(opt, run / "model.safetensors");
        opt.snapshot(victim);
      });
    });
    CHECK(points > 10);
  }
}

}  // namespace
}  // namespace test
