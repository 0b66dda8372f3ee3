#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "shardopt/device.hpp"
#include "shardopt/optional_group.hpp"
#include "shardopt/param_group.hpp"
#include "shardopt/rule/adam_options.hpp"
#include "shardopt/schedule.hpp"

namespace shardopt {

/// For Fp16; the other precisions do not scale. The defaults are DeepSpeed's.
struct LossScaleOptions {
  double initial = 65536;
  /// False keeps the scale at `initial`.
  bool dynamic = true;
  /// The clean steps between two doublings.
  std::int64_t window = 1000;
  /// The overflows that it takes to halve the scale after a doubling.
  int hysteresis = 2;
  /// True counts only overflows in a row towards `hysteresis`.
  bool consecutive_hysteresis = false;
  /// An overflow that would halve the scale from here is a DivergenceError.
  double minimum = 1;
};

/// An exponential moving average of the weights, as diffusers' `EMAModel` keeps it.
struct EmaOptions {
  /// The most that the decay rises to. 0 keeps no average.
  double decay = 0;
  double min_decay = 0;
  /// Until this many steps have been applied, the average is a copy.
  std::int64_t update_after_step = 0;
  /// After s more, the decay is (1 + s) / (10 + s), or with warm-up 1 - (1 + s / inv_gamma)^-power.
  bool warmup = false;
  double inv_gamma = 1;
  double power = 2.0 / 3;

  bool operator==(const EmaOptions&) const = default;
};

enum class Reduction : std::uint8_t {
  /// Sums in fp32 and in a fixed order: the same bits on every transport.
  exact,
  /// Leaves the sum to NCCL. Where there is none, as on the CPU, it is `exact`.
  native,
};

/// How stage 3 sends the weights that are 16 bits wide.
enum class Gather : std::uint8_t {
  exact,
  /// In 8.5 bits each. Leases show a weight within 0.4% of the largest of the 64 around it, before
  /// it is rounded to its type. The masters stay exact.
  int8,
};

constexpr std::string_view to_string(Gather gather) {
  return gather == Gather::exact ? "exact" : "int8";
}

/// All ranks pass the same options, but for `device`, `allocator`, `threads`, `communication_sms`,
/// `offload_path` and the memory limits.
struct Options {  // NOLINT(*.Padding): designated initializers fix the order
  AdamOptions adam{};
  /// Clips the L2 norm over all parameters and ranks. 0 turns clipping off.
  double max_grad_norm = 0;
  /// The micro-batches per step and rank. It divides the sum, unless `step` is given a weight.
  int accumulation_steps = 1;
  Schedule schedule{};
  LossScaleOptions loss_scale{};
  /// This many skipped steps in a row are a DivergenceError.
  int max_consecutive_skips = 100;
  EmaOptions ema{};

  Device device{};
  /// CPU threads for this rank's kernels, its own included. 0 shares the cores among the ranks.
  int threads = 0;
  Reduction reduction = Reduction::exact;

  /// How many units may hold a lease buffer at once. Sets the size of the buffer pools.
  int max_open_leases = 3;
  /// Fills the buffers that a closed lease gives back with NaN, so that a view kept too long
  /// shows. For debugging: closing a lease then waits for the other ranks.
  bool poison_leases = false;

  /// Bytes per rank. A plan above a limit is a MemoryError, before anything is allocated.
  std::optional<std::int64_t> device_memory_limit{};
  std::optional<std::int64_t> host_memory_limit{};

  /// At stage 3, how many units a lease gathers ahead. Each past the first takes a buffer.
  int prefetch_depth = 1;
  /// With several ranks, the most multiprocessors of a GPU that summing gradients may take from the
  /// trainer's kernels. 0 is no limit.
  int communication_sms = 32;

  /// By name. The group "" has the parameters that are in no other. All groups share one norm, one
  /// loss scale and one checkpoint.
  std::map<std::string, ParamGroup, std::less<>> groups{};

  /// Hybrid sharding, at stages 1 to 3. Weights and gradients are sharded within each run of this
  /// many ranks, such as a machine's, and cross between the runs once per step. The optimizer state
  /// is still sharded over all ranks. It must divide the world size, and 0 is all ranks.
  int shard_size = 0;
  /// The ranks that hold the model's other parts, in tensor or pipeline parallelism, and this one.
  /// All parts then have one norm, one loss scale, one decision to skip and one checkpoint.
  OptionalGroup model_parallel{};

  /// At stages 0 and 1, a job of few ranks may store no sum of the gradients. This makes it store
  /// one, as `reduce_gradients` needs.
  bool keeps_gradient_sums = false;

  /// At stage 3, units of up to this many parameters in all stay gathered until their weights
  /// change. It stops short of the memory of stage 2.
  std::int64_t keep_gathered = 0;

  /// Supplies the device's memory, but for what CPU processes share. The default is the system's.
  Allocator allocator{};
  /// With DiskOffload: the folder in which each rank keeps its file, best on a local SSD.
  std::string offload_path{};
  /// The share of the state that is offloaded. Whole units, from the first on, stay on the device
  /// as far as they fit in the rest.
  double offload_ratio = 1;
  Gather gather = Gather::exact;
};

}  // namespace shardopt
