#include "command/run.hpp"

#include <sys/wait.h>

namespace test {
namespace {

struct Result {
  int status;
  std::string out;
  std::string error;
};

Result run(const std::string& arguments) {
  const ScratchFolder folder;
  const std::string line = fmt::format("'{0}' {1} >'{2}/out' 2>'{2}/error'", SHARDOPT_COMMAND,
                                       arguments, folder.string());
  const int status = std::system(line.c_str());  // NOLINT(*-mt-unsafe,*-command-processor)
  return {WEXITSTATUS(status), read_file(folder / "out"), read_file(folder / "error")};
}

}  // namespace

std::string command(const std::string& arguments) {
  const Result result = run(arguments);
  REQUIRE_MESSAGE(result.status == 0, arguments, ": ", result.error);
  return result.out;
}

nlohmann::json command_json(const std::string& arguments) {
  return nlohmann::json::parse(command(arguments + " --json"));
}

void check_command_fails(const std::string& arguments, std::string_view message) {
  const Result result = run(arguments);
  INFO(arguments, ": ", result.error);
  CHECK(result.status == 1);
  CHECK(result.out.empty());
  CHECK(result.error.find(message) != std::string::npos);
}

}  // namespace test
