#pragma once

#include <concepts>
#include <memory>

namespace shardopt::detail {

class Attachment;
class Errand;
class GradientLedger;
class HeldTensors;
class LeaseDesk;
class Runtime;
class StateArrays;
class WholeTensors;
struct LossScaleState;
struct StepTally;

/// An optimizer as checkpoints see it, for the length of one call: named ranges, and no policy.
struct NamedState {
  const Runtime& runtime;
  LeaseDesk& desk;
  const GradientLedger& ledger;
  const StateArrays& arrays;
  const HeldTensors& held;
  WholeTensors& tensors;
  StepTally& tally;
  Errand& background;
  std::weak_ptr<Attachment>& attachment;
  /// Null unless the scale is dynamic.
  LossScaleState* loss_scale = nullptr;
};

/// Any `Optimizer`.
template <class O>
concept HasNamedState = requires(O optimizer) {
  { optimizer.named_state() } -> std::same_as<NamedState>;
};

}  // namespace shardopt::detail
