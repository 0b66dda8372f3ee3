#include "flags.hpp"

#include <CLI/CLI.hpp>

#include "launch/flags.hpp"

namespace spirals {

std::variant<Flags, int> parse_flags(int argc, const char* const* argv) {
  Flags flags;
  CLI::App app("Trains a network on GPUs to tell three interleaved spirals apart.");
  app.option_defaults()->always_capture_default();
  launch::add_flags(app, flags.ranks);
  app.add_option("--stage", flags.stage, "ZeRO stage")->check(CLI::Range(0, 3));
  app.add_option("--offload", flags.offload, "What to keep in host memory")
      ->check(CLI::IsMember({"none", "cpu", "cpu-all"}));
  app.add_option("--steps", flags.steps, "Steps to take")->check(CLI::Range(1, 1'000'000));
  app.add_flag("--nccl", flags.nccl, "Use NCCL even if the GPUs can read each other");
  try {
    app.parse(argc, argv);
    if (flags.offload == "cpu-all" && flags.stage != 3)
      throw CLI::ValidationError("--offload cpu-all", "needs --stage 3");
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return flags;
}

}  // namespace spirals
