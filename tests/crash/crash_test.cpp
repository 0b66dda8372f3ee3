// A program of its own, because it replaces the C library's file calls to count, fail and kill
// them.

#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <shardopt/run_ranks.hpp>

#include "shardopt/detail/comm/lost_save.hpp"
#include "support/checkpoints.hpp"

namespace {

enum class Fault : std::uint8_t { none, kill, disk_full, one_error };

struct Disk {
  std::atomic<Fault> fault = Fault::none;
  /// The calls that succeed before the fault.
  std::atomic<int> countdown = 0;
  std::atomic<std::int64_t> bytes_read = 0;
  /// Runs before each read.
  std::function<void()> on_read;
  bool has_links = true;
  std::mutex mutex;
  std::vector<std::string> log;
} disk;

std::string path_of(int descriptor) {
  return std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", descriptor));
}

/// Logs a call that changes the disk, and makes it unless its turn to fail has come.
template <class... Arguments>
ssize_t change(const char* call, const std::string& subject, bool needs_room,
               Arguments... arguments) {
  {
    const std::lock_guard lock(disk.mutex);
    disk.log.push_back(fmt::format("{} {}", call, subject));
  }
  const int left = disk.fault == Fault::none ? 1 : disk.countdown--;
  if (left <= 0 && disk.fault == Fault::kill) raise(SIGKILL);
  if ((left <= 0 && disk.fault == Fault::disk_full && needs_room) ||
      (left == 0 && disk.fault == Fault::one_error)) {
    errno = disk.fault == Fault::disk_full ? ENOSPC : EIO;
    return -1;
  }
  using Result = std::conditional_t<sizeof...(Arguments) == 4, ssize_t, int>;
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, call))(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {
/// Writes at most 4 KiB, as a real one may, so that a fault also falls within a file.
ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return change("pwrite", path_of(file), true, file, data, std::min<size_t>(bytes, 4096), offset);
}
int fsync(int file) { return static_cast<int>(change("fsync", path_of(file), true, file)); }
int rename(const char* from, const char* to) noexcept {
  return static_cast<int>(change("rename", to, true, from, to));
}
int link(const char* from, const char* to) noexcept {
  if (!disk.has_links) return errno = EPERM, -1;
  return static_cast<int>(change("link", to, true, from, to));
}
int mkdir(const char* path, mode_t mode) noexcept {
  return static_cast<int>(change("mkdir", path, true, path, mode));
}
int remove(const char* path) noexcept {
  return static_cast<int>(change("remove", path, false, path));
}
int unlinkat(int folder, const char* path, int flags) noexcept {
  return static_cast<int>(change("unlinkat", path, false, folder, path, flags));
}
ssize_t pread(int file, void* data, size_t bytes, off_t offset) {
  disk.bytes_read += static_cast<std::int64_t>(bytes);
  if (disk.on_read) disk.on_read();
  return pread64(file, data, bytes, offset);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace test {
namespace {

/// A run that has a checkpoint of ones, and then saves twos: as the next step, or over the same.
struct SecondSave {
  SecondSave(bool is_next_step, bool is_in_background)
      : next_step(is_next_step), background(is_in_background) {
    train({3}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(1);
      save(opt, run, {.state = "1"});
    });
  }

  /// The number of ranks that got a FileError.
  [[nodiscard]] int attempt(Fault fault, int countdown) const {
    std::atomic<int> failures = 0;
    disk.countdown = countdown;
    disk.fault = fault;
    train({2, {3}}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(2);
      if (next_step) opt.step();
      try {
        save(opt, run, {.state = "2", .keep = 1, .background = background});
        wait_for_save(opt);
      } catch (const so::FileError&) {
        ++failures;
      }
    });
    disk.fault = Fault::none;
    return failures;
  }

  /// Resumes, checks that all is of one save, and says of which.
  [[nodiscard]] int survivor() const {
    int which = 0;
    train({1}, m.model, [&](TestOptimizer& opt, so::Group&) {
      which = std::stoi(resume(opt, run).value().state.back());
      for (const so::ParamId param : m.model.params())
        CHECK(opt.weight(param) == TwoUnits::all(static_cast<float>(which)));
    });
    return which;
  }

  void check_next_save_tidies() const {
    CHECK(attempt(Fault::none, 0) == 0);
    CHECK(list_folder(run) == (next_step ? "step-000001" : "step-000000"));
    CHECK(std::ranges::count(list_folder(run / list_folder(run)), ' ') == 2);
  }

  TwoUnits m;
  ScratchFolder run;
  bool next_step;
  bool background;
};

/// Calls `faulted(save, countdown)` for each countdown, until it says that the fault came too late.
template <class Faulted>
void at_every_call(const Faulted& faulted) {
  for (const bool next_step : {true, false}) {
    for (const bool background : {false, true}) {
      int countdown = 0;
      std::array<int, 3> survivors{};
      for (;; ++countdown) {
        INFO("next step ", next_step, ", background ", background, ", call ", countdown);
        const SecondSave second(next_step, background);
        if (!faulted(second, countdown)) break;
        ++survivors.at(static_cast<std::size_t>(second.survivor()));
        second.check_next_save_tidies();
      }
      CHECK(survivors[1] > 15);
      CHECK(survivors[2] > 0);
    }
  }
}

TEST_CASE("a save that is killed at any write, sync, rename or removal leaves a whole checkpoint") {
  at_every_call([](const SecondSave& second, int countdown) {
    const pid_t child = fork();
    if (child == 0) _exit(second.attempt(Fault::kill, countdown));
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child);
    CHECK((status == 0 || WTERMSIG(status) == SIGKILL));
    return status != 0;
  });
}

TEST_CASE("so does a full disk or one failed call, and all ranks hear of it or the save is whole") {
  for (const Fault fault : {Fault::disk_full, Fault::one_error}) {
    at_every_call([&](const SecondSave& second, int countdown) {
      const int failures = second.attempt(fault, countdown);
      CHECK((failures == 2 || (failures == 0 && second.survivor() == 2)));
      if (fault == Fault::disk_full && second.survivor() == 1)
        CHECK(list_folder(second.run) == "step-000000");
      return disk.countdown < 0;
    });
  }
}

TEST_CASE("a background save that fails unasked is thrown or else printed, once") {
  const TwoUnits m;
  const ScratchFolder run;
  const auto lose_a_save = [&](so::Group& group) {
    auto opt = make_optimizer({}, group, m.model);
    opt->set_all(1);
    disk.countdown = 3;
    disk.fault = Fault::disk_full;
    save(*opt, run, {.background = true});
    return opt;
  };
  const auto check_printed = [](const std::function<void()>& job) {
    const std::string text = stderr_of(job);
    CHECK(text.starts_with("shardopt: the background save of rank 0 failed: cannot "));
    CHECK(text.find("No space left on device\n") == text.size() - 24);
    CHECK(so::detail::has_lost_save.exchange(false));  // Or this program would end with status 1.
  };
  CHECK(stderr_of([&] {
          check_error<so::GroupError>([&] { run_ranks(1, lose_a_save); },
                                      {"background save", "No space left", "rank-00000"});
        }).empty());
  check_printed([&] {
    so::Group group = so::single_rank_group();
    lose_a_save(group);
  });
  check_printed([&] {
    const auto body = [&](so::Group& group) {
      lose_a_save(group), throw std::range_error("other");
    };
    CHECK_THROWS_AS(run_ranks(1, body), std::range_error);
  });
  check_printed([&] {
    std::unique_ptr<TestOptimizer> survivor;
    run_ranks(1, [&](so::Group& group) { survivor = lose_a_save(group); });
  });
  disk.fault = Fault::none;
}

TEST_CASE(
    "a checkpoint that cannot be removed fails no save, and the trainer can ask what is left") {
  const ScratchFolder run;
  fs::permissions(run, fs::perms::all);
  const bool is_root = geteuid() == 0;
  constexpr uid_t nobody = 65534;
  if (is_root) REQUIRE(setresuid(nobody, nobody, 0) == 0);
  train({}, TwoUnits().model, [&](TestOptimizer& opt, so::Group& group) {
    const auto set_writable = [&](const fs::path& folder, bool writable) {
      if (group.rank() == 0) chmod(folder.c_str(), writable ? 0755 : 0555);
    };
    opt.set_all(1);
    set_writable(save(opt, run), false);
    train_to(opt, 1);
    if (const fs::path saved = save(opt, run, {.keep = 1}); group.rank() == 0) {
      fs::create_directories(saved / "notes/mine");
      set_writable(saved / "notes", false);
    }
    const std::string denied = "': Permission denied";
    const std::string first = "cannot remove '" + (run / "step-000000").string() + denied;
    const std::string second = "cannot remove '" + (run / ".step-000001.partial").string() + denied;
    CHECK(so::removal_errors(opt) == Names{first});
    train_to(opt, 2);
    save(opt, run, {.keep = 1, .background = true});
    CHECK(so::removal_errors(opt) == Names{second, first});

    CHECK(resume(opt, run, {.step = 0}));
    train_to(opt, 1);
    save(opt, run);  // Beside what is left of the first step 1.
    CHECK(so::removal_errors(opt) == Names{second});
    set_writable(run / "step-000000", true);
    set_writable(run / ".step-000001.partial/notes", true);
    train_to(opt, 3);
    save(opt, run, {.keep = 1});
    CHECK(so::removal_errors(opt).empty());
  });
  if (is_root) REQUIRE(setresuid(0, 0, 0) == 0);
  CHECK(list_folder(run) == "step-000003");
}

TEST_CASE("a resume ends whole if its checkpoint is replaced by the next at any of its reads") {
  const TwoUnits m;
  const ScratchFolder both;
  train({3}, m.model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_all(0);
    for (const int step : {1, 2}) {
      train_to(opt, step);
      opt.set_all(static_cast<float>(step));
      save(opt, both, {.state = "position"});
    }
  });
  std::array<int, 3> outcomes{};
  for (std::atomic<int> left = -1, turn = 0; left < 0; ++turn) {
    const ScratchFolder run;
    fs::copy(both / "step-000001", run / "step-000001");
    left = turn.load();
    train({2, {3}}, m.model, [&](TestOptimizer& opt, so::Group& group) {
      if (group.rank() == 0) {
        disk.on_read = [&] {
          if (left-- != 0) return;
          fs::copy(both / "step-000002", run / "step-000002");
          fs::rename(run / "step-000001", run / "gone");
          fs::remove_all(run / "gone");
        };
      }
      const std::int64_t step = resume(opt, run).value().step;
      CHECK(opt.master_weight(m.b) == TwoUnits::all(static_cast<float>(step)));
      if (group.rank() == 0) ++outcomes.at(static_cast<std::size_t>(step));
    });
    disk.on_read = {};
  }
  CHECK(outcomes[1] > 3);
  CHECK(outcomes[2] > 0);
}

