#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/model.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/tensor_view.hpp"

namespace shardopt {

struct SnapshotOptions {
  /// The rank that gets the copy.
  int root = 0;
  /// Copies the moving average instead of the weights.
  bool ema = false;
};

namespace detail {

struct WholeCopy {
  Model model;
  Device device;
  int root = 0;
  bool is_here = false;
  Allocation memory{};
  /// In bytes, by parameter.
  std::vector<std::int64_t> offsets{};
  std::vector<DType> types{};
};

}  // namespace detail

/// A whole copy of the weights on one rank's device, which that rank can read alone, to sample or
/// evaluate. It owns its memory, which is not in the plan, and training does not change it.
/// Every member is local.
template <Element T>
class Snapshot {
 public:
  /// Not public. `Optimizer::snapshot` makes one.
  explicit Snapshot(detail::WholeCopy copy) : copy_(std::move(copy)) {}

  /// True on the root, false on the other ranks.
  explicit operator bool() const { return copy_.is_here; }

  /// Valid while the snapshot lives, and aligned to 256 bytes. Throws UsageError on any rank but
  /// the root, or if the parameter has another type than `U`.
  template <Stored U = T>
  [[nodiscard]] TensorView<const U> weight(ParamId param) const& {
    const void* data = weight_data(param);
    detail::require_type(copy_.model, param, copy_.types[param.index()], dtype_of<U>);
    return {static_cast<const U*>(data), copy_.model.shape(param), copy_.device};
  }
  /// The view would outlive a temporary snapshot. Give the snapshot a name.
  template <Stored U = T>
  [[nodiscard]] TensorView<const U> weight(ParamId param) const&& = delete;

  /// Not public.
  [[nodiscard]] const void* weight_data(ParamId param) const {
    if (!*this) detail::fail("only rank {} holds this snapshot's weights", copy_.root);
    return copy_.memory.get() + copy_.offsets[copy_.model.index_of(param)];
  }

 private:
  detail::WholeCopy copy_;
};

}  // namespace shardopt
