#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/export_file.hpp"

namespace shardopt::detail::checkpoint {

/// Rank 0 writes it all, so the ranks need no shared file system.
inline void export_weights(const NamedState& state, const Path& path,
                           const ExportOptions& options) {
  const Runtime& runtime = state.runtime;
  if (options.ema) runtime.blueprint().require_ema("export_weights");
  const std::vector<SavedParam> params = list_params(runtime.model());
  const std::vector<std::size_t> chosen = choose_exported(params, options);
  for (const std::size_t param : chosen)
    state.desk.require_set("export_weights", runtime.model().params()[param]);
  const Call call = begin_call(
      state, "export_weights", path,
      formatted(", '{}'{}{}", options.prefix, options.trainable_only ? ", trainable_only" : "",
                options.ema ? ", ema" : ""));

  std::optional<ExportFile> file;
  const auto on_rank_0 = [&](const auto& work) {
    together<FileError>(runtime.channel(), call, [&] {
      if (runtime.rank() == 0) work();
    });
  };
  on_rank_0([&] { file.emplace(path, params, options); });
  for (const std::size_t param : chosen) {
    std::exception_ptr
        failure;  // It waits for the end of the tensor, where all ranks can hear of it.
    state.held.collect(call, param, state.held.reader_of(state.held.best_copy(param, options.ema)),
                       [&](std::int64_t first, std::span<float> values) {
                         try {
                           if (file && !failure) file->write(param, Values::of(first, values));
                         } catch (const FileError&) {
                           failure = std::current_exception();
                         }
                       });
    on_rank_0([&] {
      if (failure) std::rethrow_exception(failure);
    });
  }
  on_rank_0([&] { file->finish(); });
}

}  // namespace shardopt::detail::checkpoint
