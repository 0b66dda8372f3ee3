// Usage: planted_bugs BUG planted|mended
// Each function copies `count` ones through the GPU, with or without one classic mistake.

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

namespace {

constexpr int count = 1000;
constexpr int threads = 128;
constexpr int blocks = (count + threads - 1) / threads;
constexpr std::size_t bytes = count * sizeof(float);

__device__ int index() { return static_cast<int>((blockIdx.x * blockDim.x) + threadIdx.x); }

__global__ void copy(float* to, const float* from, int limit) {
  if (index() < limit) to[index()] = from[index()];
}

__global__ void copy_from_vector(float* to, const float* from) {
  const float4 four = *reinterpret_cast<const float4*>(from);
  if (index() < count)
    to[index()] = __fmul_rn(__fmul_rn(four.x, four.y), __fmul_rn(four.z, four.w));
}

__global__ void copy_via_neighbour(float* to, const float* from, bool barrier) {
  __shared__ float shared[threads];
  shared[threadIdx.x] = from[threadIdx.x];
  if (barrier) __syncthreads();
  // The neighbour is in the same warp, so the result is right even with no barrier.
  if (index() < count) to[index()] = shared[threadIdx.x ^ 1U];
}

__global__ void copy_approximately(float* to, const float* from) {
  if (index() < count) to[index()] = __fdividef(1, from[index()]);
}

struct Bench {
  Bench() {
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    for (float** array : {&input, &output}) cudaMalloc(array, bytes);
    cudaMemcpyAsync(input, ones.data(), bytes, cudaMemcpyHostToDevice, stream);
  }

  bool output_is_right() const {
    std::vector<float> result(count);
    cudaMemcpyAsync(result.data(), output, bytes, cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return cudaGetLastError() == cudaSuccess && result == ones;
  }

  std::vector<float> ones = std::vector<float>(count, 1);
  cudaStream_t stream = nullptr;
  float* input = nullptr;
  float* output = nullptr;
};

void tail_overrun(Bench& b, bool planted) {
  copy<<<blocks, threads, 0, b.stream>>>(b.output, b.input, planted ? count + 1 : count);
}

void misaligned_load(Bench& b, bool planted) {
  copy_from_vector<<<blocks, threads, 0, b.stream>>>(b.output, b.input + (planted ? 1 : 4));
}

void missing_barrier(Bench& b, bool planted) {
  copy_via_neighbour<<<blocks, threads, 0, b.stream>>>(b.output, b.input, !planted);
}

void missing_event_wait(Bench& b, bool planted) {
  cudaStream_t other = nullptr;
  cudaEvent_t uploaded = nullptr;
  cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
  cudaEventCreateWithFlags(&uploaded, cudaEventDisableTiming);
  cudaEventRecord(uploaded, b.stream);
  if (!planted) cudaStreamWaitEvent(other, uploaded, 0);
  copy<<<blocks, threads, 0, other>>>(b.output, b.input, count);
  cudaStreamSynchronize(b.stream);  // On a real GPU this would mostly hide it.
  cudaStreamSynchronize(other);
}

void early_pinned_reuse(Bench& b, bool planted) {
  float* pinned = nullptr;
  cudaHostAlloc(&pinned, bytes, cudaHostAllocDefault);
  std::fill_n(pinned, count, 1.0F);
  cudaMemcpyAsync(b.output, pinned, bytes, cudaMemcpyHostToDevice, b.stream);
  if (!planted) cudaStreamSynchronize(b.stream);
  std::fill_n(pinned, count, 2.0F);
}

void host_read(Bench& b, bool planted) {
  std::signal(SIGSEGV, [](int) {
    constexpr std::string_view message = "the host cannot read that\n";
    _exit(write(STDOUT_FILENO, message.data(), message.size()) > 0 ? 1 : 2);
  });
  const volatile float* source = planted ? b.input : b.ones.data();
  copy<<<blocks, threads, 0, b.stream>>>(b.output, b.input, *source == 1 ? count : 0);
}

void unknown_instruction(Bench& b, bool planted) {
  if (!planted) return tail_overrun(b, false);
  copy_approximately<<<blocks, threads, 0, b.stream>>>(b.output, b.input);
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(Bench&, bool)> bugs = {
      {"tail_overrun", tail_overrun},
      {"misaligned_load", misaligned_load},
      {"missing_barrier", missing_barrier},
      {"missing_event_wait", missing_event_wait},
      {"host_read", host_read},
      {"early_pinned_reuse", early_pinned_reuse},
      {"unknown_instruction", unknown_instruction}};
  if (argc != 3) return 2;
  Bench bench;
  bugs.at(argv[1])(bench, std::string(argv[2]) == "planted");
  const bool right = bench.output_is_right();
  std::puts(right ? "right result" : "wrong result");
  return right ? 0 : 1;
}