TEST_CASE(
    "an export that is killed at any point leaves the old weights or the new, and never both") {
  const TwoUnits m;
  const auto export_all = [&](const fs::path& folder, float value, bool in_shards) {
    train({1}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(value);
      export_weights(opt, folder, {.max_shard_bytes = in_shards ? 1 : 9999});
    });
  };
  for (const auto& [was_in_shards, in_shards, has_links] : {std::array{true, true, true},
                                                            {true, true, false},
                                                            {true, false, true},
                                                            {false, true, true}}) {
    disk.has_links = has_links;
    for (int countdown = 0, status = 1; status != 0; ++countdown) {
      const ScratchFolder folder;
      export_all(folder, 1, was_in_shards);
      const pid_t child = fork();
      if (child == 0) {
        disk.countdown = countdown;
        disk.fault = Fault::kill;
        export_all(folder, 2, in_shards);
        _exit(0);
      }
      REQUIRE(waitpid(child, &status, 0) == child);
      REQUIRE((status == 0 || WTERMSIG(status) == SIGKILL));
      int sets = 0;
      for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
        if (!fs::exists(folder / name)) continue;
        ++sets;
        train({1}, m.model, [&](TestOptimizer& opt, so::Group&) {
          load_weights(opt, folder / name);
          CHECK(opt.weight(m.a) == opt.weight(m.b));
          if (status == 0) CHECK(opt.weight(m.a) == TwoUnits::all(2));
        });
      }
      CHECK((sets > 0 || !has_links));
      export_all(folder, 3, false);
      CHECK(list_folder(folder) == "model.safetensors");
    }
  }
}

