#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/held_tensors.hpp"
#include "shardopt/detail/lease_desk.hpp"
#include "shardopt/detail/porter.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/runtime.hpp"
#include "shardopt/detail/state_arrays.hpp"
#include "shardopt/detail/tensor_courier.hpp"
#include "shardopt/detail/transport/together.hpp"
#include "shardopt/snapshot.hpp"

namespace shardopt::detail {

/// The user's calls that set and read whole tensors, outside the training loop. All are collective.
class WholeTensors {
 public:
  WholeTensors(LeaseDesk& desk, const StateArrays& state, const HeldTensors& held)
      : desk_(desk), runtime_(desk.runtime()), state_(state), held_(held) {}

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
      courier.from_rank_0(held_.reader_of(source), store);
    });
  }

  void initialize(ParamId param, const TensorCourier::ChunkFunction& fill) {
    if (!fill) fail("initialize: the function for '{}' is empty", runtime_.model().name(param));
    const auto fill_zeroed = [&](std::int64_t first, std::span<float> values) {
      std::ranges::fill(values, 0.0F);
      fill(first, values);
    };
    write("initialize", param, [&](TensorCourier& courier, const auto& store) {
      held_.weights().sharded ? courier.within_rank(fill_zeroed, store)
                              : courier.from_owners(fill_zeroed, store);
    });
  }

  std::vector<float> master(ParamId param) {
    const std::size_t index = runtime_.model().index_of(param);
    return gather("master_weight", param, held_.reader_of(held_.best_copy(index, false)));
  }

  std::vector<float> ema(ParamId param) {
    runtime_.blueprint().require_ema("ema_weight");
    return gather("ema_weight", param,
                  held_.reader_of(held_.best_copy(runtime_.model().index_of(param), true)));
  }

  std::vector<float> moment(ParamId param, std::size_t which) {
    if (runtime_.model().options(param).frozen) {
      fail("moment: '{}' is frozen, and has no moments", runtime_.model().name(param));
    }
    const std::size_t index = param.index();
    return gather("moment", param,
                  state_.is_coded()
                      ? decoder_of(index, which)
                      : held_.reader_of(state_.held(state_.slot_of_moment(which), index)),
                  which);
  }

  WholeCopy snapshot(int root, bool ema) {
    if (ema) runtime_.blueprint().require_ema("snapshot");
    if (root < 0 || root >= runtime_.ranks()) {
      fail("snapshot: root is {}, but the ranks are 0 to {}", root, runtime_.ranks() - 1);
    }
    return runtime_.channel().guarding_heap([&] { return copy_to(root, ema); });
  }

 private:
  WholeCopy copy_to(int root, bool ema) {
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
      held_.collect(
          call, index,
          held_.reader_of(ema ? held_.best_copy(index, true) : held_.weights().held(index)),
          [&](std::int64_t first, std::span<float> values) {
            porter.store(target, Values::of(first, values));
          });
    }
    return copy;
  }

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
    held_.weights().invalidate(runtime_.layout().params[index].unit);
    runtime_.channel().failing_together([&] {
      TensorCourier courier(runtime_, call, index);
      Porter porter(runtime_.backend());
      deliver(courier, [&](std::int64_t first, std::span<float> values) {
        held_.assign(porter, index, Values::of(first, values), true);
      });
    });
    runtime_.channel().barrier(call);
    desk_.mark_set(index);
  }

  std::vector<float> gather(std::string_view function, ParamId param,
                            const TensorCourier::ChunkFunction& read, std::size_t which = 0) {
    desk_.require_set(function, param);
    const Call call = runtime_.call(function, runtime_.model().name(param),
                                    (param.index() * max_moments) + which);
    runtime_.settle(call);
    return runtime_.channel().guarding_heap([&] { return copy_to_all(call, param, read); });
  }

  std::vector<float> copy_to_all(const Call& call, ParamId param,
                                 const TensorCourier::ChunkFunction& read) {
    const std::int64_t size = runtime_.model().shape(param).elements();
    std::vector<float> whole;
    allocate_together(runtime_.channel(), call, [&] {
      try {
        whole.resize(static_cast<std::size_t>(size));
      } catch (const std::bad_alloc&) {
        fail<MemoryError>("cannot allocate {} for a whole copy of '{}'", format_bytes(4 * size),
                          runtime_.model().name(param));
      }
    });
    held_.collect(call, param.index(), read, [&](std::int64_t first, std::span<float> values) {
      std::ranges::copy(values, whole.begin() + first);
    });
    return whole;
  }

  LeaseDesk& desk_;
  const Runtime& runtime_;
  const StateArrays& state_;
  const HeldTensors& held_;
};

}  // namespace shardopt::detail
