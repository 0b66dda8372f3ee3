#include "support/deferred_device.hpp"

#include <array>
#include <cstring>
#include <map>
#include <shardopt/detail/device/cpu/cpu_context.hpp>
#include <shardopt/detail/device/device_context.hpp>
#include <stdexcept>

namespace test {
namespace {

using namespace so::detail;
using Queue = DeferredQueues::Queue;
using Mark = DeferredQueues::Mark;

// A device pointer is a host pointer with a bit set that no mapping has.
constexpr std::uintptr_t device_bit = std::uintptr_t{1} << 54U;

bool on_device(const void* pointer) {
  return (reinterpret_cast<std::uintptr_t>(pointer) & device_bit) != 0;
}

template <class T>
T* flip(T* pointer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(pointer) ^ device_bit);
}

template <class T>
T* reachable(T* pointer) {
  return on_device(pointer) ? flip(pointer) : pointer;
}

template <class T>
T* kernel_argument(T* pointer) {
  if (pointer != nullptr && !on_device(pointer)) throw std::logic_error("a kernel got host memory");
  return reachable(pointer);
}

class DeferredDevice final : public TestDevice {
 public:
  DeferredDevice(std::shared_ptr<DeferredQueues> all_queues, int index)
      : queues(std::move(all_queues)), trainer(queues->add_queue()), index_(index) {}

  so::Device device() override;

  void write(void* target, const Bytes& bytes) override {
    if (bytes.empty()) return;
    queues->push(trainer, [to = kernel_argument(target), bytes] {
      std::memcpy(to, bytes.data(), bytes.size());
    });
  }

  std::shared_ptr<Bytes> read(const void* source, std::size_t bytes) override {
    auto result = std::make_shared<Bytes>(bytes);
    if (bytes == 0) return result;
    queues->push(trainer, [from = kernel_argument(source), result] {
      std::memcpy(result->data(), from, result->size());
    });
    return result;
  }

  void finish() override { queues->drain(trainer); }

  std::shared_ptr<DeferredQueues> queues;
  Queue& trainer;
  DeviceCounts counts;

 private:
  int index_;
};

class DeferredContext final : public DeviceContext {
 public:
  explicit DeferredContext(DeferredDevice& device) : device_(device), queues_(*device.queues) {
    for (Queue*& stream : streams_) stream = &queues_.add_queue();
    streams_[static_cast<std::size_t>(Stream::trainer)] = &device.trainer;
  }

  Allocation allocate_own(Space space, std::int64_t bytes) override {
    if (space == Space::device && bytes > device_.counts.capacity - device_.counts.device_bytes) {
      throw so::MemoryError("has no room");
    }
    Allocation memory = cpu_.allocate(space, bytes);
    (space == Space::device ? device_.counts.device_bytes : device_.counts.host_bytes) += bytes;
    if (space == Space::device) return {memory, flip(memory.get())};
    if (space == Space::host) pinned_[memory.get()] = bytes;
    return memory;
  }

  Event make_event() override { return std::make_shared<Mark>(); }
  void record(const Event& event, Stream stream) override {
    queues_.record(mark(event), of(stream));
  }
  void wait(Stream stream, const Event& event) override { queues_.wait(of(stream), mark(event)); }
  void synchronize(const Event& event) override { queues_.run_until(mark(event)); }

  void synchronize() override {
    // The consumers first: draining their producers first would hide a missing wait.
    for (const Stream stream : {Stream::trainer, Stream::transfer, Stream::network, Stream::fetch,
                                Stream::update, Stream::offload}) {
      queues_.drain(of(stream));
    }
  }

  void copy(void* target, const void* source, std::int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    DeviceCounts& counts = device_.counts;
    if (on_device(source)) {
      (on_device(target) ? counts.bytes_between_devices : counts.bytes_to_host) += bytes;
    } else if (on_device(target)) {
      counts.bytes_to_device += bytes;
    }
    queues_.push(of(stream), [=, &counts] {
      if (on_device(source) && !on_device(target)) ++counts.copies_to_host_done;
      std::memcpy(reachable(target), reachable(source), static_cast<std::size_t>(bytes));
    });
    if (pageable(target) || pageable(source)) queues_.drain(of(stream));
  }

  DeviceReader make_reader(const Event& event) override {
    return [event, queues = device_.queues](std::byte* target, const std::byte* source,
                                            std::int64_t bytes) {
      queues->run_until(mark(event));
      std::memcpy(target, reachable(source), static_cast<std::size_t>(bytes));
    };
  }

  void fill(void* target, std::byte value, std::int64_t bytes, Stream stream) override {
    queues_.push(of(stream),
                 [=, this, to = kernel_argument(target)] { cpu_.fill(to, value, bytes, stream); });
  }

