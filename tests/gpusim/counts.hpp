#pragma once

#include <cstdint>

namespace gpusim {

/// Over all GPUs and threads.
struct Counts {
  /// Every thread's loads and stores in global memory, as if there were no cache.
  std::int64_t kernel_bytes = 0;
  std::int64_t device_copy_bytes = 0;
  /// Either way between a GPU and the host.
  std::int64_t host_copy_bytes = 0;
  std::int64_t fill_bytes = 0;
  std::int64_t launches = 0;
  std::int64_t host_syncs = 0;
};

}  // namespace gpusim

/// The counts since the last call. Find it with dlsym, since the real runtime lacks it.
extern "C" void gpusim_take_counts(gpusim::Counts* counts);
