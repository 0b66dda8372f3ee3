#pragma once

#include <cstdint>
#include <map>
#include <shardopt/model.hpp>
#include <string>
#include <vector>

namespace test {

/// Lines of a name and numbers, from tests/fixtures.
std::map<std::string, std::vector<double>> read_fixture(const std::string& name);

/// A real model from tests/shapes, with a unit for each name up to its last number. Every tensor is
/// flat, and `shrink` times smaller.
shardopt::Model read_shapes(const std::string& name, std::int64_t shrink = 1);

}  // namespace test
