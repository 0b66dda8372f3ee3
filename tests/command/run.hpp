#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "support/checkpoints.hpp"

namespace test {

/// The standard output of the shardopt command, which must succeed. A shell splits the arguments.
std::string command(const std::string& arguments);
nlohmann::json command_json(const std::string& arguments);
/// It must fail, with nothing on standard output and `message` on standard error.
void check_command_fails(const std::string& arguments, std::string_view message);

}  // namespace test
