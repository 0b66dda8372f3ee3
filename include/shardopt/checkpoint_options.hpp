#pragma once

// The arguments and results of the functions in <shardopt/checkpoint.hpp>.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "shardopt/numbers.hpp"

namespace shardopt {

struct SaveOptions {
  /// This rank's own bytes, such as its data loader's position. Up to 1 GiB, of any content.
  std::string state{};
  /// Once the new checkpoint is complete, removes all but this many of those up to its step.
  std::optional<std::int64_t> keep{};
  /// Returns once the rank's shard has been copied to host memory, and writes it on a thread.
  bool background = false;
  /// False leaves frozen weights out. The trainer then sets them itself when it resumes.
  bool frozen = true;
};

struct ResumeOptions {
  /// Default: the newest.
  std::optional<std::int64_t> step{};
};

/// The same on all ranks.
struct Resumed {
  /// The optimizer's `step_count()`. It leaves out skipped steps, so keep a loop counter in
  /// `state`.
  std::int64_t step = 0;
  std::filesystem::path folder{};
  /// Each saving rank's `SaveOptions::state`. Its size is the world size that saved.
  std::vector<std::string> state{};
  /// The frozen parameters that were not saved. They are as they were.
  std::vector<std::string> left_out{};
};

struct LoadOptions {
  /// Loads only the parameters whose names start with this. The file's names lack it.
  std::string prefix{};
  /// Leaves a parameter that the file lacks as it is, instead of throwing.
  bool allow_missing = false;
};

/// The same on all ranks.
struct LoadedWeights {
  /// The model's names that the file lacks.
  std::vector<std::string> missing{};
  /// The file's names that the model lacks.
  std::vector<std::string> unused{};
};

struct ExportOptions {
  /// Exports only the parameters whose names start with this, and takes it off their names.
  std::string prefix{};
  bool trainable_only = false;
  DType dtype = DType::fp32;
  /// Exports the moving average instead of the master weights.
  bool ema = false;
};

}  // namespace shardopt
