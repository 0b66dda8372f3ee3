#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <string_view>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/layout/memory_planner.hpp"
#include "shardopt/detail/ops/jobs.hpp"
#include "shardopt/detail/ops/matrix_jobs.hpp"
#include "shardopt/detail/ops/quantize.hpp"
#include "shardopt/detail/ops/rule_info.hpp"
#include "shardopt/device.hpp"

namespace shardopt::detail {

class DiskArena;

/// Work on one stream runs in order. Only events order the streams among each other.
enum class Stream : std::uint8_t {
  trainer,   ///< The trainer's own: leases begin and end here.
  transfer,  ///< The kernels of reduce-scatters, and all-gathers that read the peers.
  network,   ///< NCCL's calls.
  fetch,     ///< Readies a buffer for a transfer, without queueing behind other units' updates.
  update,    ///< The update, and the copies that bring an offloaded one back.
  offload,   ///< The copies that take gradient sums to the host, and the update there.
};

inline constexpr std::size_t stream_count = 6;

/// Rows of `bytes` each, that start `pitch` bytes apart.
struct Rows {
  const std::byte* first = nullptr;
  std::int64_t bytes = 0;
  std::int64_t pitch = 0;
  std::int64_t count = 0;
};

// Shared, because another rank may still use them after their owner has gone.
using Allocation = std::shared_ptr<std::byte>;
using Event = std::shared_ptr<void>;
/// Copies from any space to the host, and waits for that.
using DeviceReader =
    std::function<void(std::byte* target, const std::byte* source, std::int64_t bytes)>;

/// Memory and ordering on one device, for one optimizer. Whatever takes a Stream may run later.
class DeviceContext {
 public:
  DeviceContext() = default;
  DeviceContext(const DeviceContext&) = delete;
  DeviceContext& operator=(const DeviceContext&) = delete;
  virtual ~DeviceContext() = default;

  /// As in Options.
  Allocator allocator;
  /// Null unless there is state on a disk. No stream can reach that, but a HostCopier can.
  std::shared_ptr<DiskArena> disk;

  /// Zero-filled and aligned. Space::host is pinned where that matters. Throws MemoryError.
  Allocation allocate(Space space, std::int64_t bytes) {
    if (space != Space::device || !allocator || bytes == 0) return allocate_own(space, bytes);
    Allocation memory = allocator(bytes);
    if (!memory) {
      fail<MemoryError>(
          "cannot allocate {} from the trainer's allocator. Use a higher stage, more ranks or "
          "offload",
          format_bytes(bytes));
    }
    if (reinterpret_cast<std::intptr_t>(memory.get()) % alignment != 0)
      fail("Options::allocator gave an address that is no multiple of {}", alignment);
    require_own(memory.get(), "the result of Options::allocator");
    fill(memory.get(), std::byte{0}, bytes, Stream::trainer);
    const Event filled = make_event();
    record(filled, Stream::trainer);
    synchronize(filled);
    return memory;
  }

  /// What that does if the trainer supplies no memory.
  virtual Allocation allocate_own(Space space, std::int64_t bytes) = 0;

  virtual Event make_event() = 0;
  virtual void record(const Event& event, Stream stream) = 0;
  /// Holds `stream` until the event's latest record, if any. The event may be another rank's.
  virtual void wait(Stream stream, const Event& event) = 0;
  /// Holds the calling thread until the event's latest record.
  virtual void synchronize(const Event& event) = 0;
  /// Holds the calling thread until all streams are empty.
  virtual void synchronize() = 0;

  /// Between any two spaces.
  virtual void copy(void* target, const void* source, std::int64_t bytes, Stream stream) = 0;
  virtual void fill(void* target, std::byte value, std::int64_t bytes, Stream stream) = 0;

  virtual void add(const AddJob& job, Stream stream) = 0;
  virtual void quantize(const QuantizeJob& job, Stream stream) = 0;
  virtual void reduce(const ReduceJob& job, Stream stream) = 0;
  virtual void update(const RuleKernels& kernels, const UpdateJob& job, Stream stream) = 0;
  virtual void multiply(const ProductJob& job, Stream stream) = 0;
  virtual void normalize(const NormalizeJob& job, Stream stream) = 0;

  /// Calls `task(argument)` on the host, perhaps on another thread. It must not use the device.
  virtual void run_on_host(void (*task)(void*), void* argument, Stream stream) = 0;

  // What only some devices have to do.

  /// `synchronize` in two halves, for a wait with a timeout: ask `is_idle` until it is true.
  virtual void mark_end() { synchronize(); }
  virtual bool is_idle() { return true; }
  /// One that first waits for the event, and for nothing else. Any one thread may use it, even when
  /// this object has gone.
  virtual DeviceReader make_reader(const Event& /*event*/) {
    return [](std::byte* target, const std::byte* source, std::int64_t bytes) {
      std::memcpy(target, source, static_cast<std::size_t>(bytes));
    };
  }
  /// Lays the rows end to end.
  virtual void pack(std::byte* target, const Rows& rows, Stream stream) {
    for (std::int64_t row = 0; row < rows.count; ++row)
      copy(target + (row * rows.bytes), rows.first + (row * rows.pitch), rows.bytes, stream);
  }
  /// Makes this the trainer's stream, after all that the last one holds.
  virtual void set_stream(void* /*stream*/) {}
  /// After `start_products`. Whether `multiply` takes bf16.
  [[nodiscard]] virtual bool has_bf16_products() const { return false; }
  /// From now on `reduce` takes at most this many multiprocessors, or any number if it is 0.
  virtual void limit_reductions(int /*multiprocessors*/) {}
  /// Lets this device's kernels read `peer`'s memory. Throws DeviceError if they cannot.
  virtual void reach(const Device& /*peer*/) {}
  /// Before the first `multiply`, all of which must be on Stream::update.
  virtual void start_products(std::byte* /*workspace*/, std::int64_t /*bytes*/) {}
  /// Loads those kernels that the rule has for this device.
  virtual void load_kernels(const RuleInfo& /*rule*/) {}
  /// An event that notes when it happens. Null where the host's clock tells that.
  virtual Event make_timing_event() { return {}; }
  /// Waits for both events.
  virtual double seconds_between(const Event& /*begin*/, const Event& /*end*/) { return 0; }
  /// Throws UsageError if the rule has no kernel for this device.
  virtual void require_kernel(const RuleInfo& /*rule*/) {}
  /// Throws UsageError, naming `what`, if `pointer` is not into this device's memory.
  virtual void require_own(const void* /*pointer*/, std::string_view /*what*/) {}
  /// Nested ranges for a profiler.
  virtual void begin_range(const char* /*name*/) noexcept {}
  virtual void end_range() noexcept {}
};

class ProfilerRange {
 public:
  ProfilerRange(DeviceContext& device, const char* name) : device_(device) {
    device.begin_range(name);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { device_.end_range(); }

 private:
  DeviceContext& device_;
};

/// Repeated, this byte is a NaN in every element type.
inline constexpr std::byte nan_byte{0xFF};

}  // namespace shardopt::detail
