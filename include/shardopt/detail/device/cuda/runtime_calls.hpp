#pragma once

// Checked calls into the CUDA runtime, and owners for what they return.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/memory_plan.hpp"

namespace shardopt::detail::gpu {

/// A destructor cannot throw, so its failure waits here for the thread's next checked call.
inline thread_local cudaError_t cleanup_failure = cudaSuccess;

inline void check_cleanup(cudaError_t result) noexcept {
  if (cleanup_failure == cudaSuccess) cleanup_failure = result;
}

inline void check(cudaError_t result, std::string_view call) {
  if (result == cudaSuccess) {
    result = std::exchange(cleanup_failure, cudaSuccess);
    call = "releasing a CUDA resource";
  }
  if (result == cudaSuccess) return;
  (void)cudaGetLastError();  // It is reported here, so the trainer's own checks must not find it.
  fail<DeviceError>("{} failed: {} ({})", call, cudaGetErrorString(result),
                    cudaGetErrorName(result));
}

/// Whether the process has a context on GPU 0, which is current in a thread that never chose one.
inline bool first_gpu_is_in_use() {
  // The driver's cuDevicePrimaryCtxGetState, reached so that its library need not be linked.
  using GetState = int (*)(int device, unsigned* flags, int* active);
  static const auto get_state = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuDevicePrimaryCtxGetState", &found, 12000,
                                           cudaEnableDefault, nullptr),
          "cudaGetDriverEntryPointByVersion");
#else
    check(cudaGetDriverEntryPoint("cuDevicePrimaryCtxGetState", &found, cudaEnableDefault, nullptr),
          "cudaGetDriverEntryPoint");
#endif
    return reinterpret_cast<GetState>(found);
  }();
  unsigned flags = 0;
  int active = 0;
  return get_state == nullptr || get_state(0, &flags, &active) != 0 || active != 0;
}

/// Makes a GPU current, and gives the trainer its own back. A GPU that the process has never used
/// is not given back, since that would make a context there, of some hundreds of MB.
class OnDevice {
 public:
  explicit OnDevice(int index) : index_(index) {
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ == index) return;
    if (previous_ == 0 && !first_gpu_is_in_use()) previous_ = index;
    check(cudaSetDevice(index), "cudaSetDevice");
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != index_) check_cleanup(cudaSetDevice(previous_));
  }

 private:
  int index_;
  int previous_ = 0;
};

inline cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  return properties;
}

// The rest works on the current GPU.

inline std::int64_t free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<std::int64_t>(free);
}

inline Allocation allocate(Space space, std::int64_t bytes) {
  if (bytes == 0) return {};
  const bool pinned = space == Space::host;
  const auto size = static_cast<std::size_t>(bytes);
  void* data = nullptr;
  const cudaError_t result =
      pinned ? cudaHostAlloc(&data, size, cudaHostAllocPortable) : cudaMalloc(&data, size);
  if (result == cudaErrorMemoryAllocation) {
    (void)cudaGetLastError();
    if (pinned) fail<MemoryError>("cannot allocate {} of pinned host memory", format_bytes(bytes));
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    fail<MemoryError>(
        "cannot allocate {} on the GPU, where {} of {} are free. Use a higher stage, more ranks or "
        "offload",
        format_bytes(bytes), format_bytes(static_cast<std::int64_t>(free)),
        format_bytes(static_cast<std::int64_t>(total)));
  }
  check(result, pinned ? "cudaHostAlloc" : "cudaMalloc");
  return {static_cast<std::byte*>(data), [=](std::byte* memory) {
            check_cleanup(pinned ? cudaFreeHost(memory) : cudaFree(memory));
          }};
}

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreateWithFlags");
  return {event, [](cudaEvent_t owned) { check_cleanup(cudaEventDestroy(owned)); }};
}

inline cudaEvent_t native(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

inline bool has_happened(const Event& event) {
  const cudaError_t result = cudaEventQuery(native(event));
  if (result == cudaErrorNotReady) return false;
  check(result, "cudaEventQuery");
  return true;
}

using OwnedStream = std::shared_ptr<CUstream_st>;

/// It does not wait for the default stream. An urgent one's blocks go before the trainer's.
inline OwnedStream make_stream(bool urgent) {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? greatest : least),
        "cudaStreamCreateWithPriority");
  return {stream, [](cudaStream_t owned) { check_cleanup(cudaStreamDestroy(owned)); }};
}

/// The GPU whose memory `pointer` is in. Throws UsageError, naming `what`, for host memory.
inline int owner_of(const void* pointer, std::string_view what) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "cudaPointerGetAttributes");
  if (attributes.type != cudaMemoryTypeDevice && attributes.type != cudaMemoryTypeManaged) {
    fail("{} should point to GPU memory, but {} is a host pointer", what, pointer);
  }
  return attributes.device;
}

inline void require_on(int index, const void* pointer, std::string_view what) {
  const int owner = owner_of(pointer, what);
  if (owner != index) fail("{} should point to cuda:{}, but points to cuda:{}", what, index, owner);
}

inline bool can_reach(int index, int peer) {
  int can = 1;
  if (index != peer) check(cudaDeviceCanAccessPeer(&can, index, peer), "cudaDeviceCanAccessPeer");
  return can != 0;
}

[[noreturn]] inline void refuse_peer(int index, int peer) {
  fail<DeviceError>(
      "cuda:{} cannot read the memory of cuda:{}. Use a cuda::Group, which then goes through NCCL",
      index, peer);
}

/// Lets kernels on the current GPU, which is `index`, read `peer`'s memory.
inline void reach(int index, int peer) {
  if (index == peer) return;
  if (!can_reach(index, peer)) {
    refuse_peer(index, peer);
  }
  const cudaError_t result = cudaDeviceEnablePeerAccess(peer, 0);
  if (result == cudaErrorPeerAccessAlreadyEnabled) {
    (void)cudaGetLastError();
  } else {
    check(result, "cudaDeviceEnablePeerAccess");
  }
}

}  // namespace shardopt::detail::gpu
