#pragma once

#include <cstddef>
#include <span>

#include "memory.hpp"
#include "ptx.hpp"

namespace gpusim {

struct Launch {
  const Kernel* kernel = nullptr;
  unsigned blocks = 0;
  unsigned threads = 0;
  int device = 0;
};

/// Runs a whole grid, block by block from the last to the first.
void run_kernel(const Launch& launch, std::span<const std::byte> parameters, Memory& memory);

}  // namespace gpusim
