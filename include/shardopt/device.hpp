#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace shardopt {

namespace detail {
class DeviceContext;
}

enum class DeviceKind : std::uint8_t { cpu, cuda };

/// Gives so many bytes of a device's memory, on a multiple of 256, or null if there is no room.
/// They need only be ready for the trainer's stream. The owner is dropped once no stream uses them,
/// and on any thread.
using Allocator = std::function<std::shared_ptr<std::byte>(std::int64_t bytes)>;

/// Where tensors live and kernels run. Owns nothing. The default is the CPU, and
/// `cuda::device` gives a GPU. Every member is local, and none throws.
class Device {
 public:
  /// Not public.
  using Opener = std::unique_ptr<detail::DeviceContext> (*)(const Device&);

  Device() = default;
  /// Not public: back ends wrap it in a function of their own.
  Device(DeviceKind kind, int index, void* stream, Opener open)
      : kind_(kind), index_(index), stream_(stream), opener_(open) {}

  [[nodiscard]] DeviceKind kind() const { return kind_; }
  [[nodiscard]] int index() const { return index_; }
  /// The trainer's stream, on which leases begin and end.
  [[nodiscard]] void* stream() const { return stream_; }
  /// Not public.
  [[nodiscard]] Opener opener() const { return opener_; }

  /// The same memory, whatever the streams.
  bool operator==(const Device& other) const {
    return kind_ == other.kind_ && index_ == other.index_;
  }

 private:
  DeviceKind kind_ = DeviceKind::cpu;
  int index_ = 0;
  void* stream_ = nullptr;
  Opener opener_ = nullptr;
};

/// As in "cpu" and "cuda:1".
inline std::string to_string(const Device& device) {
  return device.kind() == DeviceKind::cpu ? "cpu" : "cuda:" + std::to_string(device.index());
}

}  // namespace shardopt
