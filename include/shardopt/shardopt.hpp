#pragma once

// The core of shardopt. It needs only fmt.

// IWYU pragma: begin_exports
#include "shardopt/deepspeed_schedule.hpp"
#include "shardopt/error.hpp"
#include "shardopt/optimizer.hpp"
#include "shardopt/optimizer_type.hpp"
#include "shardopt/run_ranks.hpp"
#include "shardopt/schedule.hpp"
#include "shardopt/shard.hpp"
#include "shardopt/version.hpp"
// IWYU pragma: end_exports
