#pragma once

#include <shardopt/model.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace command {

namespace so = shardopt;

using NamedShapes = std::vector<std::pair<std::string, so::Shape>>;

/// Lines of a name and a shape, such as "fc.weight 3072x768" or "fc.weight,[3072, 768]".
/// Throws FileError with the line that is neither that, nor blank, a comment or the header.
NamedShapes parse_table(std::string_view text);
NamedShapes read_table(const std::string& path);

/// Regular expressions, which may match any part of a name.
struct Grouping {
  /// Tensors whose names give the same match, or the same first group, are one unit.
  std::string unit{};
  std::vector<std::string> frozen{};
};

/// Where the pattern does not apply, a unit is a name up to its last number, or else up to its last
/// dot. Throws UsageError for a pattern that is bad, or matches nothing.
so::Model make_model(const NamedShapes& tensors, const Grouping& grouping = {});

}  // namespace command
