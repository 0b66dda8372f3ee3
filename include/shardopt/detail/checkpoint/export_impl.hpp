#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/export_files.hpp"
#include "shardopt/detail/engine/whole_reader.hpp"

namespace shardopt::detail::checkpoint {

/// Collective.
inline void require_own_path(const StateDict& state, const Path& path) {
  const Path own = (std::filesystem::absolute(path) / "").lexically_normal();
  std::set<std::string> paths;
  for (int part = 0; part < state.parts.count(); ++part) {
    if (!paths.insert(state.parts.text_of(part, state.context.call("export_weights"), own))
             .second) {
      fail("export_weights: several parts of the model would write '{}'. Give each its own path",
           path.string());
    }
  }
}

/// One rank writes it all, so the ranks need no shared file system.
SHARDOPT_FUNC void export_weights(StateDict& state, const Path& path,
                                  const ExportOptions& options) {
  const RankContext& context = state.context;
  if (options.ema) context.require_ema("export_weights");
  const std::vector<SavedParam> params = list_params(context.model);
  const std::vector<std::size_t> chosen = choose_exported(params, options);
  for (const std::size_t param : chosen) {
    state.require_set("export_weights", context.model.params()[param]);
    if (params[param].slice) {
      fail(
          "export_weights: '{}' is a slice of a tensor. Save a checkpoint, whose slices "
          "`shardopt export` joins",
          params[param].name);
    }
  }
  const Call call = file_call(
      state, "export_weights", path,
      formatted(", '{}'{}{}", options.prefix, options.trainable_only ? ", trainable_only" : "",
                options.ema ? ", ema" : ""));
  const auto read = [&](const WholeReader& reader, const auto& write) {
    for (const std::size_t param : chosen) {
      reader.read(param, &state.slots(param)[options.ema ? Slot::Role::ema : Slot::Role::master],
                  [&](std::int64_t first, std::span<float> values) {
                    write(param, Values::of(first, values));
                  });
    }
  };

  const auto alone = [&](Rendezvous& rendezvous) {
    std::optional<ExportFiles> files;
    when_unlocked(state, rendezvous,
                  [&] { files.emplace(path, params, state.read_buffers(), options); });
    read({state, call, true}, [&](std::size_t param, const Values& values) {
      rendezvous.check();
      files->write(param, values);
    });
    rendezvous.commit();
    files->finish();
  };
  // The parts of a model compare their paths.
  if (state.parts.count() == 1 && Rendezvous::try_alone(context.group(), call, alone)) return;

  const WholeReader reader(state, call, false);
  require_own_path(state, path);
  std::optional<ExportFiles> files;
  together<FileError>(context.group(), call, [&] {
    if (context.rank == 0) files.emplace(path, params, state.read_buffers(), options);
  });
  // It waits for the end, where all ranks can hear of it.
  std::exception_ptr failure;
  read(reader, [&](std::size_t param, const Values& values) {
    try {
      if (files && !failure) files->write(param, values);
    } catch (const FileError&) {
      failure = std::current_exception();
    }
  });
  together<FileError>(context.group(), call, [&] {
    if (failure) std::rethrow_exception(failure);
    if (files) files->finish();
    files.reset();
  });
}

}  // namespace shardopt::detail::checkpoint
