#pragma once

#include <shardopt/model.hpp>
#include <string>
#include <vector>

#include "table/table.hpp"

namespace command {

/// False for a safetensors file, an index or a folder. Throws FileError for any other binary file.
bool is_table(const std::string& path);
Table read_table_file(const std::string& path);
inline NamedShapes read_table(const std::string& path) { return read_table_file(path).tensors; }

/// Throws UsageError if `path` is one shard of several, or a folder that holds only that.
void refuse_lone_shard(const std::string& path);

/// Regular expressions, which may match any part of a name.
struct Grouping {
  /// Tensors whose names give the same match, or the same first group, are one unit.
  std::string unit{};
  std::vector<std::string> frozen{};
  /// Tensors that are no parameters of their own: buffers, and further names of a tied weight.
  std::vector<std::string> skipped{};
};

/// Where the pattern does not apply, a unit is a name up to its last number before any experts, or
/// else up to its last dot. Buffers that are known by their names are left out, unless a pattern
/// freezes them. Throws UsageError for a pattern that is bad, or matches nothing.
so::Model make_model(const Table& table, const Grouping& grouping, std::vector<std::string>& notes);

inline so::Model make_model(const NamedShapes& tensors) {
  std::vector<std::string> notes;
  return make_model({tensors}, {}, notes);
}

}  // namespace command
