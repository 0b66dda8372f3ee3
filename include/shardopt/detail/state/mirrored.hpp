#pragma once

#include <cstdint>

#include "shardopt/detail/state/rank_context.hpp"

namespace shardopt::detail {

/// A small table that both the host and the device's kernels use. On the CPU it exists once.
template <class T>
class Mirrored {
 public:
  Mirrored(RankContext& context, std::int64_t count)
      : context_(context),
        count_(count),
        device_(context.planner.reserve(Arena::device, &MemoryUse::buffers, bytes(count))),
        host_(context.separate_memories()
                  ? context.planner.reserve(Arena::host, &MemoryUse::buffers, bytes(count))
                  : device_) {}

  [[nodiscard]] T* in(Space space) const {
    return (space == Space::host ? host_ : device_).template data<T>();
  }

  void upload(Stream stream) const { copy(Space::device, Space::host, {0, count_}, stream); }
  void download(Stream stream) const { download({0, count_}, stream); }
  void download(Range part, Stream stream) const { copy(Space::host, Space::device, part, stream); }

 private:
  static std::int64_t bytes(std::int64_t count) { return count * std::int64_t{sizeof(T)}; }

  void copy(Space target, Space source, Range part, Stream stream) const {
    if (context_.separate_memories()) {
      context_.device().copy(in(target) + part.begin, in(source) + part.begin, bytes(part.size()),
                             stream);
    }
  }

  const RankContext& context_;
  std::int64_t count_;
  Region device_;
  Region host_;
};

}  // namespace shardopt::detail
