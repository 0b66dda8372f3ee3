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
  launch::add_offload_flag(app, flags.offload);
  app.add_option("--steps", flags.steps, "Steps to take")->check(CLI::Range(1, 1'000'000));
  app.add_flag("--nccl", flags.nccl, "Use NCCL even if the GPUs can read each other");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return flags;
}

}  // namespace spirals
