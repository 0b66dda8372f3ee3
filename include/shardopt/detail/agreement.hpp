#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/gradient_ledger.hpp"
#include "shardopt/detail/kernels/exact_float.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/verdict.hpp"
#include "shardopt/step.hpp"

namespace shardopt::detail {

/// The one exchange of a step. Each rank tells all others its share of the norm, its step options
/// and which gradients it asked for. All then hold the same facts, and decide alike.
class Agreement {
 public:
  Agreement(const Runtime& runtime, const GradientLedger& ledger)
      : ledger_(ledger),
        runtime_(runtime),
        mine_(sizeof(Ballot) + ledger.touched().size()),
        all_(mine_.size() * static_cast<std::size_t>(runtime_.ranks())),
        touched_(ledger.touched().size()) {}

  /// Collective. Throws UsageError on all ranks if the step must not be tried.
  Verdict reach(const ShardNorm& norm, const StepOptions& given, double lr, double loss_scale) {
    const std::optional<std::size_t> abandoned = ledger_.abandoned_unit();
    const Ballot ballot{norm, given.weight.value_or(absent), lr,
                        given.skip_above_norm.value_or(absent),
                        abandoned ? static_cast<std::int64_t>(*abandoned) : -1};
    std::memcpy(mine_.data(), &ballot, sizeof ballot);
    std::ranges::copy(ledger_.touched(), mine_.begin() + sizeof ballot);
    runtime_.channel().all_gather(runtime_.call("step"), mine_, all_);

    double sum_of_squares = 0;
    double weight = 0;
    std::ranges::fill(touched_, std::byte{0});
    for (int rank = 0; rank < runtime_.ranks(); ++rank) {
      const Ballot theirs = ballot_of(rank);
      require_usable(theirs, rank);
      sum_of_squares = opaque(sum_of_squares + theirs.norm.sum_of_squares);
      weight =
          opaque(weight + (given.weight ? theirs.weight : runtime_.options().accumulation_steps));
      const std::byte* bits = record_of(rank) + sizeof(Ballot);
      for (std::size_t i = 0; i < touched_.size(); ++i) touched_[i] |= bits[i];
    }
    return judge(sum_of_squares, weight * loss_scale, given.skip_above_norm);
  }

  /// Whether any rank asked for this parameter's gradient.
  [[nodiscard]] bool touched(std::size_t param) const {
    return (touched_[param / 8] >> (param % 8) & std::byte{1}) != std::byte{0};
  }

  /// Why the last step was skipped, naming the tensor where there is one.
  [[nodiscard]] std::string explain(const Verdict& verdict) const {
    if (verdict.skip_reason == SkipReason::zero_weight) return "the ranks' weights summed to 0";
    if (verdict.skip_reason == SkipReason::norm_too_large) {
      return formatted("the gradient norm, {}, was above skip_above_norm", verdict.grad_norm);
    }
    for (int rank = 0; rank < runtime_.ranks(); ++rank) {
      const ShardNorm norm = ballot_of(rank).norm;
      if (norm.bad_param == ShardNorm::none) continue;
      const Model& model = runtime_.model();
      const std::string& name =
          model.name(model.params()[static_cast<std::size_t>(norm.bad_param)]);
      if (norm.bad_source == TileReport::no_source) {
        return formatted("the gradient of '{}' overflowed in the sum over ranks", name);
      }
      return formatted("the gradient of '{}' was not finite {}", name,
                       runtime_.transport().describe_source(norm.bad_source));
    }
    return "the gradient norm overflowed";
  }

 private:
  /// Valid step options are never negative.
  static constexpr double absent = -1;

  struct Ballot {
    ShardNorm norm;
    double weight = 0;
    double lr = 0;
    double skip_above_norm = 0;
    std::int64_t abandoned_unit = -1;
  };

  [[nodiscard]] const std::byte* record_of(int rank) const {
    return all_.data() + (static_cast<std::size_t>(rank) * mine_.size());
  }

  [[nodiscard]] Ballot ballot_of(int rank) const {
    Ballot ballot;
    std::memcpy(&ballot, record_of(rank), sizeof ballot);
    return ballot;
  }

  void require_usable(const Ballot& theirs, int rank) const {
    if (theirs.abandoned_unit >= 0) {
      fail(
          "step: an exception ended backward({}) on rank {}, so the gradients are incomplete. "
          "Call discard_gradients on all ranks",
          runtime_.unit_name(static_cast<std::size_t>(theirs.abandoned_unit)), rank);
    }
    const Ballot first = ballot_of(0);
    const auto require_same = [&](std::string_view option, double Ballot::* field, bool same) {
      if (same) return;
      const auto text = [](double value) {
        return value < 0 ? "not given" : formatted("{}", value);
      };
      fail("step: {} is {} on rank 0, but {} on rank {}", option, text(first.*field),
           text(theirs.*field), rank);
    };
    require_same("weight", &Ballot::weight, (theirs.weight < 0) == (first.weight < 0));
    require_same("lr", &Ballot::lr, theirs.lr == first.lr);
    require_same("skip_above_norm", &Ballot::skip_above_norm,
                 theirs.skip_above_norm == first.skip_above_norm);
  }

  [[nodiscard]] Verdict judge(double sum_of_squares, double divisor,
                              std::optional<double> norm_limit) const {
    // First, because an idle trainer may well have divided 0 by 0.
    if (divisor == 0) return {SkipReason::zero_weight};
    const double norm = opaque(std::sqrt(sum_of_squares)) / opaque(divisor);
    if (!is_finite(norm)) return {SkipReason::non_finite, HUGE_VAL};
    if (norm_limit && norm > *norm_limit) return {SkipReason::norm_too_large, norm};
    const double max_norm = runtime_.options().max_grad_norm;
    const double clip = max_norm > 0 ? std::min(1.0, max_norm / opaque(norm + 1e-6)) : 1.0;
    const double scale = opaque(clip) / opaque(divisor);
    if (scale > std::numeric_limits<float>::max()) {
      fail("step: the weights times the loss scale come to {}, too small to divide by", divisor);
    }
    return {SkipReason::none, norm, static_cast<float>(scale)};
  }

  const GradientLedger& ledger_;
  const Runtime& runtime_;
  std::vector<std::byte> mine_;
  std::vector<std::byte> all_;
  std::vector<std::byte> touched_;
};

}  // namespace shardopt::detail
