#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/model_match.hpp"
#include "shardopt/detail/checkpoint/weight_files.hpp"
#include "shardopt/detail/checkpoint/weight_names.hpp"
#include "shardopt/detail/device/host_copier.hpp"

namespace shardopt::detail::checkpoint {

/// One rank's share of loading pretrained weights. Call its members in order. No parameter that is
/// set changes before `load`.
class WeightLoader {
 public:
  /// Throws FileError if the files' names and shapes do not fit the model.
  WeightLoader(StateDict& state, const Path& path, const LoadOptions& options)
      : state_(state),
        path_(path),
        options_(options),
        files_(path, state.parts.own(), state.parts.count()),
        copier_(state.context.device()) {
    for (const auto& [name, entry] : files_.tensors()) by_name_.emplace(renamed(name), &entry);
    for (const auto& [name, target] : files_.ties()) {
      const auto found = files_.tensors().find(target);
      if (found != files_.tensors().end() && !files_.tensors().contains(name))
        by_name_.emplace(renamed(name), &found->second);
    }
    Names missing;
    const std::vector<SavedParam> params = list_params(state.context.model);
    for (std::size_t param = 0; param < params.size(); ++param) {
      const std::vector<std::string> names = names_in_file(params[param], options.prefix);
      if (names.empty() || choose(param, params[param], names)) continue;
      result_.missing.push_back(params[param].name);
      missing.insert(names.begin(), names.end());
      if (!options.allow_missing) mismatches_.add(formatted("'{}' is missing", names.front()));
    }
    // Even where tensors may be missing, loading none at all is a mistake in the names.
    if (used_.empty()) mismatches_.add("no tensor has a name that the model has");
    Names unused;
    for (const auto& [name, entry] : by_name_) {
      if (!used_.contains(entry) && !name.empty()) unused.insert(name);
    }
    mismatches_.throw_if_any(formatted("'{}' does not fit the model{}", path.string(),
                                       advise_on_names(missing, unused, options.prefix)));

    const Names loaded_buffers = choose_buffers();
    for (const auto& [name, entry] : files_.tensors()) {
      if (!used_.contains(&entry) && !loaded_buffers.contains(name)) result_.unused.push_back(name);
    }
  }

  /// The same on all ranks that load the same tensors into the same parameters.
  [[nodiscard]] std::uint64_t plan_digest() const {
    std::string plan = std::to_string(files_.sequence());
    for (const Path& file : files_.files()) plan += file.filename();
    for (const Source& source : sources_)
      plan += formatted(" {} {} {}", source.param, source.elements, source.entry->stored_as);
    return hash(std::as_bytes(std::span(plan)));
  }

  /// Once all ranks have opened the files. Reads all, and throws FileError for a bad value. To save
  /// a second pass it fills the parameters that are not set, which stay so until `load`.
  void verify() {
    files_.file_set().require_unchanged();
    Reader reader(files_.file_set());
    WeightCheck check = state_.weight_check();
    for (const Source& source : sources_) {
      want(reader, source, [&](const Values& values) {
        if (const std::string fault = check(source.param, values); !fault.empty())
          fail<FileError>("from '{}', {}", path_.string(), fault);
        if (!state_.is_set(source.param)) state_.assign(copier_, source.param, values);
      });
    }
    reader.load();
  }

  /// Collective.
  LoadedWeights load(const Call& call) {
    state_.context.group().failing_together([&] {
      Reader reader(files_.file_set());
      for (const Source& source : sources_) {
        if (!state_.is_set(source.param)) continue;
        want(reader, source,
             [&](const Values& values) { state_.assign(copier_, source.param, values); });
      }
      reader.load();
      if (const auto module = state_.buffers.lock()) module->write(buffers_);
    });
    state_.publish(call);
    for (const Source& source : sources_) state_.mark_set(source.param);
    return result_;
  }

 private:
  struct Source {
    std::size_t param;
    const WeightFiles::Entry* entry;
    /// Those that both have, from the first on.
    std::int64_t elements;
  };

  [[nodiscard]] std::string renamed(const std::string& name) const {
    return options_.rename ? options_.rename(name) : name;
  }

  /// False if the files have none of the parameter's names.
  bool choose(std::size_t index, const SavedParam& param, const std::vector<std::string>& names) {
    std::set<const WeightFiles::Entry*> seen;
    std::optional<std::pair<std::string, Source>> chosen;
    for (const std::string& name : names) {
      for (auto [each, end] = by_name_.equal_range(name); each != end; ++each) {
        used_.insert(each->second);
        if (!seen.insert(each->second).second || !fits(index, param, name, each->second->tensor))
          continue;
        const Source source{
            index, each->second,
            std::min(param.shape.elements(), Shape(each->second->tensor.shape).elements())};
        if (!chosen) {
          chosen.emplace(name, sources_.emplace_back(source));
          if (!source.entry->tensor.has_shape(param.shape)) result_.resized.push_back(param.name);
        } else if (digest(source) != digest(chosen->second)) {
          mismatches_.add(chosen->first == name
                              ? formatted("rename gives two different tensors the name '{}'", name)
                              : formatted("'{}' and '{}' differ, but the model ties them",
                                          chosen->first, name));
        }
      }
    }
    return !seen.empty();
  }

