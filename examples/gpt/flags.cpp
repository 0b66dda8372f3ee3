#include "flags.hpp"

#include <CLI/CLI.hpp>

#include "launch/flags.hpp"

namespace gpt {

std::variant<Flags, int> parse_flags(int argc, const char* const* argv) {
  Flags flags;
  Dimensions& model = flags.dimensions;
  CLI::App app("Trains a GPT-2-architecture model with sharded state.");
  app.option_defaults()->always_capture_default();
  const auto count = [&](const char* name, auto& value, const char* help, int least, int most) {
    return app.add_option(name, value, help)->check(CLI::Range(least, most));
  };
  app.add_option("--data", flags.data,
                 "Text, or a file from make_tokens.py (default: shardopt's own text)");
  launch::add_flags(app, flags.ranks);
  app.add_option("--config", flags.config, "A DeepSpeed or accelerate config. Flags override it");
  count("--stage", flags.given.stage, "ZeRO stage (default: 3)", 0, 3);
  launch::add_choice(app, "--precision", flags.given.precision,
                     {so::DType::fp32, so::DType::fp16, so::DType::bf16},
                     "Type of weights and gradients (default: bf16)");
  launch::add_offload_flag(app, flags.given.offload);
  app.add_flag("--adam8bit", flags.adam8bit, "Keep Adam's moments in 8 bits");
  count("--accumulation", flags.given.accumulation_steps,
        "Micro-batches per rank and step (default: 1)", 1, 4096);
  count("--steps", flags.steps, "Steps to take, those before a resume included", 0, 1'000'000'000);
  app.add_option("--seed", flags.seed, "Seed of the weights, the batches and the sample");
  app.add_option("--metrics", flags.metrics, "File for a line of JSON per step");
  CLI::Option* checkpoint =
      app.add_option("--checkpoint", flags.checkpoint,
                     "Folder to resume from and save to, also on Ctrl-C and SIGTERM");
  count("--save-every", flags.save_every, "Steps between checkpoints", 1, 1'000'000'000)
      ->needs(checkpoint);
  app.add_option("--init", flags.init,
                 "GPT-2 weights to start from, in safetensors. They decide the model's size");
  app.add_option("--export", flags.export_to, "Safetensors file for the weights at the end");
  count("--batch", flags.given.batch_size,
        "Sequences per step, over all ranks and micro-batches (default: 16)", 1, 1 << 20);
  app.add_option("--lr", flags.given.lr, "Peak learning rate (default: 0.002)");
  count("--context", flags.context, "Tokens per sequence", 1, 1 << 16);
  count("--width", model.width, "Width of the model", 1, 1 << 16)->excludes("--init");
  const CLI::Option* heads =
      count("--heads", model.heads, "Attention heads (with --init, one per 64 of width)", 1, 1024);
  count("--layers", model.layers, "Transformer blocks", 1, 1024)->excludes("--init");
  app.add_flag("--recompute", flags.recompute, "Recompute activations in the backward pass");
  count("--sample", flags.sample, "Bytes to generate at the end", 0, 1 << 20);
  app.add_flag("--check-gradients", flags.check_gradients,
               "Compare a tiny model's gradients with finite differences, and exit");
  try {
    app.parse(argc, argv);
    flags.heads_given = heads->count() > 0;
    if (flags.given.offload == so::OffloadKind::cpu_all && flags.given.stage.value_or(3) != 3) {
      throw CLI::ValidationError("--offload cpu-all",
                                 "needs --stage 3. Use --offload cpu below that");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return flags;
}

}  // namespace gpt
