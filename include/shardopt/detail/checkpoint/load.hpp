#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/model_match.hpp"
#include "shardopt/detail/checkpoint/weight_files.hpp"
#include "shardopt/detail/checkpoint/weight_names.hpp"
#include "shardopt/detail/porter.hpp"

namespace shardopt::detail::checkpoint {

/// One rank's share of loading pretrained weights. Nothing changes before `load`.
class WeightLoader {
 public:
  /// Throws FileError if the files do not fit the model.
  WeightLoader(const NamedState& state, const Path& path, const LoadOptions& options)
      : state_(state), files_(path) {
    Misfits misfits;
    std::set<const WeightFiles::Entry*> used;
    const std::vector<SavedParam> params = list_params(state.runtime.model());
    for (std::size_t param = 0; param < params.size(); ++param) {
      const std::vector<std::string> names = names_in_file(params[param], options.prefix);
      if (names.empty()) continue;
      for (const std::string& name : names) used.insert(files_.find(name));
      if (choose(param, params[param].shape, names, misfits)) continue;
      result_.missing.push_back(params[param].name);
      if (!options.allow_missing) misfits.add(formatted("'{}' is missing", names.front()));
    }
    for (const auto& [name, entry] : files_.tensors()) {
      if (!used.contains(&entry)) result_.unused.push_back(name);
    }
    // Even where tensors may be missing, loading none at all is a mistake in the names.
    used.erase(nullptr);
    if (used.empty()) misfits.add("no tensor has a name that the model has");
    const std::string hint =
        result_.missing.empty() || result_.unused.empty()
            ? ""
            : formatted(". It has other names, such as '{}': see the option prefix",
                        shortened(result_.unused.front()));
    misfits.throw_if_any(formatted("'{}' does not fit the model{}", path.string(), hint));
  }

  /// Collective.
  LoadedWeights load(const Call& call) {
    std::ranges::sort(sources_, {}, [](const Source& s) {
      return std::tuple(s.entry->file, s.entry->tensor.bytes.begin);
    });
    Porter porter(state_.runtime.backend());
    state_.runtime.channel().failing_together([&] {
      for (const Source& source : sources_) {
        read(source,
             [&](const Values& values) { state_.held.assign(porter, source.param, values, true); });
      }
    });
    publish_weights(state_, call);
    for (const Source& source : sources_) state_.desk.mark_set(source.param);
    return result_;
  }

 private:
  struct Source {
    std::size_t param;
    const WeightFiles::Entry* entry;
  };

  /// False if the files have none of the parameter's names.
  bool choose(std::size_t param, const Shape& shape, const std::vector<std::string>& names,
              Misfits& misfits) {
    const WeightFiles::Entry* previous = nullptr;
    const std::string* chosen = nullptr;
    for (const std::string& name : names) {
      const WeightFiles::Entry* found = files_.find(name);
      if (found == nullptr || std::exchange(previous, found) == found) continue;
      const Source source{param, found};
      const StoredTensor& tensor = found->tensor;
      if (!tensor.has_shape(shape)) {
        misfits.add(formatted("'{}' has shape {}, but the model's has {}", name,
                              shortened(Json(tensor.shape).dump()), to_string(shape)));
      } else if (!dtype_named(tensor.dtype)) {
        misfits.add(
            formatted("'{}' is {}, but must be F32, F16 or BF16", name, shortened(tensor.dtype)));
      } else if (chosen == nullptr) {
        chosen = &name;
        sources_.push_back(source);
      } else if (digest(source) != digest(sources_.back())) {
        misfits.add(formatted("'{}' and '{}' differ, but the model ties them", *chosen, name));
      }
    }
    return previous != nullptr;
  }

  /// Of this rank's values, whatever their type.
  std::uint64_t digest(const Source& source) {
    std::uint64_t sum = 0;
    Converter convert;
    read(source, [&](const Values& values) {
      const Values floats = convert(values, DType::fp32);
      floats.elements.in_chunks(block_elements, [&](Extent block) {
        const std::byte* start =
            floats.data + ((block.begin - floats.elements.begin) * size_of(DType::fp32));
        sum = hash({start, static_cast<std::size_t>(block.size()) * sizeof(float)}, sum);
      });
    });
    return sum;
  }

  /// Only the elements whose master weight this rank holds.
  void read(const Source& source, const std::function<void(const Values&)>& consume) {
    const Extent elements = state_.held.best_copy(source.param, false).elements;
    if (elements.empty()) return;
    const Path& path = files_.files()[source.entry->file];
    if (!open_ || open_->path() != path) open_.emplace(path);
    const StoredTensor& tensor = source.entry->tensor;
    const DType type = *dtype_named(tensor.dtype);
    const std::int64_t width = size_of(type);
    open_->read(Extent{elements.begin * width, elements.end * width}.shifted(tensor.bytes.begin),
                [&](std::int64_t offset, std::span<const std::byte> bytes) {
                  const std::int64_t first = (offset - tensor.bytes.begin) / width;
                  consume({bytes.data(), {first, first + (std::ssize(bytes) / width)}, type});
                });
  }

  const NamedState& state_;
  WeightFiles files_;
  std::optional<TensorFile> open_;
  std::vector<Source> sources_;
  LoadedWeights result_;
};

inline LoadedWeights load_weights(const NamedState& state, const Path& path,
                                  const LoadOptions& options) {
  require_prefix_used("load_weights", list_params(state.runtime.model()), options.prefix);
  const Call call = begin_call(
      state, "load_weights", path,
      formatted(", '{}'{}", options.prefix, options.allow_missing ? ", allow_missing" : ""));
  std::optional<WeightLoader> loader;
  together<FileError>(state.runtime.channel(), call, [&] { loader.emplace(state, path, options); });
  return loader->load(call);
}

}  // namespace shardopt::detail::checkpoint
