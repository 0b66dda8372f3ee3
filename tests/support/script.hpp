#pragma once

// A training run written down as data, so that the library and the reference can both play it.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/reference_rules.hpp"
#include "support/test_optimizer.hpp"

namespace test {

/// Opens a lease and reads all its weights, or closes one. A backward lease writes its gradients
/// just before it closes.
struct Action {
  enum class Kind : std::uint8_t { forward, backward, close };

  Kind kind;
  /// Tells the leases of a step apart.
  int lease;
  so::UnitId unit{};
  bool last = false;
  bool ema = false;
};

struct ScriptStep {
  std::vector<Action> actions{};
  /// Ranks pass different weights to `step`.
  bool weighted = false;
  /// The last rank's gradients hold an infinity.
  bool overflows = false;
  bool discarded = false;
};

/// Where one rank throws `std::domain_error`: before an action of a step or after the last.
struct Stumble {
  int rank = 0;
  std::size_t step = 0;
  std::size_t action = 0;
};

struct Script {
  so::Model model{};
  so::Options options{};
  std::vector<ScriptStep> steps{};
  std::uint64_t seed = 0;
  /// Ranks sleep at random, so that they meet in different orders.
  bool delays = false;
  /// The caller loads the initial values, which then fit both 16-bit types.
  bool pretrained = false;
  std::optional<Stumble> stumble{};
  /// Each action waits for the device and for all ranks, so that nothing overlaps.
  bool in_lockstep = false;
  /// By group, for the reference.
  std::map<std::string, KnownRule> rules{};

  /// Returns `name`.
  std::string add_group(const std::string& name, const KnownRule& rule, so::ParamGroup group = {});

  [[nodiscard]] Values initial(so::ParamId param) const;
  /// Nothing if the rank does not ask for this gradient, as is so for some in every step.
  [[nodiscard]] std::optional<Values> gradient(std::size_t step, int lease, int rank, int ranks,
                                               so::ParamId param, double loss_scale) const;
  [[nodiscard]] static double weight(std::size_t step, int rank);
};

struct Outcome {
  std::vector<so::StepResult> results;
  /// What the leases showed, in the order of the reads.
  std::vector<Values> leased;
  /// By parameter.
  std::vector<Values> masters;
  /// Empty with no EMA.
  std::vector<Values> averages;
};

/// Plays the script through the library, and checks that all ranks end with the same outcome.
Outcome play(const Script& script, int ranks, const Policies& policies, const Machine& machine);

/// Collective. One rank's part of that.
Outcome play(const Script& script, TestOptimizer& opt, so::Group& group);

/// Collective. Only steps `first` to `end`. It sets the weights if `first` is 0.
Outcome play_part(const Script& script, TestOptimizer& opt, so::Group& group, std::size_t first,
                  std::size_t end);

void check_same_bits(const Outcome& actual, const Outcome& expected);

/// Forward and backward over tensors of awkward sizes, frozen, empty and with their own settings.
/// With `micro_batches` above 1, a unit also gets several contributions per step, and there is an
/// EMA.
Script standard_script(int micro_batches, int steps);

/// The same passes over a model whose groups have every rule, side by side in each unit.
Script grouped_script(int micro_batches, int steps);

/// The same passes over a model whose units mix the three types, trained and frozen.
Script typed_script(int micro_batches, int steps);

/// Random shapes, options, groups and call orders. With `single_contributions`, at most one per
/// unit and step.
Script random_script(std::uint64_t seed, bool single_contributions, int steps = 5);

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : seed_(seed) {}
  std::size_t below(std::size_t limit) { return mix(seed_, ++rolls_) % limit; }
  bool one_in(std::size_t count) { return below(count) == 0; }
  template <class Choices>
  auto pick(const Choices& choices) {
    return choices[below(choices.size())];
  }

 private:
  std::uint64_t seed_;
  std::uint64_t rolls_ = 0;
};

}  // namespace test
