// The CUDA runtime: allocation, copies and fills.

#include <cstring>

#include "fault.hpp"
#include "machine.hpp"
#include "settings.hpp"

using namespace gpusim;

namespace {

cudaError_t allocate(void** pointer, int device, std::size_t bytes) {
  const std::lock_guard lock(machine().mutex);
  use_current_device();
  machine().note_implicit_sync();
  if (device == Memory::pinned) machine().counts.pinned_bytes += static_cast<std::int64_t>(bytes);
  *pointer = bytes == 0 ? nullptr : machine().memory.allocate(device, bytes);
  return bytes == 0 || *pointer != nullptr ? cudaSuccess : failure(cudaErrorMemoryAllocation);
}

/// Waits for no stream, although a real cudaFree mostly does: its documentation promises nothing.
cudaError_t release(void* pointer, bool pinned) {
  const std::lock_guard lock(machine().mutex);
  machine().note_implicit_sync();
  return pointer == nullptr || machine().memory.release(pointer, pinned)
             ? cudaSuccess
             : failure(cudaErrorInvalidValue);
}

bool is_pageable(const void* pointer) {
  return !machine().memory.on_device(pointer) && machine().memory.find(pointer) == nullptr;
}

bool matches(cudaMemcpyKind kind, const void* to, const void* from) {
  const Memory& memory = machine().memory;
  return kind == cudaMemcpyDefault ||
         (memory.on_device(from) ==
              (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice) &&
          memory.on_device(to) ==
              (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice));
}

}  // namespace

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return allocate(devPtr, current_device(), size);
}
cudaError_t cudaFree(void* devPtr) { return release(devPtr, false); }
cudaError_t cudaFreeHost(void* ptr) { return release(ptr, true); }

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned flags) {
  if (flags != cudaHostAllocDefault && flags != cudaHostAllocPortable)
    fault("cudaHostAlloc: flags {}", flags);
  return allocate(pHost, Memory::pinned, size);
}

void* gpusim_host_address(const void* address, std::size_t bytes) {
  const std::lock_guard lock(machine().mutex);
  return machine().memory.for_copy(address, bytes);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(machine().mutex);
  *total = static_cast<size_t>(settings().bytes_per_device);
  *free = *total - static_cast<size_t>(machine().memory.used(current_device()));
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  const std::lock_guard lock(machine().mutex);
  *attributes = {};
  attributes->type = cudaMemoryTypeUnregistered;
  if (const Memory::Block* block = machine().memory.find(ptr)) {
    attributes->type = block->device == Memory::pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = block->device;
  }
  return cudaSuccess;
}

/// A pageable source is read at once, and a pageable target makes the call wait. Pinned memory is
/// touched only when the copy runs.
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  std::unique_lock lock(machine().mutex);
  if (!matches(kind, dst, src)) return failure(cudaErrorInvalidValue);
  const auto* first = static_cast<const std::byte*>(src);
  std::vector<std::byte> staged(first, is_pageable(src) ? first + count : first);
  const bool waits = is_pageable(dst);
  const bool on_devices = machine().memory.on_device(src) && machine().memory.on_device(dst);
  Counts& counts = machine().counts;
  (on_devices ? counts.device_copy_bytes : counts.host_copy_bytes) +=
      static_cast<std::int64_t>(count);
  counts.host_syncs += waits ? 1 : 0;
  machine().scheduler.push_action(stream_of(stream), [=, staged = std::move(staged)] {
    Memory& memory = machine().memory;
    std::memmove(waits ? dst : memory.for_copy(dst, count),
                 staged.empty() ? memory.for_copy(src, count) : staged.data(), count);
  });
  if (waits) machine().scheduler.run_until(stream_of(stream).end(), lock);
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  if (width > dpitch || width > spitch || spitch > INT32_MAX) return failure(cudaErrorInvalidValue);
  for (size_t row = 0; row < height; ++row) {
    const cudaError_t result =
        cudaMemcpyAsync(static_cast<std::byte*>(dst) + (row * dpitch),
                        static_cast<const std::byte*>(src) + (row * spitch), width, kind, stream);
    if (result != cudaSuccess) return result;
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  const std::lock_guard lock(machine().mutex);
  if (!machine().memory.on_device(devPtr)) return failure(cudaErrorInvalidValue);
  machine().counts.fill_bytes += static_cast<std::int64_t>(count);
  machine().scheduler.push_action(stream_of(stream), [=] {
    std::memset(machine().memory.for_copy(devPtr, count), value, count);
  });
  return cudaSuccess;
}
