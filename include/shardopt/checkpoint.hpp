#pragma once

// Checkpoints, and pretrained weights in and out. Link shardopt::checkpoint.
//
// Unless marked, the functions are collective, take the same path on every rank, and need all
// leases ended. They throw FileError on all ranks alike, and the optimizer is then as it was. As
// its own members do, they also throw UsageError, GroupError and MemoryError. They keep no
// argument.

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardopt/checkpoint_options.hpp"  // IWYU pragma: export
#include "shardopt/detail/engine/buffers.hpp"
#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/shape.hpp"

namespace shardopt {

namespace detail::checkpoint {

std::filesystem::path save(StateDict& state, const std::filesystem::path& run,
                           const SaveOptions& options);
void wait_for_save(StateDict& state);
std::vector<std::string> removal_errors(StateDict& state);
std::optional<Resumed> resume(StateDict& state, const std::filesystem::path& dir,
                              const ResumeOptions& options);
LoadedWeights load_weights(StateDict& state, const std::filesystem::path& path,
                           const LoadOptions& options);
void import_state(StateDict& state, const ImportedState& imported, const BufferMap& buffers);
void export_weights(StateDict& state, const std::filesystem::path& path,
                    const ExportOptions& options);

/// Runs one of those, each of which is made of several collectives.
template <class Function, class... Args>
auto guarded(Function& function, const Engine& engine, const Args&... args) {
  return engine.group().guarding_heap([&] { return function(engine.state_dict(), args...); });
}

}  // namespace detail::checkpoint

/// Alone or collective. Writes all that training needs to go on into a new subfolder of `dir`,
/// which it returns. The `state` of a rank that saves alone stands for all. All ranks must see
/// `dir`. Call it between steps. It first waits for a background save. It refuses a folder that
/// another model or another live job saves into.
template <detail::HasEngine Optimizer>
std::filesystem::path save(Optimizer& optimizer, const std::filesystem::path& dir,
                           const SaveOptions& options = {}) {
  return detail::checkpoint::guarded(detail::checkpoint::save, *optimizer.untyped_engine(), dir,
                                     options);
}

/// Returns once the background save is complete. Throws if it failed. Local if there is none.
template <detail::HasEngine Optimizer>
void wait_for_save(Optimizer& optimizer) {
  detail::checkpoint::guarded(detail::checkpoint::wait_for_save, *optimizer.untyped_engine());
}

/// As `wait_for_save`, and then gives a message for each old checkpoint or file that the last save
/// could not remove. Those do not fail a save, and the next one tries again.
template <detail::HasEngine Optimizer>
std::vector<std::string> removal_errors(Optimizer& optimizer) {
  return detail::checkpoint::guarded(detail::checkpoint::removal_errors,
                                     *optimizer.untyped_engine());
}

/// Local. The checkpoints of a run's folder in the order that they were saved, so that `resume`
/// takes the last. It does not verify them. Empty for a new folder. Throws FileError.
SHARDOPT_STD_LAYOUT std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& dir);

/// Loads the checkpoint that was saved last in `dir`, whatever world size and policies saved it.
/// `dir` may also be one checkpoint's own folder. Empty for a run's folder that is new or empty.
template <detail::HasEngine Optimizer>
std::optional<Resumed> resume(Optimizer& optimizer, const std::filesystem::path& dir,
                              const ResumeOptions& options = {}) {
  return detail::checkpoint::guarded(detail::checkpoint::resume, *optimizer.untyped_engine(), dir,
                                     options);
}

/// Local. One of the `SaveOptions::arrays` that a rank saved into `Resumed::folder`. With model
/// parallelism the ranks count part by part. Throws FileError.
SHARDOPT_STD_LAYOUT std::string read_saved_array(const std::filesystem::path& folder, int rank,
                                                 const std::string& name);

/// As `set_weight` for every parameter, from a safetensors file, an index of several, their folder,
/// or what `resume` takes. A module's buffers are loaded too. Each rank reads its own part, so all
/// must see `path`. Only a read that fails after it has succeeded once leaves weights partly
/// loaded, and that fails the group.
template <detail::HasEngine Optimizer>
LoadedWeights load_weights(Optimizer& optimizer, const std::filesystem::path& path,
                           const LoadOptions& options = {}) {
  return detail::checkpoint::guarded(detail::checkpoint::load_weights, *optimizer.untyped_engine(),
                                     path, options);
}

/// As `resume`, from another optimizer's weights, moments and counts. All ranks give all of them.
template <detail::HasEngine Optimizer>
void import_state(Optimizer& optimizer, const ImportedState& imported) {
  detail::checkpoint::guarded(detail::checkpoint::import_state, *optimizer.untyped_engine(),
                              imported, detail::BufferMap());
}

/// Local, and reads only headers. The F32, F16 and BF16 tensors that are stored, by
/// name, so a tied weight is there once. Throws FileError.
SHARDOPT_STD_LAYOUT std::map<std::string, Shape> list_weights(const std::filesystem::path& path);

/// Alone or collective. Writes the whole master weights, through rank 0 or the rank that is alone,
/// and that rank's buffers. `path` is a safetensors
/// file, an index, or a folder for model.safetensors. It replaces the file, or the index and its
/// shards, that had this name.
template <detail::HasEngine Optimizer>
void export_weights(Optimizer& optimizer, const std::filesystem::path& path,
                    const ExportOptions& options = {}) {
  detail::checkpoint::guarded(detail::checkpoint::export_weights, *optimizer.untyped_engine(), path,
                              options);
}

}  // namespace shardopt

#ifndef SHARDOPT_COMPILED_CHECKPOINT
#include "shardopt/detail/checkpoint/checkpoint_impl.hpp"
#endif
