#pragma once

// DeepSpeed's JSON and accelerate's YAML, as they are. Link shardopt::config.

#include <filesystem>
#include <string>
#include <type_traits>
#include <utility>

#include "shardopt/config_values.hpp"  // IWYU pragma: export
#include "shardopt/deepspeed_schedule.hpp"
#include "shardopt/detail/base/portability.hpp"
#include "shardopt/optimizer_type.hpp"

namespace shardopt {

/// Local. Reads either kind of file, whatever its name, and the JSON that a YAML points to.
/// `overrides` win over the file, and fill its "auto". `fallbacks` only fill an "auto", or what the
/// file leaves to the program: the accumulation, the batch, an optimizer that it does not name, and
/// the clipping where there is no DeepSpeed file. Throws FileError, with the file and the key, for
/// what is wrong or cannot be honoured.
SHARDOPT_STD_LAYOUT Config read_config(const std::filesystem::path& path,
                                       const ConfigValues& overrides = {},
                                       const ConfigValues& fallbacks = {});

/// Local. The same for the text of a file. Messages call it `name`.
SHARDOPT_STD_LAYOUT Config parse_config(const std::string& text, const std::string& name,
                                        const ConfigValues& overrides = {},
                                        const ConfigValues& fallbacks = {});

/// Local. The config for this world size, with the batch sizes and accumulation that follow from
/// it. Throws FileError if they cannot add up.
SHARDOPT_STD_LAYOUT Config with_ranks(Config config, int ranks);

/// Local. Throws UsageError if a policy is still "auto".
SHARDOPT_STD_LAYOUT PolicyChoice policies_of(const Config& config);

/// Local. Empty if the config gives none. A file that was written for machines with as many ranks
/// as this job has, or more, gives 0.
SHARDOPT_STD_LAYOUT std::optional<int> shard_size_of(const Config& config);

/// Local. `options` with all that the config decides. It keeps the rest, such as the device and the
/// EMA. Lion and SGD become the rule of the group "", and Muon that of a group "muon". Throws
/// UsageError if a value is still "auto", or if both have a schedule or that rule.
SHARDOPT_STD_LAYOUT Options options_of(const Config& config, Options options = {});

/// Collective. Builds the optimizer that the config names for this group, calls `body` with it, and
/// returns what that returns. `dispatch<Bf16>` compiles `body` for one precision, which fills an
/// "auto"; a config that names another is then a UsageError. `base` is as in `options_of`.
/// The optimizer ends when `body` returns. Throws what `with_ranks`, `options_of` and the
/// optimizer's constructor do.
template <class Precision = AnyPrecision, class Rule = Adam, class Body>
auto dispatch(const Config& given, Group& group, const Model& model, Body&& body,
              Options base = {}) {
  Config config = with_ranks(given, group.size());
  if constexpr (!std::is_same_v<Precision, AnyPrecision>) {
    constexpr DType compiled = dtype_of<typename Precision::compute_type>;
    if (config.precision.value.value_or(compiled) != compiled) {
      detail::fail(
          "the precision is {} ({}), but this program was compiled for {} alone. Change or "
          "override it",
          to_string(*config.precision.value), config.precision.source, to_string(compiled));
    }
    config.precision.value = compiled;
    // DeepSpeed's key only asks for less memory, and the program has chosen its precision.
    if (config.lean.origin == Origin::file) config.lean = {};
  }
  if (!std::is_same_v<Rule, Adam> && config.rule.value && config.rule.value != "Muon") {
    detail::fail("the rule is {} ({}), but this program was compiled for {}", *config.rule.value,
                 config.rule.source, Rule::name);
  }
  const PolicyChoice choice = policies_of(config);
  const Options options = options_of(config, std::move(base));
  return with_optimizer_type<Precision, Rule>(choice,
                                              [&]<class Chosen>(std::type_identity<Chosen>) {
                                                Chosen optimizer(group, model, options);
                                                return body(optimizer);
                                              });
}

/// Each setting that has a value or awaits one, with its source, and then the notes.
SHARDOPT_STD_LAYOUT std::string to_string(const Config& config);

}  // namespace shardopt

#ifndef SHARDOPT_COMPILED_CONFIG
#include "shardopt/detail/config/config_impl.hpp"
#endif
