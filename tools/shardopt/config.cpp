#include <shardopt/config.hpp>
#include <shardopt/detail/layout/coordinates.hpp>

#include "commands.hpp"
#include "terminal.hpp"

namespace command {
namespace {

template <class T>
nlohmann::json as_json(const so::Setting<T>& setting) {
  if (setting.origin == so::Origin::automatic) return "auto";
  if (!setting.value) return nullptr;
  if constexpr (std::is_enum_v<T>) {
    return to_string(*setting.value);
  } else {
    return *setting.value;
  }
}

}  // namespace

void show_config(const std::string& file, const so::ConfigValues& overrides, bool json) {
  const so::Config config = so::read_config(file, overrides);
  if (config.stage.value && config.offload.value)
    so::detail::require_valid({.stage = *config.stage.value, .offload = *config.offload.value});
  if (const int size = so::shard_size_of(config).value_or(0); size > 0 && config.ranks.value) {
    if (so::detail::Coordinates(0, *config.ranks.value, size).is_hybrid() &&
        config.stage.value == 0)
      so::detail::fail("shard_size is {}, but stage 0 shards nothing", size);
  }
  if (!json) return fmt::print("{}", to_string(config));
  nlohmann::json all = {{"notes", config.notes}};
  config.for_each_setting([&](const char* name, const auto& setting) {
    all[name] = as_json(setting);
    if (setting.origin != so::Origin::none) all["sources"][name] = setting.source;
  });
  if (config.max_grad_norm.value == 0) all["max_grad_norm"] = nullptr;
  print_json(all);
}

so::Config read_plan_config(const std::string& file, const so::ConfigValues& overrides,
                            std::vector<std::string>& notes) {
  so::Config config = so::read_config(file, overrides);
  std::ranges::copy(config.warnings, std::back_inserter(notes));
  return config;
}

}  // namespace command
