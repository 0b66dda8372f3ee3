#pragma once

#include <cstddef>
#include <cstdint>

#include "shardopt/detail/blueprint.hpp"
#include "shardopt/detail/runtime.hpp"

namespace shardopt::detail {

/// A small table that both the host and the device's kernels use. On the CPU it exists once.
template <class T>
class Mirrored {
 public:
  struct Plan {
    Plan(Blueprint& blueprint, std::int64_t count)
        : bytes(count * static_cast<std::int64_t>(sizeof(T))),
          device(blueprint.reserve(Arena::device, &MemoryUse::buffers, bytes)),
          host(blueprint.separate_memories()
                   ? blueprint.reserve(Arena::host, &MemoryUse::buffers, bytes)
                   : device) {}

    std::int64_t bytes;
    Region device;
    Region host;
  };

  Mirrored(const Plan& plan, const Runtime& runtime)
      : backend_(runtime.backend()),
        bytes_(plan.bytes),
        device_(runtime.at<T>(plan.device)),
        host_(runtime.at<T>(plan.host)) {}

  [[nodiscard]] T* in(Space space) const { return space == Space::host ? host_ : device_; }

  void upload(Stream stream) const {
    if (host_ != device_) backend_.copy(device_, host_, bytes_, stream);
  }

  void download(Stream stream) const {
    if (host_ != device_) backend_.copy(host_, device_, bytes_, stream);
  }

 private:
  Backend& backend_;
  std::int64_t bytes_;
  T* device_;
  T* host_;
};

}  // namespace shardopt::detail
