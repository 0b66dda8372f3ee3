#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardopt/detail/device/host_copier.hpp"
#include "shardopt/detail/state/rank_context.hpp"

namespace shardopt::detail {

/// The fp32 values of the frozen weights that leases show rounded. Training never reads them, so
/// at every stage a rank has only its own shard, in host memory.
class FrozenMasters {
 public:
  explicit FrozenMasters(RankContext& context)
      : context_(context), starts_(context.layout.params.size()) {
    std::vector<std::int64_t> by_shard(static_cast<std::size_t>(context.shards));
    for (std::size_t param = 0; param < starts_.size(); ++param) {
      if (!has(param)) continue;
      starts_[param] = by_shard[static_cast<std::size_t>(context.shard)];
      for (int shard = 0; std::int64_t& elements : by_shard)
        elements += context.layout.piece(param, shard++).size();
    }
    // All ranks have one plan.
    values_ = context.planner.reserve(Arena::pageable, &MemoryUse::master,
                                      std::ranges::max(by_shard) * size_of(DType::fp32));
  }

  [[nodiscard]] bool has(std::size_t param) const {
    const ParamOptions& options = context_.model.options(context_.model.params()[param]);
    const DType type = context_.layout.segment_of(param).type;
    return options.frozen && options.keeps_master && size_of(type) == 2;
  }

  [[nodiscard]] LocalTensor local(std::size_t param) const {
    const Range own = context_.layout.piece(param, context_.shard);
    if (own.empty()) return {nullptr, own};
    return {values_.data() + (starts_[param] * size_of(DType::fp32)), own};
  }

 private:
  const RankContext& context_;
  /// By parameter, in elements.
  std::vector<std::int64_t> starts_;
  Region values_;
};

}  // namespace shardopt::detail
