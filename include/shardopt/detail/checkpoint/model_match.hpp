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
#include "shardopt/detail/checkpoint/manifest.hpp"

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

/// Pairs a model's parameters with a checkpoint's by name, or else by the other names of a tied
/// weight. Their order, and what is frozen, may differ.
struct ModelMatch {
  ModelMatch(const std::vector<SavedParam>& wanted, const Manifest& manifest,
             const ResumeOptions& options) {
    for (const SavedParam& param : manifest.params) by_name_.emplace(param.name, &param);
    for (const SavedParam& param : manifest.params) {
      for (const std::string& alias : param.aliases) by_name_.emplace(alias, &param);
    }
    std::set<const SavedParam*> named;
    for (const SavedParam& param : wanted) {
      const SavedParam* found = find(param);
      named.insert(found);
      const auto is_skipped = [&](const std::string& name) {
        return name == param.name || std::ranges::count(param.aliases, name) > 0;
      };
      if (std::ranges::any_of(options.skip, is_skipped)) {
        found = nullptr;
      } else if (found == nullptr && !options.allow_missing) {
        // Before format 3, no integer was saved.
        if (!param.is_integer() || manifest.version > 2)
          mismatches.add(formatted("'{}' is not in the checkpoint", param.name));
      } else if (found != nullptr && (found->is_integer() || param.is_integer()) &&
                 found->type != param.type) {
        mismatches.add(formatted("'{}' was saved with another type", param.name));
      } else if (found != nullptr && found->shape != param.shape) {
        mismatches.add(formatted("'{}' has shape {}, but was saved with {}", param.name,
                                 to_string(param.shape), to_string(found->shape)));
      }
      if (saved.emplace_back(found) == nullptr) missing.push_back(param.name);
    }
    const std::set loaded(saved.begin(), saved.end());
    for (const SavedParam& param : manifest.params) {
      if (!loaded.contains(&param)) unused.push_back(param.name);
      if (!named.contains(&param) && !options.allow_missing)
        mismatches.add(formatted("'{}' is not in the model", shortened(param.name)));
    }
    if (options.allow_missing && !wanted.empty() && missing.size() == wanted.size())
      mismatches.add("no parameter has a name that the model has");
  }

  /// By parameter of the model, and null for one that is `missing`.
  std::vector<const SavedParam*> saved;
  std::vector<std::string> missing;
  std::vector<std::string> unused;
  Mismatches mismatches;

 private:
  [[nodiscard]] const SavedParam* find(const SavedParam& param) const {
    auto found = by_name_.find(param.name);
    for (const std::string& alias : param.aliases) {
      if (found == by_name_.end()) found = by_name_.find(alias);
    }
    return found != by_name_.end() ? found->second : nullptr;
  }

  std::map<std::string_view, const SavedParam*> by_name_;
};

}  // namespace shardopt::detail::checkpoint
