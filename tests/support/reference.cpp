#include "support/reference.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "support/checks.hpp"

namespace test {
namespace {

class Reference {
 public:
  Reference(const Script& script, so::DType precision)
      : script_(script),
        options_(script.options),
        type_(precision),
        scale_(type_ == so::DType::fp16 ? options_.loss_scale.initial : 1),
        hysteresis_(options_.loss_scale.hysteresis) {
    for (const so::ParamId id : script.model.params()) {
      const Values initial = script.initial(id);
      Param& param = params_.emplace_back(Param{{Doubles(initial.begin(), initial.end())}, id});
      const std::int64_t blocks = script.model.options(id).row_blocks;
      if (script.model.shape(id).size() > 1)
        param.rows.assign(static_cast<std::size_t>(blocks), script.model.shape(id)[0] / blocks);
      const so::ParamOptions& own = script.model.options(id);
      param.type = own.type.value_or(type_);
      for (double& weight : param.weight) {
        if (own.frozen && !own.keeps_master)
          weight = rounded(static_cast<float>(weight), param.type);
      }
      param.ema = param.weight;
    }
  }

  Outcome play(const std::vector<Leg>& legs) {
    std::size_t step = 0;
    for (const Leg& leg : legs) {
      ranks_ = leg.ranks;
      rounds_sums_ = leg.policies.stage < 2 && options_.accumulation_steps == 1;
      narrows_ = leg.policies.lean && options_.accumulation_steps == 1 && !has_muon();
      reduces_each_ = leg.policies.stage >= 2 && leg.shard_size % leg.ranks == 0;
      for (; step < leg.end; ++step) {
        for (Param& param : params_) param.by_rank.clear();
        for (const Action& action : script_.steps[step].actions) act(step, action);
        if (!script_.steps[step].discarded) take_step(step);
      }
    }
    for (const Param& param : params_) {
      outcome_.masters.push_back(floats(param.weight));
      if (options_.ema.decay > 0) outcome_.averages.push_back(floats(param.ema));
    }
    return outcome_;
  }

 private:
  struct Param : ReferenceTensor {
    so::ParamId id;
    so::DType type{};
    Doubles ema{};
    std::map<int, Doubles> by_rank{};
  };

  static Values floats(const Doubles& values) {
    Values result;
    for (const double value : values) result.push_back(static_cast<float>(value));
    return result;
  }

  void act(std::size_t step, const Action& action) {
    if (action.kind == Action::Kind::close) return;
    for (const so::ParamId id : script_.model.params(action.unit)) {
      Param& param = params_[id.index()];
      outcome_.leased.push_back(floats(action.ema ? param.ema : param.weight));
      for (int rank = 0; action.kind == Action::Kind::backward && rank < ranks_; ++rank) {
        const auto gradient = script_.gradient(step, action.lease, rank, ranks_, id, scale_);
        if (gradient) add(param.by_rank[rank], *gradient, param.type);
      }
      if (reduces_each_) store_sum(param);
    }
  }

  void add(Doubles& sum, const Values& gradient, so::DType type) const {
    sum.resize(gradient.size());
    for (std::size_t i = 0; i < sum.size(); ++i) {
      sum[i] += rounded(gradient[i], type);
      if (rounds_sums_) sum[i] = rounded(static_cast<float>(sum[i]), type);
    }
  }

  static double total(const Param& param, std::size_t i) {
    double sum = 0;
    for (const auto& [rank, gradient] : param.by_rank) sum += gradient[i];
    return sum;
  }

  [[nodiscard]] bool has_muon() const {
    return std::ranges::any_of(params_, [&](const Param& param) {
      const so::ParamOptions& own = script_.model.options(param.id);
      return !own.frozen && own.group &&
             std::holds_alternative<so::Muon>(script_.rules.at(*own.group));
    });
  }

  void store_sum(Param& param) const {
    if (!narrows_ || param.type != so::DType::bf16 || param.by_rank.empty()) return;
    Doubles sum(param.weight.size());
    for (std::size_t i = 0; i < sum.size(); ++i)
      sum[i] = rounded(static_cast<float>(total(param, i)), type_);
    param.by_rank = {{-1, sum}};
  }

  void take_step(std::size_t step) {
    for (Param& param : params_) store_sum(param);
    double divisor = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      divisor += scale_ * (script_.steps[step].weighted ? Script::weight(step, rank)
                                                        : options_.accumulation_steps);
    }
    double squares = 0;
    for (const Param& param : params_) {
      for (std::size_t i = 0; i < param.weight.size(); ++i) squares += std::pow(total(param, i), 2);
    }
    const double norm = std::sqrt(squares) / divisor;
    const bool finite = std::isfinite(norm);
    const double lr =
        options_.schedule ? options_.schedule(applied_, options_.adam.lr) : options_.adam.lr;
    if (finite) {
      const double limit = options_.max_grad_norm;
      const double clip = limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
      for (Param& param : params_) {
        if (!param.by_rank.empty()) update(param, clip / divisor);
        average(param);
      }
      ++applied_;
    }
    outcome_.results.push_back({finite, norm, lr, scale_, applied_});
    if (type_ == so::DType::fp16) rescale(!finite);
  }

  void update(Param& param, double factor) const {
    const so::ParamOptions& own = script_.model.options(param.id);
    const so::ParamGroup group = own.group ? options_.groups.at(*own.group) : so::ParamGroup();
    const so::Schedule schedule = group.schedule.value_or(options_.schedule);
    so::AdamOptions a = options_.adam;
    a.lr = group.lr.value_or(a.lr);
    a.lr = (schedule ? schedule(applied_, a.lr) : a.lr) * own.lr_scale;
    a.beta1 = group.beta1.value_or(a.beta1);
    a.beta2 = group.beta2.value_or(a.beta2);
    a.eps = group.eps.value_or(a.eps);
    a.weight_decay = own.weight_decay.value_or(group.weight_decay.value_or(a.weight_decay));
    Doubles gradient(param.weight.size());
    for (std::size_t i = 0; i < gradient.size(); ++i) gradient[i] = total(param, i) * factor;
    param.update(own.group ? script_.rules.at(*own.group) : so::Adam(), a, gradient);
  }