  void add(const AddJob& given, Stream stream) override {
    AddJob job = given;
    job.target = kernel_argument(job.target);
    job.source = kernel_argument(job.source);
    queues_.push(of(stream), [=, this] { cpu_.add(job, stream); });
  }

  void quantize(const QuantizeJob& given, Stream stream) override {
    QuantizeJob job = given;
    job.weights = kernel_argument(job.weights);
    job.blocks = kernel_argument(job.blocks);
    queues_.push(of(stream), [=, this] { cpu_.quantize(job, stream); });
  }

  void reduce(const ReduceJob& given, Stream stream) override {
    ReduceJob job = given;
    job.tiles.table = kernel_argument(job.tiles.table);
    job.sum = kernel_argument(job.sum);
    job.reports = kernel_argument(job.reports);
    std::vector<const void*> arrays(job.sources.arrays, job.sources.arrays + job.sources.count);
    for (const void*& array : arrays) array = kernel_argument(array);
    queues_.push(of(stream), [=, this]() mutable {
      job.sources.arrays = arrays.data();
      cpu_.reduce(job, stream);
    });
  }

  void update(const RuleKernels& kernel, const UpdateJob& given, Stream stream) override {
    UpdateJob job = given;
    job.tiles.table = kernel_argument(job.tiles.table);
    job.gradient = kernel_argument(job.gradient);
    job.master = kernel_argument(job.master);
    job.uppers = kernel_argument(job.uppers);
    job.remainders = kernel_argument(job.remainders);
    for (void*& moment : job.moments) moment = kernel_argument(moment);
    for (float*& peaks : job.peaks) peaks = kernel_argument(peaks);
    job.ema = kernel_argument(job.ema);
    job.weights = kernel_argument(job.weights);
    job.settings = kernel_argument(job.settings);
    job.norms = kernel_argument(job.norms);
    const void* source = job.sources.count > 0 ? kernel_argument(job.sources.arrays[0]) : nullptr;
    queues_.push(of(stream), [=, this]() mutable {
      job.sources.arrays = &source;
      cpu_.update(kernel, job, stream);
    });
  }

  void multiply(const ProductJob& given, Stream stream) override {
    ProductJob job = given;
    job.out = kernel_argument(job.out);
    job.left.data = kernel_argument(job.left.data);
    job.right.data = kernel_argument(job.right.data);
    device_.counts.multiplications += job.rows * job.columns * job.terms;
    queues_.push(of(stream), [=, this] { cpu_.multiply(job, stream); });
  }

  void normalize(const NormalizeJob& given, Stream stream) override {
    NormalizeJob job = given;
    job.values = kernel_argument(job.values);
    job.reports = kernel_argument(job.reports);
    queues_.push(of(stream), [=, this] { cpu_.normalize(job, stream); });
  }

  void run_on_host(void (*task)(void*), void* argument, Stream stream) override {
    queues_.push(of(stream), [=, this] {
      task(argument);
      ++device_.counts.host_tasks_done;
    });
  }

 private:
  static Mark& mark(const Event& event) { return *static_cast<Mark*>(event.get()); }
  Queue& of(Stream stream) { return *streams_[static_cast<std::size_t>(stream)]; }

  bool pageable(const void* pointer) const {
    if (on_device(pointer)) return false;
    const auto* address = static_cast<const std::byte*>(pointer);
    const auto after = pinned_.upper_bound(address);
    if (after == pinned_.begin()) return true;
    const auto& [start, bytes] = *std::prev(after);
    return address >= start + bytes;
  }

  DeferredDevice& device_;
  DeferredQueues& queues_;
  std::array<Queue*, stream_count> streams_{};
  std::map<const std::byte*, std::int64_t> pinned_;
  CpuContext cpu_{1};
};

so::Device DeferredDevice::device() {
  return {
      so::DeviceKind::cuda, index_, this,
      [](const so::Device& device) -> std::unique_ptr<DeviceContext> {
        return std::make_unique<DeferredContext>(*static_cast<DeferredDevice*>(device.stream()));
      }};
}

}  // namespace

Machine deferred_machine(WorkOrder order) {
  return {order == WorkOrder::lazy ? "deferred, lazy" : "deferred, newest first", [=](int ranks) {
            const auto queues = std::make_shared<DeferredQueues>(order);
            std::vector<std::shared_ptr<TestDevice>> devices(static_cast<std::size_t>(ranks));
            int index = 0;
            for (auto& device : devices) device = std::make_shared<DeferredDevice>(queues, index++);
            return devices;
          }};
}

DeviceCounts& counts_of(TestDevice& deferred_device) {
  return dynamic_cast<DeferredDevice&>(deferred_device).counts;
}

}  // namespace test
