#pragma once

// Each command prints its result, as text or as JSON, and throws what goes wrong.

#include <cstdint>
#include <map>
#include <optional>
#include <shardopt/checkpoint_options.hpp>
#include <shardopt/config_values.hpp>
#include <string>
#include <vector>

#include "model_file.hpp"

namespace command {

struct CheckpointChoice {
  /// A run's folder, or one checkpoint's.
  std::string folder;
  std::optional<std::int64_t> step;
};

void inspect(const CheckpointChoice& choice, bool list_tensors, bool json);
void verify(const CheckpointChoice& choice, bool json);
void export_weights(const CheckpointChoice& choice, const std::string& file,
                    const so::ExportOptions& options, std::optional<int> part, bool json);

void show_config(const std::string& file, const so::ConfigValues& overrides, bool json);

struct PlanRequest {
  std::string model;
  Grouping grouping;
  std::string config;
  /// The ranks, the policies and the accumulation, as far as flags gave them.
  so::ConfigValues given;
  /// Empty leaves it to the config.
  std::string rule;
  /// For the tensors that no other rule takes.
  bool adam8bit = false;
  bool ema = false;
  bool on_cpu = false;
  std::optional<int> ranks_per_machine;
  /// Device bytes.
  std::optional<std::int64_t> fit;
};

void plan(const PlanRequest& request, bool json);

// For `plan`, from the files that have the JSON and the YAML reader.
std::map<std::string, so::Shape> safetensors_shapes(const std::string& path,
                                                    std::vector<std::string>& notes);
/// Of its notes, only the warnings concern a plan.
so::Config read_plan_config(const std::string& file, const so::ConfigValues& overrides,
                            std::vector<std::string>& notes);

}  // namespace command
