#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/loader.hpp"
#include "shardopt/detail/checkpoint/weight_files.hpp"

namespace shardopt::detail::checkpoint {

/// The same on all ranks that load the same tensors into the same parameters.
inline std::uint64_t plan_digest(const WeightFiles& files, const Loader& loader) {
  std::string plan = std::to_string(files.sequence());
  for (const Path& file : files.files()) plan += file.filename();
  for (const std::vector<ModelMatch::Pair>& pairs : loader.match().pairs)
    plan += pairs.empty() ? "\n" : pairs[0].param->name + Json(pairs[0].param->shape).dump();
  return hash(std::as_bytes(std::span(plan)));
}

SHARDOPT_FUNC LoadedWeights load_weights(StateDict& state, const Path& path,
                                         const LoadOptions& options) {
  ProcessGroup& group = state.context.group();
  require_prefix_used("load_weights", list_params(state.context.model), options.prefix);
  const Call call = file_call(
      state, "load_weights", path,
      formatted(", '{}'{}{}", options.prefix, options.allow_missing ? ", allow_missing" : "",
                options.allow_resize ? ", allow_resize" : ""));
  state.context.synchronize(call);
  // It may be the checkpoint that is asked for. If that save failed, a later call will say so.
  await_background(state);
  group.barrier(call);

  std::optional<WeightFiles> files;
  std::optional<Loader> loader;
  together<FileError>(group, call, [&] {
    files.emplace(path, state.parts.own(), state.parts.count());
    loader.emplace(state, files->source(path.string()), MatchOptions{options},
                   formatted("'{}' does not fit the model", path.string()));
  });
  const std::vector<std::uint64_t> plans = group.all_values(call, plan_digest(*files, *loader));
  if (std::ranges::count(plans, plans.front()) != group.size()) {
    fail<FileError>(
        "the ranks would load different tensors from '{}'. It has changed meanwhile, or they see "
        "different files, or their rename differs",
        path.string());
  }
  together<FileError>(group, call, [&] {
    files->file_set().require_unchanged();
    loader->verify(Reader(&files->file_set()));
    loader->require_fit();
  });
  loader->load(call);
  const ModelMatch& match = loader->match();
  LoadedWeights result{match.missing, match.unused, match.resized, loader->missing_buffers};
  std::erase_if(result.unused,
                [&](const auto& name) { return loader->loaded_buffers.contains(name); });
  return result;
}

/// `pieces` keeps those of its arrays.
inline Source source_of(const ImportedState& imported, std::deque<std::vector<Piece>>& pieces) {
  Source source{Source::Kind::imported, imported.origin};
  for (const ImportedParam& given : imported.params) {
    const auto array_of = [&](const ImportedArray& array) {
      std::vector<Piece>& all = pieces.emplace_back();
      std::int64_t end = 0;
      for (const std::span<const std::byte> piece : array.pieces) {
        const std::int64_t begin =
            std::exchange(end, end + (std::ssize(piece) / size_of(array.type)));
        all.push_back({0, {begin, end}, piece.data()});
      }
      if (end != given.shape.elements()) {
        fail<FileError>("in '{}', '{}' has {} elements, but was saved with {}", imported.origin,
                        given.name, given.shape.elements(), end);
      }
      return StoredArray{"", std::string(dtype_name(array.type)), all};
    };
    SourceParam& param = source.params.emplace_back(
        SourceParam{given.name, {}, {given.shape.begin(), given.shape.end()}});
    if (given.weight) param.dtype = param.weight.emplace(array_of(*given.weight)).dtype;
    for (const auto& [name, moment] : given.moments)
      param.moments.push_back({{name}, array_of(moment)});
    param.has_state = !given.moments.empty();
    param.updates = given.updates.value_or(imported.step);
    if (param.updates < 0)
      fail<FileError>("in '{}', '{}' has {} updates", imported.origin, given.name, param.updates);
  }
  return source;
}

SHARDOPT_FUNC void import_state(StateDict& state, const ImportedState& imported,
                                const BufferMap& buffers) {
  require_at_least("import_state: step", static_cast<double>(imported.step), 0);
  const Call call = state.begin("import_state", formatted("step {}", imported.step), 0);
  require_no_gradients(state, call, "import_state");
  std::deque<std::vector<Piece>> pieces;
  std::optional<Loader> loader;
  together<FileError>(state.context.group(), call, [&] {
    Source source = source_of(imported, pieces);
    source.read_buffers = [&](const auto& /*wanted*/) { return buffers; };
    loader.emplace(state, std::move(source),
                   MatchOptions{{.allow_missing = imported.allow_missing}},
                   formatted("'{}' is of another model", imported.origin));
    loader->verify(Reader(nullptr));
    loader->require_fit();
  });
  loader->load(call);
  state.counts.applied = imported.step;
}

}  // namespace shardopt::detail::checkpoint
