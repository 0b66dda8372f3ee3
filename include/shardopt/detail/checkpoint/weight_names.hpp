#pragma once

// How a model's names appear in a file of weights.

#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/checkpoint/manifest.hpp"

namespace shardopt::detail::checkpoint {

/// Those of its name and aliases that start with `prefix`, without it.
inline std::vector<std::string> names_in_file(const SavedParam& param, std::string_view prefix) {
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    if (name.starts_with(prefix)) names.push_back(name.substr(prefix.size()));
  };
  add(param.name);
  for (const std::string& alias : param.aliases) add(alias);
  return names;
}

inline void require_prefix_used(std::string_view call, const std::vector<SavedParam>& params,
                                std::string_view prefix) {
  for (const SavedParam& param : params) {
    if (!names_in_file(param, prefix).empty()) return;
  }
  fail("{}: no parameter's name starts with the prefix '{}'", call, prefix);
}

}  // namespace shardopt::detail::checkpoint
