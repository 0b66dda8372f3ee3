#include "flags.hpp"

#include <CLI/CLI.hpp>
#include <filesystem>

#include "launch/flags.hpp"

namespace diffusion {
namespace {

/// These files are written last, and a mistake should not cost the run.
std::string has_a_folder(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  if (std::filesystem::is_directory(path)) return path + " is a folder";
  return is_directory(folder) ? "" : "there is no folder " + folder.string();
}

}  // namespace

std::variant<Flags, int> parse_flags(int argc, const char* const* argv) {
  Flags flags;
  CLI::App app("Trains a small text-to-image model on LibTorch, and draws a grid of samples.");
  app.option_defaults()->always_capture_default();
  launch::add_flags(app, flags.ranks);
  launch::add_flags(app, flags.wishes);
  app.add_option("--seed", flags.seed, "Seed of the weights, the batches and the samples");
  app.add_flag("--train-encoder", flags.train_encoder, "Train the text encoder too");
  CLI::Option* init =
      app.add_option("--init", flags.init, "Weights to start from, made by --export");
  app.add_option("--lora", flags.lora_rank, "Freeze the denoiser, and train adapters of this rank")
      ->check(CLI::Range(1, 64))
      ->needs(init);
  app.add_option("--ema", flags.wishes.usual.options.ema.decay,
                 "Sample from and export a moving average with this decay, such as 0.99");
  app.add_flag("--outlines", flags.outlines, "Train on hollow shapes: a style to fine-tune for");
  CLI::Option* checkpoint =
      app.add_option("--checkpoint", flags.checkpoint, "Folder to resume from and save to");
  app.add_option("--save-every", flags.save_every, "Steps between checkpoints")
      ->check(CLI::PositiveNumber)
      ->needs(checkpoint);
  app.add_option("--export", flags.export_to,
                 "Safetensors file for the weights, or with --lora the trained ones")
      ->check(has_a_folder);
  app.add_option("--samples", flags.samples, "PNG file for the grid")->check(has_a_folder);
  app.add_option("--sample-steps", flags.sample_steps, "Denoising steps per sample")
      ->check(CLI::Range(1, 1000));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return flags;
}

}  // namespace diffusion
