#pragma once

// LibTorch's types and devices, and shardopt's.

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/types.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/device.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/shape.hpp"

namespace shardopt::detail::libtorch {

inline torch::TensorOptions tensor_options(DType type, const Device& device) {
  constexpr std::array types = {torch::kFloat32, torch::kFloat16, torch::kBFloat16, torch::kInt8,
                                torch::kUInt8};
  const auto options = torch::dtype(types[static_cast<std::size_t>(type)]);
  if (device.kind() == DeviceKind::cpu) return options.device(torch::kCPU);
  return options.device(torch::kCUDA, static_cast<torch::DeviceIndex>(device.index()));
}

inline bool is_quantized(const torch::Tensor& tensor) {
  return tensor.scalar_type() == torch::kInt8 || tensor.scalar_type() == torch::kUInt8;
}

inline torch::IntArrayRef sizes(const Shape& shape) { return {shape.begin(), shape.end()}; }

inline const void* storage_of(const torch::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

/// Dense, and on the CPU.
inline torch::Tensor on_host(const torch::Tensor& tensor, torch::ScalarType type) {
  return tensor.detach().to(torch::kCPU, type).contiguous();
}

inline void* current_stream(torch::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
}

/// A lease orders its buffers on one stream, so work on another could read them too early.
inline void require_current_stream(const Device& device) {
  if (device.kind() == DeviceKind::cpu) return;
  if (current_stream(tensor_options(DType::fp32, device).device()) == device.stream()) return;
  fail("LibTorch's current stream on {} is not the one in Options::device", to_string(device));
}

}  // namespace shardopt::detail::libtorch
