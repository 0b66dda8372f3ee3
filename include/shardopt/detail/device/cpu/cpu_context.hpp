#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "shardopt/detail/device/cpu/float_mode.hpp"
#include "shardopt/detail/device/cpu/thread_pool.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/detail/device/host_memory.hpp"
#include "shardopt/detail/ops/simd.hpp"

namespace shardopt::detail {

/// The CPU runs each piece of work at once, so its streams are always empty and need no events.
class CpuContext final : public DeviceContext {
 public:
  explicit CpuContext(int threads) : pool_(threads) {}

  Allocation allocate_own(Space /*space*/, std::int64_t bytes) override {
    return allocate_zeroed(bytes);
  }

  Event make_event() override { return {}; }
  void record(const Event& /*event*/, Stream /*stream*/) override {}
  void wait(Stream /*stream*/, const Event& /*event*/) override {}
  void synchronize(const Event& /*event*/) override {}
  void synchronize() override {}

  void copy(void* target, const void* source, std::int64_t bytes, Stream /*stream*/) override {
    if (bytes == 0) return;
    const auto kernel = bytes > bytes_in_cache ? cpu_kernels::copy : scalar::copy;
    pool_.run(bytes, bytes_per_batch, [&](Range part) {
      kernel(static_cast<std::byte*>(target) + part.begin,
             static_cast<const std::byte*>(source) + part.begin, part.size());
    });
  }

  void fill(void* target, std::byte value, std::int64_t bytes, Stream /*stream*/) override {
    if (bytes == 0) return;
    pool_.run(bytes, bytes_per_batch, [&](Range part) {
      std::memset(static_cast<std::byte*>(target) + part.begin, static_cast<int>(value),
                  static_cast<std::size_t>(part.size()));
    });
  }

  void add(const AddJob& job, Stream /*stream*/) override {
    const DefaultFloatMode ieee;
    pool_.run(job.elements, tiles_per_batch * tile_elements,
              [&](Range elements) { cpu_kernels::add(job, elements); });
  }

  void quantize(const QuantizeJob& job, Stream /*stream*/) override {
    const DefaultFloatMode ieee;
    pool_.run(job.count, tiles_per_batch * tile_elements / block_elements,
              [&](Range blocks) { cpu_kernels::quantize(job, blocks); });
  }

  void reduce(const ReduceJob& job, Stream /*stream*/) override {
    const DefaultFloatMode ieee;
    pool_.run(job.tiles.size, tiles_per_batch,
              [&](Range tiles) { cpu_kernels::reduce(job, tiles); });
  }

  void update(const RuleKernels& kernels, const UpdateJob& job, Stream /*stream*/) override {
    const DefaultFloatMode ieee;
    pool_.run(job.tiles.size, tiles_per_batch, [&](Range tiles) { kernels.cpu(job, tiles); });
  }

  void multiply(const ProductJob& job, Stream /*stream*/) override {
    const DefaultFloatMode ieee;
    const std::int64_t down = divide_up(job.rows, product_tile);
    const auto span = [](std::int64_t tile, std::int64_t size) {
      return Range{tile * product_tile, std::min(size, (tile + 1) * product_tile)};
    };
    pool_.run(down * divide_up(job.columns, product_tile), 1, [&](Range tiles) {
      for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        const Range rows = span(tile % down, job.rows);
        const Range columns = span(tile / down, job.columns);
        if (job.symmetric && rows.begin < columns.begin) continue;
        cpu_kernels::multiply(job, rows, columns);
        if (job.symmetric && rows != columns) mirror(job, rows, columns);
      }
    });
  }

  void normalize(const NormalizeJob& job, Stream /*stream*/) override { scalar::normalize(job); }

  void run_on_host(void (*task)(void*), void* argument, Stream /*stream*/) override {
    task(argument);
  }

 private:
  static void mirror(const ProductJob& job, Range rows, Range columns) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      for (std::int64_t j = columns.begin; j < columns.end; ++j)
        job.out[j + (i * job.rows)] = job.out[i + (j * job.rows)];
    }
  }

  // A batch should take longer than waking a thread, which is tens of microseconds.
  static constexpr std::int64_t tiles_per_batch = 32;
  static constexpr std::int64_t bytes_per_batch = std::int64_t{2} << 20U;
  static constexpr std::int64_t bytes_in_cache = std::int64_t{4} << 20U;

  ThreadPool pool_;
};

}  // namespace shardopt::detail
