#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/device/host_copier.hpp"
#include "shardopt/detail/engine/engine.hpp"
#include "shardopt/detail/engine/gather_tensor.hpp"
#include "shardopt/detail/state/lent_arrays.hpp"

namespace shardopt::detail {

/// A whole tensor that rank 0 has, on its way to all ranks.
class GivenTensor {
 public:
  /// Local. Throws UsageError if the view does not fit the parameter.
  GivenTensor(const RankContext& context, std::string_view function, ParamId param,
              const UntypedView& view)
      : context_(context),
        // NOLINTNEXTLINE(*-const-cast): only read
        source_{static_cast<std::byte*>(const_cast<void*>(view.data)),
                {0, view.shape.elements()},
                view.type},
        copier_(context.device()) {
    const std::string& name = context.model.name(param);
    if (view.shape != context.model.shape(param)) {
      fail("{}: '{}' has shape {}, but the view has shape {}", function, name,
           to_string(context.model.shape(param)), to_string(view.shape));
    }
    if (view.device != Device() && view.device != context.options.device) {
      fail("{}: the view of '{}' is on {}, but the optimizer is on {}", function, name,
           to_string(view.device), to_string(context.options.device));
    }
    if (context.rank == 0 && view.data == nullptr && view.shape.elements() > 0)
      fail("{}: the view of '{}' has a null pointer", function, name);
    if (view.device != Device() && view.data != nullptr)
      context.device().require_own(view.data, formatted("{}: the view of '{}'", function, name));
  }

  /// Collective. All ranks throw the UsageError that `inspect` throws on rank 0.
  void check(const Call& call, const ChunkFunction& inspect) {
    together<UsageError>(context_.group(), call, [&] {
      for_each_chunk(context_.rank == 0 ? source_.elements : Range{},
                     [&](std::int64_t first, std::span<float> values) {
                       copier_.load(source_, first, values);
                       inspect(first, values);
                     });
    });
  }

  /// Collective.
  void broadcast(const Call& call, const ChunkFunction& store) {
    for_each_chunk(source_.elements, [&](std::int64_t first, std::span<float> values) {
      if (context_.rank == 0) copier_.load(source_, first, values);
      context_.group().broadcast(call, std::as_writable_bytes(values), 0);
      store(first, values);
    });
  }

  /// Collective. The same, but each rank gets only the elements that it `wants`.
  void scatter(const Call& call, LentArrays& lent, Range wants, const ChunkFunction& store) {
    if (!lent.is_served()) return broadcast(call, store);
    const auto bytes = [&](Range elements) {
      return Range{elements.begin * size_of(source_.type), elements.end * size_of(source_.type)};
    };
    const DType type = context_.group().all_values(call, source_.type).front();
    source_.type = type;
    const LentArrays::Bytes all(
        source_.data,
        context_.rank == 0 ? static_cast<std::size_t>(bytes(source_.elements).end) : 0);
    const LentArrays::Loan loan(lent, all);
    context_.group().barrier(call);
    std::vector<std::byte> raw;
    for_each_chunk(wants, [&](std::int64_t first, std::span<float> values) {
      const Range chunk{first, first + std::ssize(values)};
      raw.resize(static_cast<std::size_t>(bytes(chunk).size()));
      lent.read(0, LentArrays::Loan::key, bytes(chunk), raw.data());
      convert(values.data(), DType::fp32, {raw.data(), chunk, type});
      store(first, values);
    });
    context_.group().barrier(call);
  }

 private:
  const RankContext& context_;
  LocalTensor source_;
  HostCopier copier_;
};

}  // namespace shardopt::detail
