#pragma once

#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/device/cuda/cublas.hpp"
#include "shardopt/detail/device/cuda/launch.hpp"
#include "shardopt/detail/device/cuda/peer_access.hpp"
#include "shardopt/detail/device/cuda/runtime_calls.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/detail/device/host_memory.hpp"
#include "shardopt/device.hpp"

namespace shardopt::detail::gpu {

/// One GPU: the trainer's stream, and shardopt's own.
class CudaContext final : public DeviceContext {
 public:
  explicit CudaContext(const Device& device)
      : index_(device.index()), trainer_(static_cast<cudaStream_t>(device.stream())) {
    register_update_kernels();
    // NVTX's own first use races with another thread's.
    [[maybe_unused]] static const bool has_nvtx = (nvtxInitialize(nullptr), true);
    const OnDevice current(index_);
    for (const auto load :
         {load_reduce_kernels, load_add_kernels, load_normalize_kernel, load_quantize_kernels})
      check(load(), "loading the kernels");
    // Other ranks wait for the transfers, so those must not queue behind this rank's compute.
    for (const Stream stream : own_streams)
      streams_[static_cast<std::size_t>(stream)] = make_stream(stream != Stream::update);
    joined_ = gpu::make_event();
    switched_ = gpu::make_event();
    require_own_stream(trainer_);
  }

  void set_stream(void* stream) override {
    if (stream == trainer_) return;
    const OnDevice current(index_);
    require_own_stream(static_cast<cudaStream_t>(stream));
    record(switched_, Stream::trainer);
    trainer_ = static_cast<cudaStream_t>(stream);
    wait(Stream::trainer, switched_);
  }

  [[nodiscard]] int index() const { return index_; }

  [[nodiscard]] cudaStream_t of(Stream stream) const {
    return stream == Stream::trainer ? trainer_ : streams_[static_cast<std::size_t>(stream)].get();
  }

  Allocation allocate_own(Space space, std::int64_t bytes) override {
    if (space == Space::pageable) return allocate_zeroed(bytes);
    const OnDevice current(index_);
    Allocation memory = gpu::allocate(space, bytes);
    if (!memory) return memory;
    if (space != Space::device) {
      std::memset(memory.get(), 0, static_cast<std::size_t>(bytes));
    } else {
      fill(memory.get(), std::byte{0}, bytes, Stream::fetch);
      check(cudaStreamSynchronize(of(Stream::fetch)), "cudaStreamSynchronize");
    }
    return memory;
  }

  Event make_event() override {
    const OnDevice current(index_);
    return gpu::make_event();
  }

  Event make_timing_event() override {
    const OnDevice current(index_);
    return gpu::make_event(cudaEventDefault);
  }

  double seconds_between(const Event& begin, const Event& end) override {
    synchronize(begin);
    synchronize(end);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, native(begin), native(end)), "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

  void record(const Event& event, Stream stream) override {
    const OnDevice current(index_);
    check(cudaEventRecord(native(event), of(stream)), "cudaEventRecord");
  }

  void wait(Stream stream, const Event& event) override {
    const OnDevice current(index_);
    check(cudaStreamWaitEvent(of(stream), native(event), 0), "cudaStreamWaitEvent");
  }

  void synchronize(const Event& event) override {
    check(cudaEventSynchronize(native(event)), "cudaEventSynchronize");
  }

  void synchronize() override { synchronize(join()); }

  void mark_end() override { join(); }
  bool is_idle() override { return has_happened(joined_); }

  /// An event that happens once all streams have done what they hold now.
  const Event& join() {
    for (const Stream stream :
         {Stream::trainer, Stream::network, Stream::fetch, Stream::update, Stream::offload}) {
      record(joined_, stream);
      wait(Stream::transfer, joined_);
    }
    record(joined_, Stream::transfer);
    return joined_;
  }

  void copy(void* target, const void* source, std::int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const OnDevice current(index_);
    check(cudaMemcpyAsync(target, source, static_cast<std::size_t>(bytes), cudaMemcpyDefault,
                          of(stream)),
          "cudaMemcpyAsync");
  }

  DeviceReader make_reader(const Event& event) override {
    return [event, index = index_, stream = OwnedStream()](
               std::byte* target, const std::byte* source, std::int64_t bytes) mutable {
      const OnDevice current(index);
      if (!stream) stream = make_stream(true);
      check(cudaEventSynchronize(native(event)), "cudaEventSynchronize");
      check(cudaMemcpyAsync(target, source, static_cast<std::size_t>(bytes), cudaMemcpyDefault,
                            stream.get()),
            "cudaMemcpyAsync");
      check(cudaStreamSynchronize(stream.get()), "cudaStreamSynchronize");
    };
  }