// A killed process loses nothing that it wrote. A power cut does, so the order of the syncs
// matters.
TEST_CASE(
    "files and their folder are synced before the rename, and that before anything is removed") {
  const SecondSave second(true, false);
  disk.log.clear();
  CHECK(second.attempt(Fault::none, 0) == 0);
  const auto place = [&](const char* call, const std::string& name) {
    const auto found =
        std::ranges::find(disk.log, fmt::format("{} {}{}", call, second.run.string(), name));
    CHECK(found != disk.log.end());
    return found - disk.log.begin();
  };
  const std::string partial = "/.step-000001.partial";
  for (const char* file :
       {"/rank-00000.safetensors", "/rank-00001.safetensors", "/manifest.json"}) {
    CHECK(place("fsync", partial + file) < place("fsync", partial));
  }
  CHECK(place("fsync", partial) + 1 == place("rename", "/step-000001"));
  CHECK(disk.log.at(static_cast<std::size_t>(place("rename", "/step-000001")) + 1) ==
        "fsync " + second.run.string());
  CHECK(place("rename", "/step-000001") < place("rename", "/.step-000000.partial"));
}

TEST_CASE("each rank reads its own part, once to verify and once to load") {
  so::Model model;
  model.add_param(model.add_unit("unit"), "weight", {8 << 20});
  const ScratchFolder run;
  train({2, {2}}, model, [&](TestOptimizer& opt, so::Group&) {
    opt.initialize(model.params().front(), [](std::int64_t, std::span<float>) {});
    save(opt, run);
    export_weights(opt, run / "model.safetensors");
  });
  disk.bytes_read = 0;
  train({4, {1}}, model, [&](TestOptimizer& opt, so::Group&) { resume(opt, run); });
  // A range ends within a chunk of 1 MiB: 4 ranks each have a header and 3 ranges.
  CHECK(disk.bytes_read >= model.elements() * (4 + (2 * 8)));  // An unset weight is read once.
  CHECK(disk.bytes_read <= (20 * model.elements()) + (2 * 4 * 4 << 20));
  disk.bytes_read = 0;
  train({4, {1}}, model,
        [&](TestOptimizer& opt, so::Group&) { load_weights(opt, run / "model.safetensors"); });
  CHECK(disk.bytes_read < (4 * model.elements()) + 4096);
}

}  // namespace
}  // namespace test
