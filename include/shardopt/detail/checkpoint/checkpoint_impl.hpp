#pragma once

// The definitions for <shardopt/checkpoint.hpp>, with those of the files below.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "shardopt/checkpoint.hpp"
#include "shardopt/detail/checkpoint/export_impl.hpp"
#include "shardopt/detail/checkpoint/load_impl.hpp"
#include "shardopt/detail/checkpoint/resume_impl.hpp"
#include "shardopt/detail/checkpoint/save_impl.hpp"

namespace shardopt {

SHARDOPT_FUNC std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& dir) {
  const auto all = detail::checkpoint::find_checkpoints(dir);
  return {all.begin(), all.end()};
}

SHARDOPT_FUNC std::string read_saved_array(const std::filesystem::path& folder, int rank,
                                           const std::string& name) {
  using namespace detail::checkpoint;
  return read_saved_tensor(folder, rank, std::string(array_prefix) + name);
}

SHARDOPT_FUNC std::map<std::string, Shape> list_weights(const std::filesystem::path& path) {
  return detail::checkpoint::WeightFiles(path).shapes();
}

}  // namespace shardopt
