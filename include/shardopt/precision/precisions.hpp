#pragma once

#include <concepts>
#include <string_view>

#include "shardopt/detail/loss_scaler.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/options.hpp"

namespace shardopt {

/// A precision says in which type leases show weights and take gradients, and how the loss is
/// scaled. Master weights, moments and sums are fp32 in all of them. Trainers pick one of the
/// three: `Scaler` is the library's own.
template <class P>
concept PrecisionPolicy = requires(typename P::Scaler scaler, bool overflow) {
  requires Element<typename P::compute_type>;
  requires std::constructible_from<typename P::Scaler, const LossScaleOptions&>;
  { P::name } -> std::convertible_to<std::string_view>;
  { scaler.scale() } -> std::same_as<double>;
  { scaler.update(overflow) } -> std::same_as<bool>;
  { scaler.state() } -> std::same_as<detail::LossScaleState*>;
};

struct Fp32 {
  using compute_type = float;
  using Scaler = detail::NoLossScale;
  static constexpr std::string_view name = "Fp32";
};

/// The trainer multiplies its loss by `Optimizer::loss_scale()`, so that small gradients survive.
struct Fp16 {
  using compute_type = float16;
  using Scaler = detail::LossScaler;
  static constexpr std::string_view name = "Fp16";
};

struct Bf16 {
  using compute_type = bfloat16;
  using Scaler = detail::NoLossScale;
  static constexpr std::string_view name = "Bf16";
};

static_assert(PrecisionPolicy<Fp32> && PrecisionPolicy<Fp16> && PrecisionPolicy<Bf16>);

}  // namespace shardopt
