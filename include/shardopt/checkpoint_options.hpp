#pragma once

// The arguments and results of the functions in <shardopt/checkpoint.hpp>.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardopt/numbers.hpp"
#include "shardopt/shape.hpp"

namespace shardopt {

struct SaveOptions {
  /// This rank's own bytes, such as its data loader's position. Up to 1 GiB, of any content.
  std::string state{};
  /// Once the new checkpoint is complete, removes each of a step up to its own that this many have
  /// followed. Abandoned and damaged ones do not count among those.
  std::optional<std::int64_t> keep{};
  /// Returns once the rank's shard has been copied to host memory, and writes it on a thread. A
  /// rank that saves alone has no room for such a copy of all, and returns once it has written
  /// them.
  bool background = false;
  /// False leaves frozen weights out. The trainer then sets them itself when it resumes.
  bool frozen = true;
  /// `keep` never removes a step that is a multiple of this.
  std::optional<std::int64_t> keep_every{};
  /// More of this rank's own bytes, of any size, in host or device memory. They are borrowed for
  /// the call. `resume` verifies them, and leaves the reading to `read_saved_array`.
  std::map<std::string, std::span<const std::byte>> arrays{};
  /// Saves the last finished step even if there are gradients since, which stay as they are. A
  /// resumed run lacks them.
  bool allow_gradients = false;
};

struct CheckpointInfo {
  std::int64_t step = 0;
  std::filesystem::path folder{};
  /// The run has since gone back to an earlier checkpoint, and saved from there.
  bool abandoned = false;
};

struct Resumed;

struct ResumeOptions {
  /// Default: the one that was saved last.
  std::optional<std::int64_t> step{};
  /// Passes over damaged checkpoints to the ones that they came from. It is still an error if none
  /// is whole.
  bool fall_back = false;
  /// Parameters that the checkpoint lacks stay as they are set, with fresh moments, and those that
  /// the model lacks are not loaded.
  bool allow_missing = false;
  /// Parameters to treat in that way although the checkpoint has their names, such as a new head.
  std::vector<std::string> skip{};
  /// Sees the result before anything changes, to find out whether the trainer can use its `state`.
  /// If it throws FileError on any rank, all throw that.
  std::function<void(const Resumed&)> check{};
};

/// The same on all ranks of the optimizer's group.
struct Resumed {
  /// The optimizer's `step_count()`. It leaves out skipped steps, so keep a loop counter in
  /// `state`.
  std::int64_t step = 0;
  std::filesystem::path folder{};
  /// Each saving rank's `SaveOptions::state`. Its size is the world size that saved.
  std::vector<std::string> state{};
  /// The frozen parameters that were not saved. They are as they were.
  std::vector<std::string> left_out{};
  /// The checkpoints that `fall_back` passed over, newest first.
  std::vector<std::filesystem::path> damaged{};
  /// The model's names that were not loaded, by `allow_missing` or `skip`.
  std::vector<std::string> missing{};
  /// The checkpoint's names that were not loaded, for the same reasons.
  std::vector<std::string> unused{};
  /// How many parts the model had. If it has as many now, `state` is that of this part's ranks.
  /// Otherwise it is that of all parts, one after the other.
  int parts = 1;
};

struct LoadOptions {
  /// Loads only the parameters whose names start with this. The file's names lack it.
  std::string prefix{};
  /// Leaves a parameter that the file lacks as it is, instead of throwing. So too a buffer that it
  /// has in another shape.
  bool allow_missing = false;
  /// From a name in the file to the model's, less `prefix`. An empty result leaves the tensor
  /// unused. It must give the same names on all ranks.
  std::function<std::string(const std::string& name)> rename{};
  /// Of a tensor that differs only in its number of rows, loads the rows that both have. The
  /// parameter's other rows stay as they are, so it must have been set.
  bool allow_resize = false;
};

/// The same on all ranks.
struct LoadedWeights {
  /// The model's names that the file lacks.
  std::vector<std::string> missing{};
  /// The file's names that the model lacks.
  std::vector<std::string> unused{};
  /// The parameters that have more or fewer rows than in the file.
  std::vector<std::string> resized{};
  /// A module's buffers that the file lacks, or has in another shape. They are as they were.
  std::vector<std::string> missing_buffers{};
};

/// A tensor's elements in host memory, in consecutive pieces. They are borrowed for the call, and a
/// rank reads only its own share, so they may be a file that is mapped.
struct ImportedArray {
  DType type = DType::fp32;
  std::vector<std::span<const std::byte>> pieces{};
};

struct ImportedParam {
  std::string name;
  Shape shape{};
  /// With none, the weight stays as it is.
  std::optional<ImportedArray> weight{};
  /// All of its rule's, by name. With none, they start afresh.
  std::map<std::string, ImportedArray> moments{};
  /// Default: the steps of the whole state.
  std::optional<std::int64_t> updates{};
};

/// Another optimizer's state.
struct ImportedState {
  /// For messages, such as its path.
  std::string origin;
  std::vector<ImportedParam> params{};
  std::int64_t step = 0;
  /// As in ResumeOptions. Frozen parameters may be missing anyway.
  bool allow_missing = false;
};

struct ExportOptions {
  /// Exports only the parameters whose names start with this, and takes it off their names.
  std::string prefix{};
  /// Leaves out frozen parameters, and a module's buffers.
  bool trainable_only = false;
  /// Integer weights keep their own.
  DType dtype = DType::fp32;
  /// Exports the moving average instead of the master weights.
  bool ema = false;
  /// Splits a larger export into files of at most this many bytes of tensors, and an index, as
  /// Hugging Face names them. A larger tensor has a file to itself.
  std::optional<std::int64_t> max_shard_bytes{};
};

}  // namespace shardopt
