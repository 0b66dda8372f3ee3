#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/lease_desk.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/state_arrays.hpp"
#include "shardopt/detail/tensor_courier.hpp"
#include "shardopt/detail/transport/allocate_together.hpp"
#include "shardopt/snapshot.hpp"

namespace shardopt::detail {

/// Sets and reads whole tensors, outside the training loop. It sees only what each rank holds of
/// them, and no stage. Every public member is collective.
class WholeTensors {
 public:
  /// How to reach the compute-type weights.
  struct Weights {
    bool sharded = false;
    std::function<Held(std::size_t param)> held;
    std::function<void(std::size_t unit)> invalidate;
  };

  WholeTensors(LeaseDesk& desk, const StateArrays& state, Weights weights)
      : desk_(desk), runtime_(desk.runtime()), state_(state), weights_(std::move(weights)) {}

  void set(ParamId param, const void* data, DType type, const Shape& shape, const Device& device) {
    const Model& model = runtime_.model();
    if (shape != model.shape(param)) {
      fail("set_weight: '{}' has shape {}, but the view has shape {}", model.name(param),
           to_string(model.shape(param)), to_string(shape));
    }
    if (device != Device() && device != runtime_.options().device) {
      fail("set_weight: the view of '{}' is on {}, but the optimizer is on {}", model.name(param),
           to_string(device), to_string(runtime_.options().device));
    }
    if (runtime_.rank() == 0 && data == nullptr && shape.elements() > 0) {
      fail("set_weight: the view of '{}' has a null pointer", model.name(param));
    }
    if (device != Device() && data != nullptr) {
      runtime_.backend().require_own(data, "set_weight: the view of '" + model.name(param) + "'");
    }
    // NOLINTNEXTLINE(*-const-cast): only read
    const Held source{
        static_cast<std::byte*>(const_cast<void*>(data)), {0, shape.elements()}, type};
    write("set_weight", param, [&](TensorCourier& courier, const auto& store) {
      courier.from_rank_0(
          [&](std::int64_t first, std::span<float> values) { courier.load(source, first, values); },
          store);
    });
  }

  void initialize(ParamId param, const TensorCourier::ChunkFunction& fill) {
    if (!fill) fail("initialize: the function for '{}' is empty", runtime_.model().name(param));
    const auto fill_zeroed = [&](std::int64_t first, std::span<float> values) {
      std::ranges::fill(values, 0.0F);
      fill(first, values);
    };
    write("initialize", param, [&](TensorCourier& courier, const auto& store) {
      weights_.sharded ? courier.within_rank(fill_zeroed, store)
                       : courier.from_owners(fill_zeroed, store);
    });
  }

  std::vector<float> master(ParamId param) {
    const std::size_t index = runtime_.model().index_of(param);
    const bool frozen = runtime_.layout().params[index].frozen;
    return gather("master_weight", param, frozen ? weights_.held(index) : state_.master(index));
  }

  std::vector<float> moment(ParamId param, std::size_t which) {
    if (runtime_.model().options(param).frozen) {
      fail("moment: '{}' is frozen, and has no moments", runtime_.model().name(param));
    }
    return gather("moment", param, state_.moment(param.index(), which), which);
  }

  WholeCopy snapshot(int root) {
    if (root < 0 || root >= runtime_.ranks()) {
      fail("snapshot: root is {}, but the ranks are 0 to {}", root, runtime_.ranks() - 1);
    }
    WholeCopy copy{runtime_.model(), runtime_.options().device, root};
    std::int64_t bytes = 0;
    for (const ParamId param : copy.model.params()) {
      desk_.require_set("snapshot", param);
      copy.offsets.push_back(bytes);
      bytes += runtime_.bytes(round_up(copy.model.shape(param).elements(), block_elements));
    }
    const Call call = runtime_.call("snapshot", formatted("root {}", root));
    runtime_.settle(call);
    const bool is_root = runtime_.rank() == root;
    allocate_together(runtime_.channel(), call, [&] {
      if (is_root) copy.memory = runtime_.backend().allocate(Space::device, bytes);
    });
    copy.is_here = is_root;
    for (const ParamId param : copy.model.params()) {
      const std::size_t index = param.index();
      const Held target{is_root ? copy.memory.get() + copy.offsets[index] : nullptr,
                        {0, is_root ? copy.model.shape(param).elements() : 0},
                        runtime_.compute()};
      collect(call, index, weights_.held(index),
              [&](TensorCourier& courier, std::int64_t first, std::span<float> values) {
                courier.store(target, first, values);
              });
    }
    return copy;
  }

 private:
  template <class Deliver>
  void write(std::string_view function, ParamId param, const Deliver& deliver) {
    const std::size_t index = runtime_.model().index_of(param);
    runtime_.channel().throw_if_failed();
    desk_.require_none_open(function);
    const Call call = runtime_.call(function, runtime_.model().name(param), index);
    runtime_.settle(call);
    const ParamLayout& layout = runtime_.layout().params[index];
    weights_.invalidate(layout.unit);
    runtime_.channel().failing_together([&] {
      TensorCourier courier(runtime_, call, index);
      deliver(courier, [&](std::int64_t first, std::span<float> values) {
        courier.store(weights_.held(index), first, values);
        if (!layout.frozen) courier.store(state_.master(index), first, values);
      });
    });
    runtime_.channel().barrier(call);
    desk_.mark_set(index);
  }

  template <class Consume>
  void collect(const Call& call, std::size_t param, const Held& source,
               const Consume& consume) const {
    runtime_.channel().failing_together([&] {
      TensorCourier courier(runtime_, call, param);
      courier.from_owners(
          [&](std::int64_t first, std::span<float> values) { courier.load(source, first, values); },
          [&](std::int64_t first, std::span<float> values) { consume(courier, first, values); });
    });
  }

  std::vector<float> gather(std::string_view function, ParamId param, const Held& source,
                            std::size_t which = 0) {
    desk_.require_set(function, param);
    std::vector<float> whole(static_cast<std::size_t>(runtime_.model().shape(param).elements()));
    const Call call = runtime_.call(function, runtime_.model().name(param),
                                    (param.index() * max_moments) + which);
    runtime_.settle(call);
    collect(call, param.index(), source,
            [&](TensorCourier& /*courier*/, std::int64_t first, std::span<float> values) {
              std::ranges::copy(values, whole.begin() + first);
            });
    return whole;
  }

  LeaseDesk& desk_;
  const Runtime& runtime_;
  const StateArrays& state_;
  Weights weights_;
};

}  // namespace shardopt::detail
