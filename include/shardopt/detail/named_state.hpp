#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "shardopt/detail/attachment.hpp"
#include "shardopt/detail/errand.hpp"
#include "shardopt/detail/lease_desk.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/state_arrays.hpp"
#include "shardopt/detail/step_counts.hpp"
#include "shardopt/detail/whole_tensors.hpp"
#include "shardopt/precision/loss_scaler.hpp"

namespace shardopt::detail {

/// An optimizer as checkpoints see it, for the length of one call: named ranges, and no policy.
struct NamedState {
  const Runtime& runtime;
  LeaseDesk& desk;
  const StateArrays& arrays;
  WholeTensors& tensors;
  StepTally& tally;
  Errand& background;
  std::weak_ptr<Attachment>& attachment;
  /// Null unless the scale is dynamic.
  LossScaleState* loss_scale = nullptr;
};

}  // namespace shardopt::detail