  /// Notes why not.
  bool fits(std::size_t index, const SavedParam& param, const std::string& name,
            const StoredTensor& tensor) {
    const Shape& shape = param.shape;
    const bool has_same_rows = shape.size() > 0 && tensor.shape.size() == shape.size() &&
                               std::equal(shape.begin() + 1, shape.end(), tensor.shape.begin() + 1);
    if (!tensor.has_shape(shape) && !(has_same_rows && options_.allow_resize)) {
      mismatches_.add(formatted("'{}' has shape {}, but the model's has {}{}", name,
                                shortened(Json(tensor.shape).dump()), to_string(shape),
                                has_same_rows ? ". See the option allow_resize" : ""));
    } else if (param.is_integer() && tensor.dtype != dtype_name(*param.type)) {
      mismatches_.add(formatted("'{}' is {}, but must be {}", name, shortened(tensor.dtype),
                                dtype_name(*param.type)));
    } else if (!param.is_integer() && !is_weight_float(tensor.dtype)) {
      mismatches_.add(
          formatted("'{}' is {}, but must be F32, F16 or BF16", name, shortened(tensor.dtype)));
    } else if (has_same_rows && tensor.shape[0] < shape[0] && !state_.is_set(index)) {
      mismatches_.add(formatted(
          "'{}' has only {} of the model's {} rows, and the others were never set. Call set_weight "
          "or initialize on it first",
          name, tensor.shape[0], shape[0]));
    } else {
      return true;
    }
    return false;
  }

  /// Returns their names in the files. A buffer that does not fit is no error, because many are not
  /// stored, or are tables for another length of input.
  Names choose_buffers() {
    const BufferMap own = state_.read_buffers();
    if (own.empty()) return {};
    const auto in_model = [&](const std::string& name) { return options_.prefix + renamed(name); };
    Names loaded;
    for (auto& [name, buffer] : files_.read_buffers(
             [&](const std::string& each) { return own.contains(in_model(each)); })) {
      const auto found = own.find(in_model(name));
      if (found == own.end() || found->second.shape != buffer.shape) continue;
      if (buffers_.emplace(found->first, std::move(buffer)).second) loaded.insert(name);
    }
    for (const auto& [name, buffer] : own) {
      if (name.starts_with(options_.prefix) && !buffers_.contains(name))
        result_.missing_buffers.push_back(name);
    }
    return loaded;
  }

  /// Of this rank's values, whatever their type and in whatever parts they come.
  std::uint64_t digest(const Source& source) {
    std::uint64_t sum = 0;
    Converter convert;
    Reader reader(files_.file_set());
    want(reader, source, [&](const Values& values) {
      const std::byte* floats = convert(values, DType::fp32).data;
      for (std::int64_t i = 0; i < values.elements.size(); ++i)
        sum += hash({floats + (4 * i), 4}, static_cast<std::uint64_t>(values.elements.begin + i));
    });
    reader.load();
    return sum;
  }

  /// Only the elements whose master weight this rank holds.
  void want(Reader& reader, const Source& source, const Reader::Consumer& consume) const {
    reader.want_values(source.entry->array(),
                       state_.elements(source.param).within({0, source.elements}), consume);
  }

  StateDict& state_;
  const Path& path_;
  const LoadOptions& options_;
  WeightFiles files_;
  HostCopier copier_;
  /// By the name that `rename` gives.
  std::multimap<std::string, const WeightFiles::Entry*> by_name_;
  std::set<const WeightFiles::Entry*> used_;
  Mismatches mismatches_;
  std::vector<Source> sources_;
  BufferMap buffers_;
  LoadedWeights result_;
};

SHARDOPT_FUNC LoadedWeights load_weights(StateDict& state, const Path& path,
                                         const LoadOptions& options) {
  ProcessGroup& group = state.context.group();
  require_prefix_used("load_weights", list_params(state.context.model), options.prefix);
  const Call call = begin_call(
      state, "load_weights", path,
      formatted(", '{}'{}{}", options.prefix, options.allow_missing ? ", allow_missing" : "",
                options.allow_resize ? ", allow_resize" : ""));
  // It may be the checkpoint that is asked for. If that save failed, a later call will say so.
  if (state.background_save.valid()) state.background_save.wait();
  group.barrier(call);

  std::optional<WeightLoader> loader;
  together<FileError>(group, call, [&] { loader.emplace(state, path, options); });
  const std::vector<std::uint64_t> plans = group.all_values(call, loader->plan_digest());
  if (std::ranges::count(plans, plans.front()) != group.size()) {
    fail<FileError>(
        "the ranks would load different tensors from '{}'. It has changed meanwhile, or they see "
        "different files, or their rename differs",
        path.string());
  }
  together<FileError>(group, call, [&] { loader->verify(); });
  return loader->load(call);
}

}  // namespace shardopt::detail::checkpoint
