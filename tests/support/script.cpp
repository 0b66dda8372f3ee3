#include "support/script.hpp"

#include <doctest/doctest.h>

#include <chrono>
#include <cstring>
#include <limits>
#include <map>
#include <stdexcept>
#include <thread>

namespace test {
namespace {

class Player {
 public:
  Player(const Script& script, TestOptimizer& opt, so::Group& group)
      : script_(script), opt_(opt), group_(group) {}

  Outcome play(std::size_t first, std::size_t end) {
    Outcome outcome;
    for (const so::ParamId param : script_.model.params()) {
      if (first == 0 && !script_.pretrained) opt_.set_weight(param, script_.initial(param));
    }
    for (std::size_t index = first; index < end; ++index) {
      const ScriptStep& step = script_.steps[index];
      if (group_.rank() == 0) opt_.engine().release_gradient_memory();  // It changes no result.
      for (std::size_t action = 0; action < step.actions.size(); ++action) {
        pause(index, action);
        act(index, step.actions[action]);
      }
      pause(index, step.actions.size());
      if (step.discarded) {
        opt_.discard_gradients();
      } else {
        const std::optional weight = Script::weight(index, group_.rank());
        outcome.results.push_back(opt_.step({.weight = step.weighted ? weight : std::nullopt}));
      }
    }
    opt_.device().finish();
    for (const Readback& read : reads_) outcome.leased.push_back(read.values());
    for (const so::ParamId param : script_.model.params()) {
      outcome.masters.push_back(opt_.master_weight(param));
      if (script_.options.ema.decay > 0) outcome.averages.push_back(opt_.ema_weight(param));
    }
    return outcome;
  }

 private:
  struct Open {
    Action action;
    TestOptimizer::Lease lease;
  };

  void pause(std::size_t step, std::size_t action) {
    if (const auto& at = script_.stumble;
        at && at->rank == group_.rank() && at->step == step && at->action == action) {
      throw std::domain_error("the script stumbles");
    }
    if (script_.in_lockstep) opt_.synchronize();
  }

  void act(std::size_t step, const Action& action) {
    if (script_.delays) {
      const auto delay = mix(script_.seed, step, action.lease, action.kind, group_.rank()) % 1200;
      if (delay < 300) std::this_thread::sleep_for(std::chrono::microseconds(delay));
    }
    if (action.kind == Action::Kind::close) return close(step, action.lease);
    auto lease = action.kind == Action::Kind::forward ? opt_.forward(action.unit, action.ema)
                                                      : opt_.backward(action.unit, action.last);
    for (const so::ParamId param : script_.model.params(action.unit)) {
      reads_.push_back(lease->read_weight(param));
    }
    open_.emplace(action.lease, Open{action, std::move(lease)});
  }

  void close(std::size_t step, int number) {
    const Open& open = open_.at(number);
    if (open.action.kind == Action::Kind::backward) {
      for (const so::ParamId param : script_.model.params(open.action.unit)) {
        const auto gradient =
            script_.gradient(step, number, group_.rank(), group_.size(), param, opt_.loss_scale());
        if (gradient) open.lease->write_grad(param, *gradient);
      }
    }
    open_.erase(number);
  }

  const Script& script_;
  TestOptimizer& opt_;
  so::Group& group_;
  std::map<int, Open> open_;
  std::vector<Readback> reads_;
};

/// The index of the first tensor that differs in any bit, or -1.
std::ptrdiff_t first_difference(const std::vector<Values>& a, const std::vector<Values>& b) {
  const auto same = [](const Values& x, const Values& y) {
    return x.size() == y.size() &&
           (x.empty() || std::memcmp(x.data(), y.data(), x.size() * sizeof(float)) == 0);
  };
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end(), same);
  return in_a == a.end() && in_b == b.end() ? -1 : in_a - a.begin();
}

}  // namespace

Values Script::initial(so::ParamId param) const {
  Values values = noise(mix(seed, param.index()), model.shape(param).elements());
  if (!pretrained) return values;
  for (float& value : values) value = rounded(rounded(value, so::DType::bf16), so::DType::fp16);
  return values;
}

std::optional<Values> Script::gradient(std::size_t step, int lease, int rank, int ranks,
                                       so::ParamId param, double loss_scale) const {
  const std::uint64_t key = mix(seed, step, lease, rank, param.index());
  const bool unused_by_all = mix(seed, step, param.index(), 1) % 5 == 0;
  if (model.options(param).frozen || unused_by_all || key % 7 == 0) return std::nullopt;
  // Small and large steps alternate, so that clipping is at work in some and not in others.
  Values values = noise(key, model.shape(param).elements(),
                        static_cast<float>(loss_scale) * (step % 2 == 0 ? 1 : 0.01F));
  if (steps[step].overflows && rank == ranks - 1 && !values.empty()) {
    values[key % values.size()] = std::numeric_limits<float>::infinity();
  }
  return values;
}

double Script::weight(std::size_t step, int rank) {
  return static_cast<double>(1 + (mix(step, rank) % 3));
}

Outcome play(const Script& script, TestOptimizer& opt, so::Group& group) {
  return play_part(script, opt, group, 0, script.steps.size());
}

Outcome play_part(const Script& script, TestOptimizer& opt, so::Group& group, std::size_t first,
                  std::size_t end) {
  return Player(script, opt, group).play(first, end);
}

Outcome play(const Script& script, int ranks, const Policies& policies, const Machine& machine) {
  std::vector<Outcome> outcomes(static_cast<std::size_t>(ranks));
  train({ranks, policies, script.options, machine}, script.model,
        [&](TestOptimizer& opt, so::Group& group) {
          outcomes[static_cast<std::size_t>(group.rank())] = play(script, opt, group);
        });
  for (std::size_t rank = 1; rank < outcomes.size(); ++rank) {
    INFO("rank ", rank, " against rank 0");
    check_same_bits(outcomes[rank], outcomes[0]);
  }
  return outcomes[0];
}

void check_same_bits(const Outcome& actual, const Outcome& expected) {
  CHECK(first_difference(actual.masters, expected.masters) == -1);
  CHECK(first_difference(actual.averages, expected.averages) == -1);
  CHECK(first_difference(actual.leased, expected.leased) == -1);
  REQUIRE(actual.results.size() == expected.results.size());
  for (std::size_t i = 0; i < actual.results.size(); ++i) {
    CHECK(actual.results[i].grad_norm == expected.results[i].grad_norm);
    CHECK(actual.results[i].applied == expected.results[i].applied);
  }
}

}  // namespace test
