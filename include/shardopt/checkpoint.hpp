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

#include "shardopt/checkpoint_options.hpp"  // IWYU pragma: export
#include "shardopt/detail/checkpoint/export.hpp"
#include "shardopt/detail/checkpoint/load.hpp"
#include "shardopt/detail/checkpoint/resume.hpp"
#include "shardopt/detail/checkpoint/save.hpp"

namespace shardopt {

/// Writes all that training needs to go on into a new subfolder of `dir`, which it returns. All
/// ranks must see `dir`. Call it between steps. It first waits for a background save.
template <detail::HasNamedState Optimizer>
std::filesystem::path save(Optimizer& optimizer, const std::filesystem::path& dir,
                           const SaveOptions& options = {}) {
  return detail::checkpoint::guarded(detail::checkpoint::save, optimizer.named_state(), dir,
                                     options);
}

/// Returns once the background save, if there is one, is complete. Throws if it failed.
template <detail::HasNamedState Optimizer>
void wait_for_save(Optimizer& optimizer) {
  detail::checkpoint::guarded(detail::checkpoint::wait_for_save, optimizer.named_state());
}

/// Loads the newest checkpoint in `dir`, whatever world size and policies saved it. `dir` may also
/// be one checkpoint's own folder. Empty if there is none; a damaged one is an error.
template <detail::HasNamedState Optimizer>
std::optional<Resumed> resume(Optimizer& optimizer, const std::filesystem::path& dir,
                              const ResumeOptions& options = {}) {
  return detail::checkpoint::guarded(detail::checkpoint::resume, optimizer.named_state(), dir,
                                     options);
}

/// As `set_weight` for every parameter, from a safetensors file, an index of several, or their
/// folder. Each rank reads its own part, so all must see `path`. Only a read that fails after all
/// headers have passed leaves weights partly loaded, and that fails the group.
template <detail::HasNamedState Optimizer>
LoadedWeights load_weights(Optimizer& optimizer, const std::filesystem::path& path,
                           const LoadOptions& options = {}) {
  return detail::checkpoint::guarded(detail::checkpoint::load_weights, optimizer.named_state(),
                                     path, options);
}

/// Local, and reads only headers. The F32, F16 and BF16 tensors that are stored, by
/// name, so a tied weight is there once. Throws FileError.
inline std::map<std::string, Shape> list_weights(const std::filesystem::path& path) {
  return detail::checkpoint::WeightFiles(path).shapes();
}

/// Writes the whole master weights to one safetensors file, through rank 0.
template <detail::HasNamedState Optimizer>
void export_weights(Optimizer& optimizer, const std::filesystem::path& path,
                    const ExportOptions& options = {}) {
  detail::checkpoint::guarded(detail::checkpoint::export_weights, optimizer.named_state(), path,
                              options);
}

}  // namespace shardopt