  void pack(std::byte* target, const Rows& rows, Stream stream) override {
    if (rows.pitch > INT_MAX) return DeviceContext::pack(target, rows, stream);  // CUDA's limit.
    const OnDevice current(index_);
    const auto bytes = static_cast<std::size_t>(rows.bytes);
    check(cudaMemcpy2DAsync(target, bytes, rows.first, static_cast<std::size_t>(rows.pitch), bytes,
                            static_cast<std::size_t>(rows.count), cudaMemcpyDeviceToDevice,
                            of(stream)),
          "cudaMemcpy2DAsync");
  }

  void fill(void* target, std::byte value, std::int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const OnDevice current(index_);
    check(cudaMemsetAsync(target, static_cast<int>(value), static_cast<std::size_t>(bytes),
                          of(stream)),
          "cudaMemsetAsync");
  }

  void add(const AddJob& job, Stream stream) override {
    const OnDevice current(index_);
    check(launch_add(job, of(stream)), "launching the gradient sum");
  }

  void quantize(const QuantizeJob& job, Stream stream) override {
    const OnDevice current(index_);
    check(launch_quantize(job, of(stream)), "launching the quantization");
  }

  void reduce(const ReduceJob& job, Stream stream) override {
    const OnDevice current(index_);
    check(launch_reduce(job, nullptr, of(stream), stream == Stream::update ? 0 : max_blocks_),
          "launching the reduce-scatter");
  }
  void limit_reductions(int multiprocessors) override { max_blocks_ = multiprocessors; }

  void run_on_host(void (*task)(void*), void* argument, Stream stream) override {
    const OnDevice current(index_);
    check(cudaLaunchHostFunc(of(stream), task, argument), "cudaLaunchHostFunc");
  }

  void update(const RuleKernels& kernels, const UpdateJob& job, Stream stream) override {
    const OnDevice current(index_);
    check(static_cast<cudaError_t>(kernels.cuda->load()->launch(job, of(stream))),
          "launching the update");
  }

  void start_products(std::byte* workspace, std::int64_t bytes) override {
    const OnDevice current(index_);
    cublas_.emplace(of(Stream::update), workspace, bytes);
    has_bf16_ = properties_of(index_).major >= 8;
  }
  [[nodiscard]] bool has_bf16_products() const override { return has_bf16_; }

  void multiply(const ProductJob& job, Stream /*stream*/) override {
    const OnDevice current(index_);
    cublas_.value().multiply(job);
  }

  void normalize(const NormalizeJob& job, Stream stream) override {
    const OnDevice current(index_);
    check(launch_normalize(job, of(stream)), "launching the normalization");
  }

  void load_kernels(const RuleInfo& rule) override {
    const OnDevice current(index_);
    for (const auto* table : {rule.kernels.cuda, rule.direction.cuda}) {
      if (const CudaUpdate* kernel = table != nullptr ? table->load() : nullptr)
        check(static_cast<cudaError_t>(kernel->load()), "loading the kernels");
    }
  }

  void reach(const Device& peer) override {
    if (!reads_faithfully(index_, peer.index())) refuse_peer(index_, peer.index());
  }

  void require_kernel(const RuleInfo& rule) override {
    if (rule.kernels.cuda->load() != nullptr) return;
    fail(
        "your own rule, named {}, has no CUDA kernel. Give it one with shardopt_add_rule(... CUDA) "
        "in CMake, or use CpuOffload to run it on the CPU",
        rule.name);
  }

  void require_own(const void* pointer, std::string_view what) override {
    require_on(index_, pointer, what);
  }

  void begin_range(const char* name) noexcept override { nvtxRangePushA(name); }
  void end_range() noexcept override { nvtxRangePop(); }

 private:
  void require_own_stream(cudaStream_t stream) const {
    check(cudaEventRecord(native(switched_), stream),
          formatted("using the trainer's stream, which must be one of cuda:{},", index_));
  }

  static constexpr std::array own_streams = {Stream::transfer, Stream::network, Stream::fetch,
                                             Stream::update, Stream::offload};

  int index_;
  int max_blocks_ = 0;
  bool has_bf16_ = false;
  cudaStream_t trainer_;
  std::array<OwnedStream, stream_count> streams_;
  Event joined_;
  Event switched_;
  std::optional<Cublas> cublas_;
};

}  // namespace shardopt::detail::gpu
