#include "flags.hpp"

#include <CLI/CLI.hpp>

#include "launch/flags.hpp"

namespace gpt {

std::variant<Flags, int> parse_flags(int argc, const char* const* argv) {
  Flags flags;
  Dimensions& model = flags.dimensions;
  CLI::App app("Trains a GPT-2-architecture model with sharded state.");
  app.option_defaults()->always_capture_default();
  const auto count = [&](const char* name, int& value, const char* help, int least, int most) {
    app.add_option(name, value, help)->check(CLI::Range(least, most));
  };
  app.add_option("--data", flags.data, "Text to train on (default: shardopt's own)");
  launch::add_flags(app, flags.ranks);
  count("--stage", flags.stage, "ZeRO stage", 0, 3);
  app.add_option("--precision", flags.precision, "Type of weights and gradients")
      ->check(CLI::IsMember({"fp32", "fp16", "bf16"}));
  app.add_option("--offload", flags.offload, "What to keep in host memory")
      ->check(CLI::IsMember({"none", "cpu", "cpu-all"}));
  count("--accumulation", flags.accumulation, "Micro-batches per rank and step", 1, 4096);
  count("--steps", flags.steps, "Steps to take", 0, 1'000'000'000);
  app.add_option("--seed", flags.seed, "Seed of the weights, the batches and the sample");
  app.add_option("--metrics", flags.metrics, "File for a line of JSON per step");
  count("--batch", flags.batch, "Sequences per step, over all ranks and micro-batches", 1, 1 << 20);
  app.add_option("--lr", flags.lr, "Peak learning rate");
  count("--context", model.context, "Tokens per sequence", 1, 1 << 16);
  count("--width", model.width, "Width of the model", 1, 1 << 16);
  count("--heads", model.heads, "Attention heads", 1, 1024);
  count("--layers", model.layers, "Transformer blocks", 1, 1024);
  app.add_flag("--recompute", flags.recompute, "Recompute activations in the backward pass");
  count("--sample", flags.sample, "Bytes to generate at the end", 0, 1 << 20);
  app.add_flag("--check-gradients", flags.check_gradients,
               "Compare a tiny model's gradients with finite differences, and exit");
  try {
    app.parse(argc, argv);
    if (model.width % model.heads != 0) {
      throw CLI::ValidationError("--width", "must be a multiple of --heads");
    }
    if (flags.offload == "cpu-all" && flags.stage != 3) {
      throw CLI::ValidationError("--offload cpu-all",
                                 "needs --stage 3. Use --offload cpu below that");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return flags;
}

}  // namespace gpt
