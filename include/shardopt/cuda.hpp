#pragma once

// The CUDA back end. Link shardopt::cuda; a host compiler is enough.

// IWYU pragma: begin_exports
#include "shardopt/cuda/device.hpp"
#include "shardopt/cuda/group.hpp"
#include "shardopt/cuda/kernels.hpp"
#include "shardopt/shardopt.hpp"
// IWYU pragma: end_exports
