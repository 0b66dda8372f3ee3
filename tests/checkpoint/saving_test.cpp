#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "support/checkpoints.hpp"

namespace test {
namespace {

void take_step(TestOptimizer& opt) { train_to(opt, opt.step_count() + 1); }

TEST_CASE("resume takes the newest step, or the one asked for, and nothing from an empty run") {
  const TwoUnits m;
  const ScratchFolder scratch;
  const fs::path run = scratch / "new/run";
  train({}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    CHECK_FALSE(resume(opt, run));
    CHECK_FALSE(resume(opt, scratch));
    opt.set_all(1);
    for (int step = 0; step < 3; ++step) take_step(opt), save(opt, run);
    if (group.rank() == 0) fs::create_directory(run / "step-9-notes");
    CHECK(resume(opt, run, {.step = 1})->step == 1);
    CHECK(resume(opt, run / "step-000002/")->step == 2);
    CHECK(resume(opt, run)->folder == run / "step-000003");
    check_error<so::FileError>([&] { resume(opt, run, {.step = 7}); }, {"step 7", "1, 2, 3"});
  });
}

TEST_CASE("keep removes older steps only, and nothing of the user's") {
  const TwoUnits m;
  for (const bool background : {false, true}) {
    const ScratchFolder run;
    write_file(run / "notes.txt", "mine");
    train({}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(1);
      for (int step = 0; step < 5; ++step)
        take_step(opt), save(opt, run, {.keep = 3, .background = background});
      resume(opt, run, {.step = 4});
      CHECK(list_folder(run) == "notes.txt step-000003 step-000004 step-000005");
      save(opt, run, {.keep = 1, .background = background});
    });
    CHECK(list_folder(run) == "notes.txt step-000004 step-000005");
  }
}

TEST_CASE("saving a step again replaces it, also from another world size") {
  const TwoUnits m;
  const ScratchFolder run;
  for (const int ranks : {3, 1, 2}) {
    train({ranks}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(static_cast<float>(ranks));
      save(opt, run);
      opt.set_all(0);
      resume(opt, run);
      CHECK(opt.weight(m.b) == TwoUnits::all(static_cast<float>(ranks)));
    });
  }
  CHECK(list_folder(run / "step-000000") ==
        "manifest.json rank-00000.2.safetensors rank-00001.2.safetensors");

  TwoUnits other;
  other.model.add_param(other.first, "c", {1});
  train({}, other.model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(1);
    check_error<so::FileError>([&] { save(opt, run); }, {"another model", "folder of its own"});
    take_step(opt);
    check_error<so::FileError>([&] { save(opt, run, {.keep = 1}); }, {"another model"});
  });
}

TEST_CASE(
    "nothing is written into a checkpoint, or into a folder that another job is saving into") {
  const TwoUnits m;
  const ScratchFolder run;
  train({1}, m.model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(1);
    const fs::path saved = save(opt, run);
    check_error<so::FileError>([&] { save(opt, saved); }, {"is one checkpoint"});
    check_error<so::FileError>([&] { resume(opt, saved, {.step = 0}); }, {"is one checkpoint"});
    check_error<so::FileError>([&] { export_weights(opt, saved / "rank-00000.safetensors"); },
                               {"part of the checkpoint"});

    const int other_job = open(run.c_str(), O_RDONLY);
    CHECK(flock(other_job, LOCK_EX | LOCK_NB) == 0);
    check_error<so::FileError>([&] { save(opt, run); }, {"another job"});
    close(other_job);
    CHECK(resume(opt, save(opt, run)));
  });
  CHECK(list_folder(run) == "step-000000");
}

TEST_CASE("a save that cannot be right is refused on all ranks, and training goes on") {
  const TwoUnits m;
  const ScratchFolder run;
  write_file(run / "file", "");
  train({}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    check_error([&] { save(opt, run); }, {"'a' was never set"});
    opt.set_all(1);
    check_error([&] { save(opt, run, {.keep = 0}); }, {"keep is 0"});
    check_error([&] { save(opt, run, {.keep_every = 0}); }, {"keep_every is 0"});
    check_error([&] { save(opt, ""); }, {"path is empty"});
    check_error<so::FileError>([&] { save(opt, run / "file/run"); }, {"cannot create", "/file"});
    const auto lease = opt.forward(m.first);
    check_error([&] { save(opt, run); }, {"lease on 'first'"});
    lease->end();
    if (group.rank() == 1) opt.contribute(m.a, 1);
    check_error([&] { save(opt, run); }, {"rank 1 has gradients"});
    check_error([&] { resume(opt, run); }, {"rank 1 has gradients"});
    CHECK(opt.step().applied);
  });
  CHECK(list_folder(run) == "file");
}

TEST_CASE("ranks that save into different folders each write a whole checkpoint") {
  const TwoUnits m;
  const ScratchFolder runs;
  train({}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(2);
    save(opt, runs / std::to_string(group.rank()));
  });
  for (const char* run : {"0", "1"}) {
    train({}, m.model, [&](TestOptimizer& opt, so::Group&) {
      resume(opt, runs / run);
      CHECK(opt.weight(m.a) == TwoUnits::all(2));
    });
  }
}

TEST_CASE("a trainer that cannot use the saved state refuses it, and nothing is loaded") {
  const TwoUnits m;
  const ScratchFolder run;
  train({}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    save(opt, run, {.state = "old"});
    opt.set_all(2);
    const auto check = [&](const so::Resumed& found) {
      if (group.rank() == 1) throw so::FileError("its state is " + found.state.at(0));
    };
    check_error<so::FileError>([&] { resume(opt, run, {.check = check}); }, {"its state is old"});
    CHECK(opt.weight(m.a) == TwoUnits::all(2));
  });
}

}  // namespace
}  // namespace test
