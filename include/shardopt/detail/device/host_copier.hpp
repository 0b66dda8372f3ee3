#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/detail/device/disk_arena.hpp"
#include "shardopt/detail/ops/simd.hpp"
#include "shardopt/numbers.hpp"

namespace shardopt::detail {

/// The part of one parameter that this rank holds in one array, wherever that lies.
struct LocalTensor {
  /// The address of element `elements.begin`.
  std::byte* data = nullptr;
  Range elements;
  DType type = DType::fp32;

  [[nodiscard]] std::byte* address(std::int64_t element) const {
    return data + ((element - elements.begin) * size_of(type));
  }
};

/// Consecutive elements of a parameter, in host memory.
struct Values {
  const std::byte* data = nullptr;
  Range elements;
  DType type = DType::fp32;

  static Values of(std::int64_t first, std::span<const float> floats) {
    return {std::as_bytes(floats).data(), {first, first + std::ssize(floats)}};
  }
};

/// On the host. One of the two types is fp32, which holds each integer exactly.
inline void convert(void* target, DType type, const Values& values) {
  const std::int64_t count = values.elements.size();
  if (!is_integer(type) && !is_integer(values.type))
    return cpu_kernels::add({target, type, values.data, values.type, count}, {0, count});
  auto* bytes = static_cast<std::byte*>(target);
  for (std::int64_t i = 0; i < count; ++i) {
    float value = 0;
    if (is_integer(type)) {
      std::memcpy(&value, values.data + (4 * i), sizeof value);
      bytes[i] = static_cast<std::byte>(static_cast<int>(value));
    } else {
      const int byte = std::to_integer<int>(values.data[i]);
      value = static_cast<float>(values.type == DType::int8 && byte > 127 ? byte - 256 : byte);
      std::memcpy(bytes + (4 * i), &value, sizeof value);
    }
  }
}

/// Rounds values to another element type. A result is valid until the next call.
class Converter {
 public:
  Values operator()(const Values& values, DType type) {
    if (values.type == type) return values;
    return into(narrow_, into(wide_, values, DType::fp32), type);
  }

 private:
  static Values into(std::vector<std::byte>& room, const Values& values, DType type) {
    if (values.type == type) return values;
    const std::int64_t count = values.elements.size();
    room.resize(static_cast<std::size_t>(count * size_of(type)));
    convert(room.data(), type, values);
    return {room.data(), values.elements, type};
  }

  std::vector<std::byte> wide_;
  std::vector<std::byte> narrow_;
};

/// Copies chunks between host memory and what a rank holds. Each call waits for its copy.
class HostCopier {
 public:
  explicit HostCopier(DeviceContext& device) : device_(device) {}

  /// Reads `floats`, all of which `source` must hold.
  void load(const LocalTensor& source, std::int64_t first, std::span<float> floats) {
    const std::int64_t count = std::ssize(floats);
    raw_.resize(static_cast<std::size_t>(count * size_of(source.type)));
    copy(raw_.data(), source.address(first), std::ssize(raw_));
    convert(floats.data(), DType::fp32, {raw_.data(), {0, count}, source.type});
  }

  /// Writes those of `values` that `target` holds.
  void store(const LocalTensor& target, const Values& values) {
    const Range part = values.elements.within(target.elements);
    if (part.empty()) return;
    const std::int64_t skipped = (part.begin - values.elements.begin) * size_of(values.type);
    const Values converted = convert_({values.data + skipped, part, values.type}, target.type);
    copy(target.address(part.begin), converted.data, part.size() * size_of(target.type));
  }

  /// On the trainer's stream, which may still be producing a tensor that the user passed in.
  void copy(void* target, const void* source, std::int64_t bytes) const {
    const DiskArena* disk = device_.disk.get();
    auto* to = static_cast<std::byte*>(target);
    const auto* from = static_cast<const std::byte*>(source);
    if (disk != nullptr && disk->holds(to)) return disk->write(to, from, bytes);
    if (disk != nullptr && disk->holds(from)) return disk->read(to, from, bytes);
    device_.copy(target, source, bytes, Stream::trainer);
    device_.synchronize();
  }

  /// By copying, since a device fills only its own memory.
  void zero(std::byte* target, std::int64_t bytes) const {
    const std::vector<std::byte> zeros(std::size_t{1} << 16U);
    Range{0, bytes}.in_chunks(std::ssize(zeros), [&](Range part) {
      copy(target + part.begin, zeros.data(), part.size());
    });
  }

 private:
  DeviceContext& device_;
  std::vector<std::byte> raw_;
  Converter convert_;
};

}  // namespace shardopt::detail
