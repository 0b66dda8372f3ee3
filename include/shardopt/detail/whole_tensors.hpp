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
#include "shardopt/detail/porter.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/state_arrays.hpp"
#include "shardopt/detail/tensor_courier.hpp"
#include "shardopt/detail/transport/together.hpp"
#include "shardopt/snapshot.hpp"

namespace shardopt::detail {

/// Sets and reads whole tensors, outside the training loop. It sees only what each rank holds of
/// them, and no stage. Public members are collective, unless marked.
class WholeTensors {
 public:
  /// How to reach the compute-type weights.
  struct Weights {
    bool sharded = false;
    std::function<Held(std::size_t param)> held;
    std::function<void(std::size_t unit)> invalidate;
    /// Collective. Shows the other ranks the trainable shard that this one has written.
    std::function<void(std::size_t unit)> publish;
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
      courier.from_rank_0(reader_of(source), store);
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
    return gather("master_weight", param, reader_of(best_copy(index, false)));
  }

  std::vector<float> ema(ParamId param) {
    runtime_.blueprint().require_ema("ema_weight");
    return gather("ema_weight", param,
                  reader_of(best_copy(runtime_.model().index_of(param), true)));
  }

  std::vector<float> moment(ParamId param, std::size_t which) {
    if (runtime_.model().options(param).frozen) {
      fail("moment: '{}' is frozen, and has no moments", runtime_.model().name(param));
    }
    const std::size_t index = param.index();
    return gather("moment", param,
                  state_.is_coded() ? decoder_of(index, which)
                                    : reader_of(state_.held(state_.slot_of_moment(which), index)),
                  which);
  }

  WholeCopy snapshot(int root, bool ema) {
    if (ema) runtime_.blueprint().require_ema("snapshot");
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
    const Call call = runtime_.call("snapshot", formatted("root {}{}", root, ema ? ", ema" : ""));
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
      Porter porter(runtime_.backend());
      collect(call, index, reader_of(ema ? best_copy(index, true) : weights_.held(index)),
              [&](std::int64_t first, std::span<float> values) {
                porter.store(target, Values::of(first, values));
              });
    }
    return copy;
  }

  // For checkpoints too. The ranks must have settled, and only `collect` is collective.

  [[nodiscard]] const Weights& weights() const { return weights_; }

  /// The master weight or its average. A frozen parameter has only its weight.
  [[nodiscard]] Held best_copy(std::size_t param, bool ema) const {
    if (runtime_.layout().params[param].frozen) return weights_.held(param);
    return ema ? state_.ema(param) : state_.master(param);
  }

  /// Makes `values` the weight, master and perhaps average of those elements that this rank holds.
  void assign(Porter& porter, std::size_t param, const Values& values, bool ema) const {
    porter.store(weights_.held(param), values);
    if (runtime_.layout().params[param].frozen) return;
    porter.store(state_.master(param), values);
    if (ema) porter.store(state_.ema(param), values);
  }

  [[nodiscard]] TensorCourier::ChunkFunction reader_of(const Held& source) const {
    return [source, porter = Porter(runtime_.backend())](std::int64_t first,
                                                         std::span<float> values) mutable {
      porter.load(source, first, values);
    };
  }

  /// Each rank calls `read` for its own piece, and every rank `consume` for all, in no fixed order.
  void collect(const Call& call, std::size_t param, const TensorCourier::ChunkFunction& read,
               const TensorCourier::ChunkFunction& consume) const {
    runtime_.channel().failing_together(
        [&] { TensorCourier(runtime_, call, param).from_owners(read, consume); });
  }

 private:
  [[nodiscard]] TensorCourier::ChunkFunction decoder_of(std::size_t param,
                                                        std::size_t moment) const {
    return [=, this](std::int64_t first, std::span<float> values) {
      const std::size_t slot = state_.slot_of_moment(moment);
      const std::int64_t count = std::ssize(values);
      std::vector<Code> codes(values.size());
      std::vector<float> peaks(static_cast<std::size_t>(divide_up(count, block_elements)));
      const Porter porter(runtime_.backend());
      porter.copy(codes.data(), state_.address(slot, param, first), count);
      porter.copy(peaks.data(), state_.address(slot + 1, param, first),
                  state_.slots()[slot + 1].bytes(count));
      for (std::int64_t i = 0; i < count; ++i) {
        values[static_cast<std::size_t>(i)] = static_cast<float>(decode(
            runtime_.blueprint().policies.codings[moment], portable::load_code(codes.data(), i),
            portable::load<float>(peaks.data(), i / block_elements)));
      }
    };
  }

  template <class Deliver>
  void write(std::string_view function, ParamId param, const Deliver& deliver) {
    const std::size_t index = runtime_.model().index_of(param);
    runtime_.channel().throw_if_failed();
    desk_.require_none_open(function);
    const Call call = runtime_.call(function, runtime_.model().name(param), index);
    runtime_.settle(call);
    weights_.invalidate(runtime_.layout().params[index].unit);
    runtime_.channel().failing_together([&] {
      TensorCourier courier(runtime_, call, index);
      Porter porter(runtime_.backend());
      deliver(courier, [&](std::int64_t first, std::span<float> values) {
        assign(porter, index, Values::of(first, values), true);
      });
    });
    runtime_.channel().barrier(call);
    desk_.mark_set(index);
  }

  std::vector<float> gather(std::string_view function, ParamId param,
                            const TensorCourier::ChunkFunction& read, std::size_t which = 0) {
    desk_.require_set(function, param);
    std::vector<float> whole(static_cast<std::size_t>(runtime_.model().shape(param).elements()));
    const Call call = runtime_.call(function, runtime_.model().name(param),
                                    (param.index() * max_moments) + which);
    runtime_.settle(call);
    collect(call, param.index(), read, [&](std::int64_t first, std::span<float> values) {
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
