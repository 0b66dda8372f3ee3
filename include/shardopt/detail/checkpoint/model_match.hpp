#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/checkpoint/source.hpp"
#include "shardopt/detail/checkpoint/weight_names.hpp"

namespace shardopt::detail::checkpoint {

/// Collects all that does not fit, so that one error can list it.
class Mismatches {
 public:
  void add(std::string mismatch) { all_.push_back(std::move(mismatch)); }

  void throw_if_any(std::string_view headline) const {
    if (all_.empty()) return;
    constexpr std::size_t most = 20;
    std::string text(headline);
    for (std::size_t i = 0; i < std::min(most, all_.size()); ++i) text += "\n  " + all_[i];
    if (all_.size() > most) text += formatted("\n  and {} more", all_.size() - most);
    throw FileError(text);
  }

 private:
  std::vector<std::string> all_;
};

struct MatchOptions : LoadOptions {
  /// As in ResumeOptions.
  std::vector<std::string> skip{};

  [[nodiscard]] std::string renamed(const std::string& name) const {
    return rename ? rename(name) : name;
  }
};

/// Pairs a model's parameters with a source's, by their names or the other names of a tied weight.
/// Their order, and what is frozen, may differ.
class ModelMatch {
 public:
  struct Pair {
    /// In the source, after `rename`.
    std::string name;
    const SourceParam* param;
  };

  ModelMatch(const std::vector<SavedParam>& wanted, const Source& source,
             const MatchOptions& options)
      : source_(source), options_(options) {
    for (const SourceParam& param : source.params)
      by_name_.emplace(options.renamed(param.name), &param);
    for (const SourceParam& param : source.params) {
      for (const std::string& alias : param.aliases) {
        const std::string name = options.renamed(alias);
        if (!by_name_.contains(name)) by_name_.emplace(name, &param);
      }
    }
    for (const SavedParam& param : wanted) pairs.push_back(find(param));
    for (const SourceParam& param : source.params) {
      if (!loaded_.contains(&param)) unused.push_back(param.name);
      if (named_.contains(&param)) continue;
      if (const std::string name = options.renamed(param.name); !name.empty()) spare_.insert(name);
      if (source.kind != Source::Kind::weights && !options.allow_missing)
        mismatches.add(formatted("'{}' is not in the model", shortened(param.name)));
    }
    // Even where tensors may be missing, loading none at all is a mistake in the names.
    if (loaded_.empty() && (!source.params.empty() || source.kind == Source::Kind::weights))
      mismatches.add("no tensor has a name that the model has");
  }

  /// By parameter of the model. There are several if the source has a tied weight twice.
  std::vector<std::vector<Pair>> pairs;
  // The model's names, and the source's.
  std::vector<std::string> missing;
  std::vector<std::string> resized;
  std::vector<std::string> unused;
  Mismatches mismatches;

  [[nodiscard]] std::string advice() const {
    return advise_on_names(lacking_, spare_, options_.prefix);
  }

 private:
  std::vector<Pair> find(const SavedParam& param) {
    const std::vector<std::string> names = names_in_file(param, options_.prefix);
    const bool is_skipped = std::ranges::find_first_of(names, options_.skip) != names.end();
    std::vector<Pair> found;
    bool is_named = false;
    for (const std::string& name : names) {
      for (auto [each, end] = by_name_.equal_range(name); each != end; ++each) {
        named_.insert(each->second);
        is_named = !is_skipped;
        if (is_skipped || std::ranges::count(found, each->second, &Pair::param) > 0) continue;
        loaded_.insert(each->second);
        if (fits(param, name, *each->second)) found.push_back({name, each->second});
      }
    }
    if (!found.empty() && !has_shape(param, *found.front().param)) resized.push_back(param.name);
    if (is_named || names.empty()) return found;
    missing.push_back(param.name);
    lacking_.insert(names.begin(), names.end());
    const bool may_lack = (source_.has_only_floats && param.is_integer()) ||
                          (source_.kind == Source::Kind::imported && param.frozen);
    if (!is_skipped && !may_lack && !options_.allow_missing)
      mismatches.add(formatted("'{}' is missing", names.front()));
    return found;
  }

  /// A slice may come alone, or in its whole tensor.
  static bool has_shape(const SavedParam& param, const SourceParam& given) {
    return std::ranges::equal(given.shape, param.shape) ||
           (param.slice && std::ranges::equal(given.shape, whole_shape(param.shape, *param.slice)));
  }

  /// Notes why not.
  bool fits(const SavedParam& param, const std::string& name, const SourceParam& given) {
    const Shape shape = param.slice ? whole_shape(param.shape, *param.slice) : param.shape;
    const bool has_same_rows = source_.kind == Source::Kind::weights && !param.slice &&
                               shape.size() > 0 && given.shape.size() == shape.size() &&
                               std::equal(shape.begin() + 1, shape.end(), given.shape.begin() + 1);
    if (!has_shape(param, given) && !(has_same_rows && options_.allow_resize)) {
      mismatches.add(formatted("'{}' has shape {}, but the model's has {}{}", name,
                               shortened(shape_text(given.shape)), to_string(shape),
                               has_same_rows ? ". See the option allow_resize" : ""));
    } else if (param.is_integer() ? given.dtype != dtype_name(*param.type)
                                  : !is_weight_float(given.dtype)) {
      mismatches.add(formatted("'{}' is {}, but must be {}", name, shortened(given.dtype),
                               param.is_integer() ? dtype_name(*param.type) : "F32, F16 or BF16"));
    } else {
      return true;
    }
    return false;
  }

  const Source& source_;
  const MatchOptions& options_;
  std::multimap<std::string, const SourceParam*> by_name_;
  /// Those that the model has a name of, and of them those that it does not skip.
  std::set<const SourceParam*> named_;
  std::set<const SourceParam*> loaded_;
  Names lacking_;
  Names spare_;
};

}  // namespace shardopt::detail::checkpoint
