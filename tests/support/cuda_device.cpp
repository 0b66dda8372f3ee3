#include "support/cuda_device.hpp"

#include <shardopt/detail/device/cuda/cublas.hpp>

#include "support/checks.hpp"
#include "support/gather_checks.hpp"
#include "support/reference.hpp"
#include "support/simulator.hpp"

namespace test {
namespace {

namespace gpu = so::detail::gpu;

class CudaDevice final : public TestDevice {
 public:
  CudaDevice(int index, Joiner joiner) : index_(index), join_(std::move(joiner)) {
    const gpu::OnDevice current(index);
    stream_ = gpu::make_stream(false);
    pinned_ = gpu::allocate(so::detail::Space::host, capacity);
  }

  so::Device device() override { return so::cuda::device(index_, stream_.get()); }
  so::Group join(so::Group& threads) override { return join_ ? join_(threads, device()) : threads; }

  void write(void* target, const Bytes& bytes) override {
    copy(target, bytes.data(), bytes.size());
  }

  std::shared_ptr<Bytes> read(const void* source, std::size_t bytes) override {
    auto result = std::make_shared<Bytes>(bytes);
    if (used_ + bytes > capacity) {  // A pageable target makes the copy wait.
      copy(result->data(), source, bytes);
    } else {
      copy(pinned_.get() + used_, source, bytes);
      used_ += bytes;
      reads_.push_back(result);
    }
    return result;
  }

  void finish() override {
    gpu::check(cudaStreamSynchronize(stream_.get()), "cudaStreamSynchronize");
    const std::byte* next = pinned_.get();
    for (const auto& result : std::exchange(reads_, {})) {
      std::copy_n(next, result->size(), result->begin());
      next += result->size();
    }
    used_ = 0;
  }

 private:
  static constexpr std::size_t capacity = std::size_t{3} << 20U;

  void copy(void* to, const void* from, std::size_t bytes) {
    if (bytes == 0) return;
    gpu::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()),
               "cudaMemcpyAsync");
  }

  int index_;
  Joiner join_;
  gpu::OwnedStream stream_;
  so::detail::Allocation pinned_;
  std::size_t used_ = 0;
  std::vector<std::shared_ptr<Bytes>> reads_;
};

}  // namespace

Machine cuda_machine(const std::string& name, int gpus, const Joiner& join, int first) {
  return {name, [=](int ranks) {
            std::vector<std::shared_ptr<TestDevice>> devices(static_cast<std::size_t>(ranks));
            for (int rank = 0; auto& device : devices)
              device = std::make_shared<CudaDevice>(first + (rank++ % gpus), join);
            return devices;
          }};
}

int gpus_in_reach() {
  const int count = so::cuda::device_count();
  for (int a = 1; a < count; ++a) {
    for (int b = 0; b < a; ++b) {
      if (!gpu::can_reach(a, b) || !gpu::can_reach(b, a)) return a;
    }
  }
  return count;
}

bool has_gpus_out_of_reach() {
  return so::cuda::device_count() > 1 &&
         (gpus_in_reach() == 1 || simulates("GPUSIM_PEER_ACCESS", "lies"));
}

bool has_cublas() { return dlopen(gpu::Cublas::file().c_str(), RTLD_NOW) != nullptr; }

namespace {

void check_lean_and_hybrid(const std::vector<Machine>& machines, int most_ranks) {
  for (const int ranks : {1, 2}) {
    const std::vector<Policies> lean = all_lean_policies(ranks == 1);
    check_conformance(standard_script(1, 3), std::min(ranks, most_ranks),
                      {lean[1], lean[3], lean[7]}, machines);
  }
  if (most_ranks != 4) return;
  Script hybrid = standard_script(2, 2);
  hybrid.options.shard_size = 2;
  check_conformance(
      hybrid, 4,
      {{1, so::DType::bf16}, {3, so::DType::bf16}, {3, so::DType::bf16, Offload::cpu_all}},
      machines);
}

}  // namespace

void check_against_cpu(const Machine& machine, int most_ranks) {
  constexpr std::array precisions = {so::DType::fp32, so::DType::fp16, so::DType::bf16};
  const std::vector<Machine> machines = {cpu_machine(), machine};
  std::size_t turn = 0;
  for (int ranks = 1; ranks <= most_ranks; ++ranks, ++turn) {
    for (std::size_t pair = 0; pair < 9; ++pair) {
      for (std::size_t precision = 0; precision < precisions.size(); ++precision) {
        if (!full_run() && most_ranks > 1 && precision != (turn + pair) % 3) continue;
        const int micro_batches = (turn + (pair / 4)) % 2 == 0 ? 1 : 2;
        check_conformance(standard_script(micro_batches, 5), ranks,
                          {all_policies(precisions.at(precision))[pair]}, machines);
      }
    }
  }
  check_conformance(standard_script(2, 3), most_ranks, all_8bit_policies(), machines);
  check_lean_and_hybrid(machines, most_ranks);
  check_int8_gather({most_ranks, {3, so::DType::bf16}, {}, machine});
  check_int8_gather({most_ranks, {3, so::DType::fp16, Offload::cpu_all}, {}, machine});
  Script on_disk = standard_script(2, 3);
  on_disk.options.offload_ratio = 0.6;
  check_conformance(on_disk, most_ranks, {{2, so::DType::bf16, Offload::disk}}, machines);
  check_conformance(typed_script(1, 2), most_ranks,
                    {{1, so::DType::bf16}, {3, so::DType::bf16, Offload::cpu}}, machines);
  Script elementwise = grouped_script(1, 3);
  for (const char* name : {"muon", "rms"}) elementwise.add_group(name, so::Lion());
  check_conformance(elementwise, most_ranks, {{2, so::DType::fp16}}, machines);
  for (std::uint64_t seed = 0; seed < (full_run() ? 40U : 4U); ++seed) {
    const int ranks = most_ranks - static_cast<int>(seed % static_cast<std::uint64_t>(most_ranks));
    const Script script = random_script(seed, seed % 2 == 0);
    if (script.rules.contains("muon") && !has_cublas()) continue;
    // Muon's products have other bits on a GPU.
    check_conformance(script, ranks, all_policies(precisions.at(seed % 3)),
                      script.rules.contains("muon") ? std::vector{machine} : machines);
  }
}

}  // namespace test
