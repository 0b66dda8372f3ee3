#include "support/checkpoints.hpp"

namespace test {
namespace {

/// Steps 0 and 1 of a run on 3 ranks, whose files have two chunks each.
struct SavedRun {
  SavedRun() {
    model.add_param(model.add_unit("large"), "large", {300'000});
    model.add_param(model.add_unit("small"), "small", {3, 5}, {.frozen = true});
    train({3, {3}}, model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(1);
      save(opt, run);
      opt.step();
      save(opt, run, {.state = "position"});
    });
  }

  /// `damage` runs for each turn, and gives a part of the message that all ranks must get.
  template <class Damage>
  void check_refused(int turns, const Damage& damage) const {
    std::string expected;
    train({2, {2}}, model, [&](TestOptimizer& opt, so::Group& group) {
      opt.set_all(5);
      const std::vector<Values> before = whole_state(opt);
      for (int turn = 0; turn < turns; ++turn) {
        group.barrier();
        if (group.rank() == 0) expected = damage(turn);
        group.barrier();
        check_error<so::FileError>([&] { resume(opt, run); },
                                   {expected, ".step", "Older steps: 0"});
      }
      CHECK((whole_state(opt) == before));
      CHECK(opt.step_count() == 0);
      CHECK(resume(opt, run, {.step = 0}).has_value());
    });
  }

  so::Model model;
  ScratchFolder run;
  fs::path manifest = run / "step-000001/manifest.json";
  fs::path shard = run / "step-000001/rank-00002.safetensors";
};

std::string flipped(std::string bytes, std::size_t at, unsigned bit) {
  bytes.at(at) = static_cast<char>(static_cast<unsigned char>(bytes.at(at)) ^ (1U << bit));
  return bytes;
}

TEST_CASE("a flipped bit in any byte of the manifest is found") {
  const SavedRun saved;
  const std::string good = read_file(saved.manifest);
  saved.check_refused(static_cast<int>(good.size()), [&](int turn) {
    write_file(saved.manifest,
               flipped(good, static_cast<std::size_t>(turn), static_cast<unsigned>(turn) % 8));
    return saved.manifest.string();
  });
}

TEST_CASE("so is one in a shard's header, data or state") {
  const SavedRun saved;
  const std::string good = read_file(saved.shard);
  const std::array<std::size_t, 7> places = {
      0, 20, 5000, (1U << 20U) - 1, 1U << 20U, good.size() - 9, good.size() - 1};
  saved.check_refused(places.size(), [&](int turn) {
    write_file(saved.shard, flipped(good, places.at(static_cast<std::size_t>(turn)), 0));
    return "rank-00002.safetensors' is damaged";
  });
}

TEST_CASE("a truncated, longer, swapped or missing file is named") {
  for (const bool in_manifest : {false, true}) {
    const SavedRun saved;
    const fs::path& path = in_manifest ? saved.manifest : saved.shard;
    const std::string good = read_file(path);
    const std::array bad = {good.substr(0, good.size() - 1), std::string(), good + " ",
                            read_file(saved.run / "step-000001/rank-00001.safetensors")};
    saved.check_refused(5, [&](int turn) {
      turn < 4 ? write_file(path, bad.at(static_cast<std::size_t>(turn))) : void(fs::remove(path));
      return path.string();
    });
  }
}

TEST_CASE("a manifest with a valid checksum is still checked") {
  const SavedRun saved;
  const std::string good = read_file(saved.manifest);
  const std::vector<std::array<std::string, 3>> edits = {
      {R"("version":3)", R"("version":4)", "format version 4"},
      {R"("rule":0)", R"("rule":1)", "is not listed"},
      {R"("rule":0)", R"("rule":0,"part":1)", "'part'"},
      {R"("rules":)", R"("parts":7,"rules":)", "7 parts"},
      {"[2,99808]", "[1,99808]", "repeat a file"},
      {"rank-00001.safetensors", "../step-000000/rank-00001.safetensors", "not the plain name"},
      {"rank-00001.safetensors", "/etc/hostname", "not the plain name"},
      {"[2,99808]", "[3,99808]", "from 0 to 2"},
      {"[2,99808]", "[2,99807]", "do not make it whole"},
      {"[[0,100096],[1,100096],", "[[0,100097],[1,100095],", "split a block"},
      {"[[0,100096],[1,100096],", "[[0,100352],[1,99840],", "does not hold"},
      {R"("step":1)", R"("step":-1)", "'step' must be a whole number"},
      {R"("step":1)", R"("step":1,"step":1)", "appears twice"},
      {"[3,5]", "[3,5,1,1,1,1,1,1,1]", "more than 8 dimensions"},
      {"[3,5]", "[4294967296,4294967296]", "more than 2^48"},
      {"[3,5]", std::string(100'000, '['), "nested more than 32"}};
  saved.check_refused(static_cast<int>(edits.size()), [&](int turn) {
    const auto& [from, to, message] = edits[static_cast<std::size_t>(turn)];
    write_file(saved.manifest,
               resealed(std::string(good).replace(good.find(from), from.size(), to)));
    return message;
  });
}

TEST_CASE("another model or another rule is an error that says what differs") {
  const SavedRun saved;
  so::Model other;
  other.add_param(other.add_unit("unit"), "small", {5, 3});
  other.add_param(other.units().front(), "new", {1});
  train({}, other, [&](TestOptimizer& opt, so::Group&) {
    check_error<so::FileError>(
        [&] { resume(opt, saved.run); },
        {"'small' has shape [3, 5], but the model's has [5, 3]", "'new' is missing",
         "'large' is not in the model", ".allow_missing"});
  });
  train({2, all_8bit_policies().front()}, saved.model, [&](TestOptimizer& opt, so::Group&) {
    check_error<so::FileError>([&] { resume(opt, saved.run); },
                               {"rule Adam,", "Adam8bit", "load_weights"});
  });
  std::string text = read_file(saved.manifest);
  write_file(saved.manifest, resealed(text.replace(text.find(R"("exp_avg")"), 9, R"("other")")));
  train({}, saved.model, [&](TestOptimizer& opt, so::Group&) {
    check_error<so::FileError>([&] { resume(opt, saved.run); }, {"moments of the rule"});
  });
}

TEST_CASE("a DeepSpeed checkpoint does not pass for an empty run") {
  const ScratchFolder run;
  write_file(run / "zero_to_fp32.py", "");
  train({}, TwoUnits().model, [&](TestOptimizer& opt, so::Group&) {
    check_error<so::FileError>([&] { resume(opt, run); }, {"DeepSpeed", "load_weights"});
  });
}

}  // namespace
}  // namespace test
