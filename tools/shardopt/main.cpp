// The flags of the shardopt command.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>
#include <shardopt/detail/io/text.hpp>
#include <shardopt/version.hpp>

#include "commands.hpp"

namespace command {
namespace {

/// An option whose values are those of an enum, by their names.
template <class Target, class Values>
void add_choice(CLI::App& app, const char* flag, Target& target, const Values& values,
                const char* help) {
  std::map<std::string, typename Values::value_type> by_name;
  for (const auto value : values) by_name.emplace(to_string(value), value);
  app.add_option_function<std::string>(
         flag, [&target, by_name](const std::string& name) { target = by_name.at(name); }, help)
      ->transform(CLI::IsMember(by_name, CLI::ignore_case));
}

/// CLI11 takes a leading 0 for octal, and folders have names such as step-000010.
std::string as_decimal(std::string text) {
  if (text.starts_with("step-")) text.erase(0, 5);
  while (text.size() > 1 && text.front() == '0') text.erase(0, 1);
  return text;
}

constexpr std::initializer_list<so::DType> all_types = {so::DType::fp32, so::DType::fp16,
                                                        so::DType::bf16};

/// "11GB", "10.5 GiB" or "11e9".
std::int64_t parse_size(const char* flag, const std::string& text) {
  const std::map<std::string, double> units = {
      {"", 1},         {"b", 1},        {"kb", 1e3},     {"mb", 1e6},    {"gb", 1e9},
      {"tb", 1e12},    {"k", 1e3},      {"m", 1e6},      {"g", 1e9},     {"t", 1e12},
      {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  char* end = nullptr;
  const double amount = std::strtod(text.c_str(), &end);
  const auto unit = units.find(so::detail::lower_case(so::detail::trimmed(end)));
  if (unit != units.end() && amount > 0 && amount * unit->second < 0x1p62)
    return static_cast<std::int64_t>(amount * unit->second);
  throw CLI::ValidationError(flag, fmt::format("'{}' is no size. Write 11GB or 10.5GiB", text));
}

class Commands {
 public:
  explicit Commands(CLI::App& app) : app_(app) {
    // The Python package's command takes this one before it starts us.
    app_.add_subcommand("launch", "Run an accelerate or DeepSpeed job, sharded by shardopt")
        ->prefix_command()
        ->callback([] {
          throw so::UsageError("launch comes with the Python package. Install it with pip");
        });
    CLI::App& inspect_command = on_checkpoint("inspect", "Show what a checkpoint holds");
    inspect_command.add_flag("--tensors", list_tensors_, "List every tensor");
    inspect_command.callback([this] { inspect(checkpoint_, list_tensors_, json_); });
    on_checkpoint("verify", "Check every byte of a checkpoint").callback([this] {
      verify(checkpoint_, json_);
    });
    add_export();
    add_config();
    add_plan();
  }

 private:
  CLI::App& add(const char* name, const char* help) {
    CLI::App& command = *app_.add_subcommand(name, help);
    command.add_flag("--json", json_, "Print JSON");
    return command;
  }

  CLI::App& on_checkpoint(const char* name, const char* help) {
    CLI::App& command = add(name, help);
    command.add_option("DIR", checkpoint_.folder, "A run's folder, or one checkpoint's")
        ->required();
    command
        .add_option("--step", checkpoint_.step,
                    "The step to take from a run (default: the one saved last)")
        ->transform(as_decimal);
    return command;
  }

  void add_export() {
    CLI::App& command = on_checkpoint("export", "Write a checkpoint's weights as safetensors");
    command.add_option("FILE,-o,--output", file_, "The file, the index or the folder to write")
        ->required();
    command.add_option_function<std::string>(
        "--max-shard-size",
        [this](const std::string& size) {
          export_.max_shard_bytes = parse_size("--max-shard-size", size);
        },
        "Write several files of at most this size, such as 5GB, and an index");
    add_choice(command, "--dtype", export_.dtype, all_types, "The type to store (default: fp32)");
    command.add_option("--prefix", export_.prefix,
                       "Only the names that start with this, and without it");
    command.add_flag("--trainable-only", export_.trainable_only, "Leave frozen weights out");
    command.add_flag("--ema", export_.ema, "The moving average instead of the weights");
    command
        .add_option("--part", part_, "Only this part of a model that was saved with model_parallel")
        ->transform(as_decimal);
    command.callback([this] { export_weights(checkpoint_, file_, export_, part_, json_); });
  }

  void add_overrides(CLI::App& command) {
    so::ConfigValues& given = plan_.given;
    command.add_option("--ranks", given.ranks, "The world size")
        ->transform(as_decimal)
        ->check(CLI::Range(1, 1 << 20));
    command.add_option("--stage", given.stage, "The ZeRO stage")->check(CLI::Range(0, 3));
    command
        .add_option("--shard-size", given.shard_size,
                    "Shard within each so many ranks, and replicate across. 0 is all")
        ->transform(as_decimal)
        ->check(CLI::Range(0, 1 << 20));
    std::map<std::string, so::PolicyChoice> precisions;
    for (const so::PolicyChoice& each : so::all_precisions)
      precisions.emplace(each.precision_name(), each);
    command
        .add_option_function<std::string>(
            "--precision",
            [&given, precisions](const std::string& name) {
              given.precision = precisions.at(name).precision;
              given.lean = precisions.at(name).lean;
            },
            "The type of weights and gradients")
        ->transform(CLI::IsMember(precisions, CLI::ignore_case));
    add_choice(command, "--offload", given.offload, so::all_offloads,
               "What to keep in host memory, or on a disk");
    command
        .add_option("--accumulation", given.accumulation_steps, "Micro-batches per rank and step")
        ->transform(as_decimal)
        ->check(CLI::Range(1, 4096));
  }

  void add_config() {
    CLI::App& command =
        add("config", "Show what a DeepSpeed or accelerate config means here. Flags override it");
    command.add_option("FILE", file_, "The JSON or YAML file")->required();
    add_overrides(command);
    command.callback([this] { show_config(file_, plan_.given, json_); });
  }

  void add_plan() {
    CLI::App& command =
        add("plan",
            "Show each rank's memory and traffic. With no stage, compare all (in bf16 by default)");
    command
        .add_option("MODEL", plan_.model,
                    "A safetensors file, index or folder, or a table of names and shapes. With the "
                    "Python package, also a Hugging Face model's name or folder")
        ->required();
    add_overrides(command);
    command.add_option("--config", plan_.config,
                       "Take what no flag gives from this DeepSpeed or accelerate config");
    command
        .add_option("--ranks-per-machine", plan_.ranks_per_machine,
                    "Count the traffic between machines, and let --fit pick the shard size")
        ->transform(as_decimal)
        ->check(CLI::Range(1, 1024));
    command.add_option("--unit", plan_.grouping.unit,
                       "Regular expression whose match names a tensor's unit");
    command
        .add_option("--frozen", plan_.grouping.frozen,
                    "Regular expression for frozen tensors; may be repeated")
        ->allow_extra_args(false);
    command
        .add_option("--skip", plan_.grouping.skipped,
                    "Regular expression for buffers, and for a tied weight's further names; may be "
                    "repeated")
        ->allow_extra_args(false);
    command
        .add_option(
            "--rule", plan_.rule,
            "The update rule (default: adam). muon leaves vectors, embeddings and heads to Adam")
        ->transform(
            CLI::IsMember({"adam", "adamw", "adam8bit", "lion", "muon", "sgd", "sgd-momentum"},
                          CLI::ignore_case));
    command.add_flag("--adam8bit", plan_.adam8bit, "Keep Adam's moments in 8 bits");
    command.add_flag("--ema", plan_.ema, "Keep a moving average of the weights");
    command
        .add_option_function<std::string>(
            "--device", [this](const std::string& name) { plan_.on_cpu = name == "cpu"; },
            "Default: cuda, with NCCL")
        ->check(CLI::IsMember({"cuda", "cpu"}));
    command.add_option_function<std::string>(
        "--fit", [this](const std::string& size) { plan_.fit = parse_size("--fit", size); },
        "Name the setting with the least traffic that fits this device memory, such as 11GB");
    command.callback([this] { plan(plan_, json_); });
  }

  CLI::App& app_;
  bool json_ = false;
  bool list_tensors_ = false;
  std::string file_;
  CheckpointChoice checkpoint_;
  so::ExportOptions export_;
  std::optional<int> part_;
  PlanRequest plan_;
};

}  // namespace
}  // namespace command

int main(int argc, char** argv) try {
  CLI::App app("Launches jobs, works on checkpoints and configs, and plans memory.", "shardopt");
  app.set_version_flag("--version", fmt::format("{}.{}.{}", SHARDOPT_VERSION_MAJOR,
                                                SHARDOPT_VERSION_MINOR, SHARDOPT_VERSION_PATCH));
  app.require_subcommand(1);
  command::Commands commands(app);  // NOLINT(misc-const-correctness): parsing writes to it
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    const int status = argc == 1 ? app.exit(CLI::CallForHelp()) : app.exit(error);
    return status == 0 ? 0 : 1;
  }
  return std::fflush(stdout) == 0 ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "shardopt: {}\n", error.what());
  return 1;
}