  void average(Param& param) const {
    const auto s = static_cast<double>(applied_);
    const double decay = applied_ == 0 ? 0 : std::min((1 + s) / (10 + s), options_.ema.decay);
    for (std::size_t i = 0; i < param.ema.size(); ++i)
      param.ema[i] = (decay * param.ema[i]) + ((1 - decay) * param.weight[i]);
  }

  void rescale(bool overflow) {
    const so::LossScaleOptions& options = options_.loss_scale;
    const std::int64_t quiet = attempt_ - last_overflow_ - 1;
    if (overflow) {
      hysteresis_ == 1 ? void(scale_ /= 2) : void(--hysteresis_);
      last_overflow_ = attempt_;
    } else if (quiet > 0 && quiet % options.window == 0) {
      scale_ *= 2;
      hysteresis_ = options.hysteresis;
    }
    ++attempt_;
  }

  const Script& script_;
  const so::Options& options_;
  int ranks_ = 1;
  so::DType type_;
  bool rounds_sums_ = false;
  /// Whether the sum over the ranks is kept in bf16, and whether each contribution goes into it.
  bool narrows_ = false;
  bool reduces_each_ = false;
  double scale_;
  int hysteresis_;
  std::int64_t attempt_ = 0;
  std::int64_t last_overflow_ = -1;
  std::int64_t applied_ = 0;
  std::vector<Param> params_;
  Outcome outcome_;
};

/// The largest error, as a share of what `absolute + relative * |expected|` allows.
double worst_error(const std::vector<Values>& actual, const std::vector<Values>& expected,
                   double absolute, double relative) {
  REQUIRE(actual.size() == expected.size());
  double worst = 0;
  for (std::size_t tensor = 0; tensor < actual.size(); ++tensor) {
    if (actual[tensor].size() != expected[tensor].size()) return HUGE_VAL;
    for (std::size_t i = 0; i < actual[tensor].size(); ++i) {
      const double wanted = expected[tensor][i];
      const double error = std::abs(actual[tensor][i] - wanted);
      if (std::isnan(error)) return HUGE_VAL;
      worst = std::max(worst, error / (absolute + (relative * std::abs(wanted))));
    }
  }
  return worst;
}

bool has_own_types(const so::Model& model) {
  return std::ranges::any_of(model.params(),
                             [&](so::ParamId id) { return model.options(id).type.has_value(); });
}

bool has_repeated_contributions(const Script& script) {
  for (const ScriptStep& step : script.steps) {
    std::set<so::UnitId> seen;
    for (const Action& action : step.actions) {
      if (action.kind == Action::Kind::backward && !seen.insert(action.unit).second) return true;
    }
  }
  return false;
}

}  // namespace

Outcome reference(const Script& script, int ranks, const Policies& policies) {
  return reference(script, {{script.steps.size(), ranks, policies, script.options.shard_size}});
}

Outcome reference(const Script& script, const std::vector<Leg>& legs) {
  return Reference(script, legs.front().policies.precision).play(legs);
}

void check_close(const Outcome& actual, const Outcome& expected, so::DType precision) {
  // A step moves a weight by about 0.01, and fp32 sums are off by 1e-7, amplified by lr / eps = 50.
  constexpr double absolute = 1e-5;
  const double narrow_half_ulp = precision == so::DType::fp16 ? 0x1p-11 : 0x1p-8;
  const double half_ulp = precision == so::DType::fp32 ? 0 : narrow_half_ulp;
  CHECK(worst_error(actual.masters, expected.masters, absolute, 0) <= 1);
  CHECK(worst_error(actual.averages, expected.averages, absolute, 0) <= 1);
  CHECK(worst_error(actual.leased, expected.leased, absolute, half_ulp) <= 1);
  REQUIRE(actual.results.size() == expected.results.size());
  for (std::size_t i = 0; i < actual.results.size(); ++i) {
    const so::StepResult& got = actual.results[i];
    const so::StepResult& wanted = expected.results[i];
    CHECK(got.applied == wanted.applied);
    CHECK(got.step == wanted.step);
    CHECK(got.lr == wanted.lr);
    CHECK(got.loss_scale == wanted.loss_scale);
    if (wanted.applied) CHECK(got.grad_norm == doctest::Approx(wanted.grad_norm).epsilon(1e-6));
  }
}

void check_conformance(const Script& script, int ranks, const std::vector<Policies>& policies,
                       const std::vector<Machine>& machines) {
  const bool stages_differ = has_repeated_contributions(script);
  std::map<bool, Outcome> first_of_family;
  static std::uint64_t turn = 0;
  for (const Policies& chosen : policies) {
    for (const Machine& machine : machines) {
      if (sampled_run() && !first_of_family.empty() && mix(++turn) % 5 != 0) continue;
      INFO(to_string(chosen), " on ", ranks, " ranks of ", machine.name, ", seed ", script.seed);
      const Outcome outcome = play(script, ranks, chosen, machine);
      const auto [first, is_first] =
          first_of_family.try_emplace(stages_differ && chosen.stage < 2, outcome);
      if (!is_first) {
        check_same_bits(outcome, first->second);
      } else if (!chosen.adam8bit) {
        check_close(outcome, reference(script, ranks, chosen),
                    has_own_types(script.model) ? so::DType::bf16 : chosen.precision);
      }
    }
  }
}

}  // namespace test
