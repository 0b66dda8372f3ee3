#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <library_types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/ops/matrix_jobs.hpp"

namespace shardopt::detail::gpu {

/// Matrix products on one stream of the current GPU. cuBLAS is loaded only when a rule needs it, so
/// that other programs neither link it nor need its headers, and PyTorch's copy serves if it is
/// there.
class Cublas {
 public:
  static std::string file() { return formatted("libcublas.so.{}", CUDART_VERSION / 1000); }

  Cublas(cudaStream_t stream, std::byte* workspace, std::int64_t bytes) {
    // It stays, as it has handlers for the exit. Either version works on any runtime's streams.
    for (const int loaded : {RTLD_NOLOAD, 0}) {
      for (const std::string& name : {file(), other_file()}) {
        if (library_ == nullptr) library_ = dlopen(name.c_str(), RTLD_NOW | loaded);
      }
    }
    if (library_ == nullptr) {
      fail<DeviceError>("Muon on a GPU needs cuBLAS, but neither {} nor {} loads", file(),
                        other_file());
    }
    Handle handle = nullptr;
    check(find<Handle*>("cublasCreate_v2")(&handle));
    handle_.reset(handle, find<Handle>("cublasDestroy_v2"));
    check(find<Handle, cudaStream_t>("cublasSetStream_v2")(handle, stream));
    check(find<Handle, void*, std::size_t>("cublasSetWorkspace_v2")(
        handle, workspace, static_cast<std::size_t>(bytes)));
    gemm_ = reinterpret_cast<decltype(gemm_)>(symbol("cublasGemmEx"));
  }

  void multiply(const ProductJob& job) const {
    const auto size = [](std::int64_t value) { return static_cast<int>(value); };
    const cudaDataType type = job.is_bf16 ? CUDA_R_16BF : CUDA_R_32F;
    constexpr int compute_32f = 68;
    constexpr int default_algorithm = -1;
    check(gemm_(handle_.get(), job.left.transposed ? 1 : 0, job.right.transposed ? 1 : 0,
                size(job.rows), size(job.columns), size(job.terms), &job.alpha, job.left.data, type,
                size(job.left.rows), job.right.data, type, size(job.right.rows), &job.beta, job.out,
                type, size(job.rows), compute_32f, default_algorithm));
  }

 private:
  static std::string other_file() {
    return CUDART_VERSION < 13000 ? "libcublas.so.13" : "libcublas.so.12";
  }

  using Handle = void*;
  template <class... Arguments>
  using Function = int (*)(Arguments...);

  [[nodiscard]] void* symbol(const char* name) const {
    void* found = dlsym(library_, name);
    if (found == nullptr) fail<DeviceError>("the cuBLAS that was loaded has no {}", name);
    return found;
  }

  template <class... Arguments>
  [[nodiscard]] Function<Arguments...> find(const char* name) const {
    return reinterpret_cast<Function<Arguments...>>(symbol(name));
  }

  void check(int status) const {
    if (status == 0) return;
    const auto text = reinterpret_cast<const char* (*)(int)>(symbol("cublasGetStatusString"));
    fail<DeviceError>("cuBLAS failed: {}", text(status));
  }

  void* library_ = nullptr;
  std::shared_ptr<void> handle_;
  Function<Handle, int, int, int, int, int, const void*, const void*, cudaDataType, int,
           const void*, cudaDataType, int, const void*, void*, cudaDataType, int, int, int>
      gemm_ = nullptr;
};

}  // namespace shardopt::detail::gpu
