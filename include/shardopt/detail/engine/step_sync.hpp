#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/engine/grad_tracker.hpp"
#include "shardopt/detail/engine/model_parts.hpp"
#include "shardopt/detail/ops/exact_float.hpp"
#include "shardopt/detail/state/grad_shard.hpp"
#include "shardopt/detail/state/rank_context.hpp"
#include "shardopt/step.hpp"

namespace shardopt::detail {

/// What all ranks conclude about a step.
struct StepDecision {
  SkipReason skip_reason = SkipReason::none;
  double grad_norm = 0;
  /// Averages, unscales and clips the gradient sums.
  float gradient_scale = 0;
  /// No element is larger after that.
  double largest_gradient = 0;
  /// What averages and unscales.
  double divisor = 0;
};

/// The one exchange of a step. Each rank tells all others its share of the norm, its step options,
/// its rates and which gradients it asked for. All then hold the same facts, and decide alike. If
/// the model has several parts, those then tell each other their totals.
class StepSync {
 public:
  StepSync(const RankContext& context, const GradTracker& grads, const ModelParts& parts)
      : grads_(grads),
        parts_(parts),
        context_(context),
        touched_at_(sizeof(RankStepInfo) + (context.groups.all().size() * sizeof(double))),
        mine_(touched_at_ + grads.touched().size()),
        all_(mine_.size() * static_cast<std::size_t>(context_.world_size)),
        touched_(grads.touched().size()),
        totals_(static_cast<std::size_t>(parts.count())) {
    for (const RuleInfo& rule : context.groups.rules())
      largest_gradient_ = std::min(largest_gradient_, rule.largest_gradient);
  }

  /// Collective. Throws UsageError on all ranks if the step must not be tried.
  StepDecision decide(const ShardNorm& norm, const StepOptions& given,
                      std::span<const double> rates, double loss_scale, bool is_scale_unread) {
    const std::optional<std::size_t> abandoned = grads_.abandoned_unit();
    const RankStepInfo info{norm,
                            given.weight.value_or(absent),
                            given.tensor_norms ? 1 : absent,
                            given.skip_above_norm.value_or(absent),
                            given.max_grad_norm.value_or(absent),
                            abandoned ? static_cast<std::int64_t>(*abandoned) : -1,
                            grads_.most_passes(),
                            is_scale_unread ? 0 : 1};
    std::memcpy(mine_.data(), &info, sizeof info);
    std::ranges::copy(std::as_bytes(rates), mine_.begin() + sizeof info);
    std::ranges::copy(grads_.touched(), mine_.data() + touched_at_);
    const Call call = context_.call("step");
    context_.group().all_gather(call, mine_, all_);
    PartTotals own{info, loss_scale, largest_gradient_};
    parts_.in_all_parts<UsageError>(call, [&] { add_up_ranks(own, given); });
    parts_.all_gather(call, own, totals_);

    double sum_of_squares = 0;
    double largest_gradient = largest_gradient_;
    for (int part = 0; const PartTotals& theirs : totals_) {
      if (part > 0) require_same_in(part, theirs);
      sum_of_squares = opaque(sum_of_squares + theirs.step.norm.sum_of_squares);
      largest_gradient = std::min(largest_gradient, theirs.largest_gradient);
      ++part;
    }
    const double divisor = own.step.weight * loss_scale;
    StepDecision decision = conclude(sum_of_squares, divisor, largest_gradient, given);
    decision.divisor = divisor;
    return decision;
  }

  /// Whether any rank asked for this parameter's gradient.
  [[nodiscard]] bool touched(std::size_t param) const {
    return (touched_[param / 8] >> (param % 8) & std::byte{1}) != std::byte{0};
  }

  /// The first parameter in the model's order whose gradient was not finite in the last step.
  [[nodiscard]] std::optional<ParamId> non_finite() const {
    if (first_bad_.bad_param == ShardNorm::none) return std::nullopt;
    return context_.model.params()[static_cast<std::size_t>(first_bad_.bad_param)];
  }

