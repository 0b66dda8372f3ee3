#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <vector>

namespace spirals {

inline void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

/// The trainer's own stream and memory on one GPU, which it makes the thread's current one.
class Workspace {
 public:
  explicit Workspace(int gpu) {
    check(cudaSetDevice(gpu));
    cudaStream_t made = nullptr;
    check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    stream_.reset(made, cudaStreamDestroy);
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }

  float* floats(int count) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, static_cast<std::size_t>(count) * sizeof(float)));
    return static_cast<float*>(arrays_.emplace_back(memory, cudaFree).get());
  }

  void upload(float* to, const std::vector<float>& from) const {
    check(cudaMemcpyAsync(to, from.data(), from.size() * sizeof(float), cudaMemcpyHostToDevice,
                          stream()));
  }

  /// Waits for the stream.
  void download(std::vector<float>& to, const float* from) const {
    check(cudaGetLastError());
    check(cudaMemcpyAsync(to.data(), from, to.size() * sizeof(float), cudaMemcpyDeviceToHost,
                          stream()));
    check(cudaStreamSynchronize(stream()));
  }

 private:
  std::shared_ptr<CUstream_st> stream_;
  std::vector<std::shared_ptr<void>> arrays_;
};

}  // namespace spirals
