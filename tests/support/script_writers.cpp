#include <algorithm>
#include <array>
#include <set>

#include "support/script.hpp"

namespace test {
namespace {

using Kind = Action::Kind;

so::Options base_options() {
  so::Options options;
  // A large eps keeps the update well conditioned, so the reference can be held to a tight bound.
  options.adam = {.lr = 0.05, .eps = 1e-3, .weight_decay = 0.1};
  options.max_grad_norm = 5;
  options.schedule = [](std::int64_t step, double lr) {
    return lr / static_cast<double>(step + 1);
  };
  options.loss_scale = {.initial = 64, .window = 2, .hysteresis = 1};
  return options;
}

/// Lion is left out, since in so many runs rounding would flip one of its signs.
std::string random_group(Dice& dice, Script& script) {
  if (dice.one_in(2))
    return script.add_group("muon", so::Muon{.nesterov = script.seed % 2 == 0, .fp32 = true});
  if (dice.one_in(3)) return script.add_group("adam", so::Adam(), {.lr = 0.02, .beta1 = 0.5});
  return dice.one_in(2) ? script.add_group("sgd", so::Sgd())
                        : script.add_group("momentum", so::Sgd{.momentum = 0.5});
}

void add_random_model(Dice& dice, Script& script) {
  constexpr std::array<std::size_t, 6> size_limits = {1, 4, 300, 300, 2000, 20000};
  so::Model& model = script.model;
  for (std::size_t unit = 1 + dice.below(6); unit > 0; --unit)
    model.add_unit(fmt::format("unit{}", unit));
  for (std::size_t param = 1 + dice.below(14); param > 0; --param) {
    const so::UnitId unit = dice.pick(model.units());
    const std::size_t size = dice.below(dice.pick(size_limits));
    const std::string group =
        script.seed % 4 > 1 && dice.one_in(2) ? random_group(dice, script) : "";
    const std::size_t rows = 1 + dice.below(12);
    model.add_param(unit, fmt::format("param{}", param),
                    group == "muon" ? so::Shape(rows, size / rows) : so::Shape(size),
                    {.weight_decay = dice.one_in(3) ? std::optional(0.0) : std::nullopt,
                     .lr_scale = dice.one_in(3) ? 0.5 : 1,
                     .frozen = dice.one_in(4),
                     .group = group.empty() ? std::nullopt : std::optional(group)});
  }
}

/// Leases open and close in any order, nested or not.
ScriptStep random_step(Dice& dice, const Script& script, bool single_contributions) {
  ScriptStep step{
      .weighted = dice.one_in(3), .overflows = dice.one_in(8), .discarded = dice.one_in(10)};
  std::vector<Action> open;
  std::set<so::UnitId> finished;
  const auto close_one = [&] {
    const auto closing = open.begin() + static_cast<std::ptrdiff_t>(dice.below(open.size()));
    step.actions.push_back({Kind::close, closing->lease});
    open.erase(closing);
  };
  const int leases = static_cast<int>(dice.below(16));
  for (int lease = 0; lease < leases; ++lease) {
    while (std::ssize(open) == script.options.max_open_leases ||
           (!open.empty() && dice.one_in(2))) {
      close_one();
    }
    const so::UnitId unit = dice.pick(script.model.units());
    const bool taken = finished.contains(unit) || std::ranges::any_of(open, [&](const Action& a) {
                         return a.unit == unit && a.kind == Kind::backward;
                       });
    const bool backward = !taken && !dice.one_in(3);
    const bool last = backward && dice.one_in(4);
    if (last || (backward && single_contributions)) finished.insert(unit);
    const bool ema = !backward && script.options.ema.decay > 0 && dice.one_in(2);
    open.push_back({backward ? Kind::backward : Kind::forward, lease, unit, last, ema});
    step.actions.push_back(open.back());
  }
  while (!open.empty()) close_one();
  // Without a weight, a step of too few passes is refused.
  step.weighted |= std::ranges::none_of(script.model.units(), [&](so::UnitId unit) {
    return std::ranges::count_if(step.actions, [&](const Action& each) {
             return each.kind == Kind::backward && each.unit == unit;
           }) >= script.options.accumulation_steps;
  });
  return step;
}

so::Model standard_model() {
  so::Model model;
  model.add_param(model.add_unit("embedding"), "embedding", {131, 141});
  model.add_param(model.add_unit("encoder"), "encoder", {40, 33}, {.frozen = true});
  model.add_unit("nothing");
  for (int layer = 0; layer < 4; ++layer) {
    const so::UnitId unit = model.add_unit(fmt::format("block{}", layer));
    const auto name = [&](const char* part) { return fmt::format("block{}.{}", layer, part); };
    model.add_param(unit, name("weight"), {30 + layer, 29});
    model.add_param(unit, name("base"), {300}, {.frozen = true});
    model.add_param(unit, name("bias"), {256}, {.weight_decay = 0.0});
    model.add_param(unit, name("empty"), {0, 3});
    model.add_param(unit, name("scalar"), {}, {.lr_scale = 0.25});
  }
  return model;
}

Script with_passes(Script script, int micro_batches, int steps) {
  script.options.accumulation_steps = micro_batches;
  if (micro_batches > 1) script.options.ema.decay = 0.3;
  const std::vector<so::UnitId>& units = script.model.units();
  for (int index = 0; index < steps; ++index) {
    ScriptStep step{.weighted = index % 5 == 1, .overflows = index % 5 == 3};
    int leases = 0;
    const auto open = [&](Kind kind, so::UnitId unit, bool ema = false) {
      step.actions.push_back({kind, leases, unit, false, ema});
      return leases++;
    };
    const auto close = [&](int lease) { step.actions.push_back({Kind::close, lease}); };
    for (int micro = 0; micro < micro_batches; ++micro) {
      const int tied = open(Kind::backward, units.front());
      for (std::size_t unit = 1; unit < units.size(); ++unit)
        close(open(Kind::forward, units[unit]));
      for (std::size_t unit = units.size() - 1; unit > 0; --unit) {
        const int backward = open(Kind::backward, units[unit]);
        if (unit % 2 == 0) close(open(Kind::forward, units[unit]));  // Recomputation.
        close(backward);
      }
      close(tied);
    }
    for (std::size_t unit = 0; unit < units.size() && micro_batches > 1; ++unit)
      close(open(Kind::forward, units[unit], true));
    script.steps.push_back(step);
  }
  return script;
}

}  // namespace

std::string Script::add_group(const std::string& name, const KnownRule& rule,
                              so::ParamGroup group) {
  rules[name] = rule;
  std::visit([&](const auto& known) { group.rule = known; }, rule);
  options.groups[name] = std::move(group);
  return name;
}

Script standard_script(int micro_batches, int steps) {
  return with_passes({standard_model(), base_options()}, micro_batches, steps);
}

Script grouped_script(int micro_batches, int steps) {
  Script script{{}, base_options()};
  script.add_group("adam", so::Adam(),
                   {.lr = 0.02, .beta1 = 0.5, .beta2 = 0.9, .eps = 1e-2, .weight_decay = 0.3});
  script.add_group("sgd", so::Sgd(), {.lr = 0.5, .schedule = so::schedule::constant()});
  script.add_group("nesterov", so::Sgd{.momentum = 0.8, .nesterov = true});
  script.add_group("lion", so::Lion{.beta1 = 0.7}, {.schedule = so::schedule::linear(1, 30)});
  script.add_group("muon", so::Muon{.fp32 = true}, {.weight_decay = 0.2});
  script.add_group("rms", so::Muon{0.6, false, 4, so::MuonScale::match_rms_adamw, true});
  so::Model& model = script.model;
  model.add_param(model.add_unit("embedding"), "embedding", {131, 71}, {.group = "adam"});
  for (int layer = 0; layer < 2; ++layer) {
    const so::UnitId unit = model.add_unit(fmt::format("block{}", layer));
    const auto add = [&](const char* part, const so::Shape& shape, const so::ParamOptions& own) {
      model.add_param(unit, fmt::format("block{}.{}", layer, part), shape, own);
    };
    add("qkv", {33, 20 + layer}, {.group = "muon", .row_blocks = 3});
    add("bias", {300}, {});
    add("tall", {70, 9}, {.lr_scale = 0.5, .group = layer == 0 ? "muon" : "rms"});
    add("empty", {0, 3}, {.group = "muon"});
    add("base", {300}, {.frozen = true, .group = "muon"});
    add("convolution", {7, 5, 3, 3}, {.weight_decay = 0.0, .group = "rms"});
    add("gate", {513}, {.group = "lion"});
    add("plain", {700}, {.group = "sgd"});
    add("last", {290}, {.group = "nesterov"});
  }
  return with_passes(std::move(script), micro_batches, steps);
}

Script typed_script(int micro_batches, int steps) {
  using enum so::DType;
  Script script{{}, base_options()};
  script.add_group("momentum", so::Sgd{.momentum = 0.5});
  so::Model& model = script.model;
  model.add_param(model.add_unit("embedding"), "embedding", {131, 71}, {.type = fp32});
  for (int layer = 0; layer < 5; ++layer) {
    const so::UnitId unit = model.add_unit(fmt::format("block{}", layer));
    const auto add = [&](const char* part, std::int64_t size, const so::ParamOptions& own) {
      model.add_param(unit, fmt::format("block{}.{}", layer, part), {size + layer}, own);
    };
    add("norm", 300, {.type = fp32});
    add("weight", 2100, {});
    add("base", 900, {.frozen = true, .keeps_master = true});
    add("router", 520, {.group = "momentum", .type = fp32});
    if (layer % 2 == 0) add("table", 400, {.frozen = true, .type = fp16});
    if (layer % 2 == 1) add("cast", 700, {.type = bf16});
  }
  return with_passes(std::move(script), micro_batches, steps);
}

Script random_script(std::uint64_t seed, bool single_contributions, int steps) {
  Dice dice(seed);
  Script script{{}, base_options(), {}, seed, dice.one_in(3)};
  add_random_model(dice, script);
  script.options.accumulation_steps = static_cast<int>(1 + dice.below(3));
  script.options.max_open_leases = static_cast<int>(1 + dice.below(4));
  script.options.adam.decoupled = !dice.one_in(3);
  script.options.adam.bias_correction = !dice.one_in(5);
  script.options.poison_leases = dice.one_in(4);
  if (dice.one_in(3)) script.options.max_grad_norm = 0;
  if (dice.one_in(3)) script.options.ema.decay = 0.3;
  for (int step = 0; step < steps; ++step) {
    script.steps.push_back(random_step(dice, script, single_contributions));
  }
  return script;
}

}  // namespace test