  /// Why the last step was skipped, naming the tensor where there is one.
  [[nodiscard]] std::string explain(const StepDecision& decision) const {
    if (decision.skip_reason == SkipReason::zero_weight) return "the ranks' weights summed to 0";
    if (decision.skip_reason == SkipReason::norm_too_large) {
      return formatted("the gradient norm, {}, was {}", decision.grad_norm,
                       decision.largest_gradient > 0 ? "too large for fp32. Set max_grad_norm"
                                                     : "above skip_above_norm");
    }
    for (int part = 0; !non_finite() && part < parts_.count(); ++part) {
      if (totals_[static_cast<std::size_t>(part)].step.norm.bad_param != ShardNorm::none) {
        return formatted("a gradient was not finite in the part of the model that rank {} holds",
                         parts_.world_rank(part));
      }
    }
    if (!non_finite()) return "the gradient norm overflowed";
    const std::string& name = context_.model.name(*non_finite());
    if (first_bad_.bad_source == TileReport::no_source) {
      return formatted("the gradient of '{}' overflowed in the sum over ranks", name);
    }
    const Range members = context_.collectives().members_in(
        first_bad_.bad_source, context_.is_hybrid() ? Scope::replicas : Scope::shard_group);
    const int each = context_.is_hybrid() ? context_.shard_size : 1;
    const int first = named(each * static_cast<int>(members.begin));
    const int last = named((each * static_cast<int>(members.end)) - 1);
    return formatted("the gradient of '{}' was not finite on {}", name,
                     first == last
                         ? formatted("rank {}", first)
                         : formatted("one of ranks {} to {}, or in their sum", first, last));
  }

 private:
  /// Valid step options are never negative.
  static constexpr double absent = -1;

  struct RankStepInfo {
    ShardNorm norm;
    double weight = 0;
    double tensor_norms = 0;
    double skip_above_norm = 0;
    double max_grad_norm = 0;
    std::int64_t abandoned_unit = -1;
    std::int64_t passes = 0;
    std::int64_t knows_scale = 0;
  };

  /// `step` has the norm and the weight of all the part's ranks.
  struct PartTotals {
    RankStepInfo step;
    double loss_scale = 0;
    double largest_gradient = 0;
  };

  [[nodiscard]] int named(int rank) const { return context_.group().world_rank(rank); }

  void add_up_ranks(PartTotals& totals, const StepOptions& given) {
    double sum_of_squares = 0;
    double weight = 0;
    std::int64_t passes = 0;
    bool knows_scale = false;
    first_bad_ = {};
    std::ranges::fill(touched_, std::byte{0});
    for (int rank = 0; rank < context_.world_size; ++rank) {
      const RankStepInfo theirs = info_of(rank);
      require_usable(theirs, rank);
      passes = std::max(passes, theirs.passes);
      knows_scale = knows_scale || theirs.knows_scale != 0;
      first_bad_.note_bad(theirs.norm.bad_param, theirs.norm.bad_source);
      sum_of_squares = opaque(sum_of_squares + theirs.norm.sum_of_squares);
      weight =
          opaque(weight + (given.weight ? theirs.weight : context_.options.accumulation_steps));
      const std::byte* bits = record_of(rank) + touched_at_;
      for (std::size_t i = 0; i < touched_.size(); ++i) touched_[i] |= bits[i];
    }
    if (const int wanted = context_.options.accumulation_steps;
        !given.weight && passes > 0 && passes < wanted) {
      fail(
          "step: accumulation_steps is {}, but only {} backward passes have run. Call step after "
          "the last, or give it their number as its weight",
          wanted, passes);
    }
    // Only the last stage of a pipeline has a loss.
    if (passes > 0 && !knows_scale && parts_.count() == 1)
      fail("step: no rank has called loss_scale(). With Fp16, multiply the loss by it");
    totals.step.norm = {sum_of_squares, first_bad_.bad_param};
    totals.step.weight = weight;
  }

  static void require_same(std::string_view option, double first, double other, int first_rank,
                           int other_rank) {
    if (first == other) return;
    const auto text = [](double value) { return value < 0 ? "not given" : formatted("{}", value); };
    fail("step: {} is {} on rank {}, but {} on rank {}", option, text(first), first_rank,
         text(other), other_rank);
  }

  void require_same_in(int part, const PartTotals& theirs) const {
    const PartTotals& first = totals_.front();
    const auto compare = [&](std::string_view option, double one, double other) {
      require_same(option, one, other, parts_.world_rank(0), parts_.world_rank(part));
    };
    compare("the weight of all ranks of the part", first.step.weight, theirs.step.weight);
    compare("skip_above_norm", first.step.skip_above_norm, theirs.step.skip_above_norm);
    compare("max_grad_norm", first.step.max_grad_norm, theirs.step.max_grad_norm);
    compare("the loss scale", first.loss_scale, theirs.loss_scale);
  }

  [[nodiscard]] const std::byte* record_of(int rank) const {
    return all_.data() + (static_cast<std::size_t>(rank) * mine_.size());
  }

  [[nodiscard]] RankStepInfo info_of(int rank) const {
    RankStepInfo info;
    std::memcpy(&info, record_of(rank), sizeof info);
    return info;
  }

  [[nodiscard]] double rate_of(int rank, std::size_t group) const {
    double rate = 0;
    std::memcpy(&rate, record_of(rank) + sizeof(RankStepInfo) + (group * sizeof rate), sizeof rate);
    return rate;
  }

  void require_usable(const RankStepInfo& theirs, int rank) const {
    if (theirs.abandoned_unit >= 0) {
      fail(
          "step: an exception ended backward({}) on rank {}, so the gradients are incomplete. "
          "Call discard_gradients on all ranks",
          context_.unit_name(static_cast<std::size_t>(theirs.abandoned_unit)), named(rank));
    }
    const RankStepInfo first = info_of(0);
    const auto compare = [&](std::string_view option, double RankStepInfo::* field) {
      require_same(option, first.*field, theirs.*field, named(0), named(rank));
    };
    if ((theirs.weight < 0) != (first.weight < 0)) compare("weight", &RankStepInfo::weight);
    compare("tensor_norms", &RankStepInfo::tensor_norms);
    compare("skip_above_norm", &RankStepInfo::skip_above_norm);
    compare("max_grad_norm", &RankStepInfo::max_grad_norm);
    for (std::size_t group = 0; group < context_.groups.all().size(); ++group) {
      if (rate_of(rank, group) == rate_of(0, group)) continue;
      fail("step: lr is {} on rank {}, but {} on rank {}{}", rate_of(0, group), named(0),
           rate_of(rank, group), named(rank), context_.groups.all()[group].where());
    }
  }

  [[nodiscard]] StepDecision conclude(double sum_of_squares, double divisor,
                                      double largest_gradient, const StepOptions& given) const {
    // First, because an idle trainer may well have divided 0 by 0.
    if (divisor == 0) return {SkipReason::zero_weight};
    const double norm = opaque(std::sqrt(sum_of_squares)) / opaque(divisor);
    if (!is_finite(norm)) return {SkipReason::non_finite, HUGE_VAL};
    if (given.skip_above_norm && norm > *given.skip_above_norm)
      return {SkipReason::norm_too_large, norm};
    const double max_norm = given.max_grad_norm.value_or(context_.options.max_grad_norm);
    const double clip = max_norm > 0 ? std::min(1.0, max_norm / opaque(norm + 1e-6)) : 1.0;
    const double scale = opaque(clip) / opaque(divisor);
    if (scale > std::numeric_limits<float>::max()) {
      fail("step: the weights times the loss scale come to {}, too small to divide by", divisor);
    }
    // No element exceeds the norm, and each sum was finite before it was scaled.
    const double largest = std::min(norm * clip, scale * std::numeric_limits<float>::max());
    const bool fits = largest <= largest_gradient;
    return {fits ? SkipReason::none : SkipReason::norm_too_large, norm, static_cast<float>(scale),
            largest};
  }

  const GradTracker& grads_;
  const ModelParts& parts_;
  const RankContext& context_;
  /// A rank's record is a RankStepInfo, a rate for each group and, from here, a bit per parameter.
  std::size_t touched_at_;
  std::vector<std::byte> mine_;
  std::vector<std::byte> all_;
  std::vector<std::byte> touched_;
  std::vector<PartTotals> totals_;
  ShardNorm first_bad_;
  double largest_gradient_ = std::numeric_limits<float>::max();
};

}  // namespace shardopt::detail
