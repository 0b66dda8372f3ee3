// The fused reduce-scatter: sums the ranks' slices in fp32, accumulates, and sums the squares.

#include <algorithm>
#include <cub/util_ptx.cuh>

#include "pack.cuh"
#include "shardopt/detail/device/cuda/launch.hpp"

namespace shardopt::detail::gpu {
namespace {

static_assert(pass_elements == norm_lanes, "element i of a thread's pack must stay in one lane");

/// A tile takes a team of `block_threads` threads. A launch with a limit on its blocks has this
/// many teams in each, so that a few multiprocessors keep enough loads in flight for NVLink.
constexpr int teams_if_limited = 4;

struct ReduceArguments {
  ReduceJob job;
  double* squares;
  bool aligned;
  const void* sources[max_gpu_sources];
};

template <class T, class Access>
__device__ Pack sum_of_sources(const ReduceArguments& arguments, std::int64_t at, Access access) {
  const Sources& sources = arguments.job.sources;
  const auto sum_of_run = [&](int first) {
    Pack run = access.load(static_cast<const T*>(arguments.sources[first]) + at);
    const int end = ::min(first + sources.run_length, sources.count);
    // Unrolled, so that several peers' loads are in flight at once.
#pragma unroll Access::loads_in_flight
    for (int source = first + 1; source < end; ++source) {
      run += access.load(static_cast<const T*>(arguments.sources[source]) + at);
    }
    return run;
  };
  Pack total;
#pragma unroll 1
  for (int first = 0; first < sources.count; first += sources.run_length) {
    const Pack run = sum_of_run(first);
    first == 0 ? total = run : total += run;
  }
  return total;
}

/// Leaves the sum in `total` too, as it is stored.
template <class Sum, class Access>
__device__ void add_to_sum(const ReduceJob& job, std::int64_t at, Access access, Pack& total) {
  if (job.accumulate) total += access.load(static_cast<const Sum*>(job.sum) + at);
  if (job.sum != nullptr) access.store(total, static_cast<Sum*>(job.sum) + at);
#pragma unroll
  for (Exact& value : total.lane) {
    Sum stored;
    narrow(value.value, stored);
    value = Exact(widen(stored));
  }
}

/// Folds the team's lanes in the order that `norm_lanes` lays down, for its thread 0.
/// cub::BlockReduce does not promise an order, so it cannot give the CPU's bits.
template <int teams>
__device__ double fold(double (&lanes)[pack_elements]) {
  static_assert(block_threads == 4 * warp_threads);
  __shared__ double of_teams[teams][pack_elements][block_threads];
  auto& shared = of_teams[threadIdx.x / block_threads];
  const unsigned thread = threadIdx.x % block_threads;
#pragma unroll
  for (int i = 0; i < pack_elements; ++i) shared[i][thread] = lanes[i];
  __syncthreads();
  if (thread >= warp_threads) return 0;
#pragma unroll
  for (int i = 0; i < pack_elements; ++i) {
    const double* column = &shared[i][thread];
    lanes[i] =
        (column[0] + column[2 * warp_threads]) + (column[warp_threads] + column[3 * warp_threads]);
#pragma unroll
    for (int half = warp_threads / 2; half > 0; half /= 2) {
      lanes[i] += cub::ShuffleDown<warp_threads>(lanes[i], half, warp_threads - 1, ~0U);
    }
  }
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
         ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

/// For the team's thread 0. Runs only if the sum of one of the block's tiles is not finite.
template <class T, int teams>
__device__ int first_bad_source(const ReduceArguments& arguments, const Tile& tile) {
  const int count = arguments.job.sources.count;
  int first = count;
#pragma unroll 1
  for (int source = count - 1; source >= 0; --source) {
    const T* values = static_cast<const T*>(arguments.sources[source]) + tile.offset;
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x % block_threads); i < tile.count;
         i += block_threads) {
      if (!isfinite(widen(values[i]))) first = source;
    }
  }
  __shared__ int firsts[teams * block_threads];
  firsts[threadIdx.x] = first;
  __syncthreads();
  if (threadIdx.x % block_threads != 0) return TileReport::no_source;
#pragma unroll 1
  for (int other = 1; other < block_threads; ++other)
    first = ::min(first, firsts[threadIdx.x + other]);
  return first == count ? TileReport::no_source : first;
}

/// All threads of the block call it together. A team with an index past the last tile idles.
template <class T, int teams>
__device__ void reduce_tile(const ReduceArguments& arguments, std::int64_t index) {
  const ReduceJob& job = arguments.job;
  const bool has_tile = teams == 1 || index < job.tiles.size;
  const Tile tile = has_tile ? job.tiles[index] : Tile{};
  double lanes[pack_elements] = {};
  for_each_pack(tile, arguments.aligned, [&](std::int64_t at, auto access) {
    Pack total = sum_of_sources<T>(arguments, at, access);
    job.sum_type == DType::bf16 ? add_to_sum<bfloat16>(job, at, access, total)
                                : add_to_sum<float>(job, at, access, total);
#pragma unroll
    for (int i = 0; i < pack_elements; ++i) {
      const double wide = total.lane[i].value;
      lanes[i] = __fma_rn(wide, wide, lanes[i]);  // The square is exact, so fusing changes nothing.
    }
  });

  const double squares = fold<teams>(lanes);
  const bool leader = has_tile && threadIdx.x % block_threads == 0;
  // This barrier also keeps the next tile out of the shared memory.
  const bool any_bad = __syncthreads_or(leader && !isfinite(squares)) != 0;
  if (job.reports == nullptr) {
    if (leader && arguments.squares != nullptr) arguments.squares[index] = squares;
    return;
  }
  const int bad_source =
      any_bad ? first_bad_source<T, teams>(arguments, tile) : TileReport::no_source;
  if (!leader) return;
  TileReport& report = job.reports[index];
  report.sum_of_squares = squares;
  if (!job.accumulate || report.bad_source == TileReport::no_source) report.bad_source = bad_source;
}

// From sm_100 on, ptxas would spill to fit more blocks. Asking for 6 leaves it 80 registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
#define SHARDOPT_REDUCE_BOUNDS __launch_bounds__(block_threads, 6)
#else
#define SHARDOPT_REDUCE_BOUNDS __launch_bounds__(block_threads)
#endif

template <class T>
__global__ void SHARDOPT_REDUCE_BOUNDS reduce_kernel(const
                                                     __grid_constant__ ReduceArguments arguments) {
  reduce_tile<T, 1>(arguments, blockIdx.x);
}

template <class T>
__global__ void __launch_bounds__(teams_if_limited* block_threads, 1)
    limited_reduce_kernel(const __grid_constant__ ReduceArguments arguments) {
#pragma unroll 1
  for (std::int64_t first = blockIdx.x * teams_if_limited; first < arguments.job.tiles.size;
       first += gridDim.x * teams_if_limited) {
    reduce_tile<T, teams_if_limited>(arguments, first + (threadIdx.x / block_threads));
  }
}

}  // namespace

cudaError_t load_reduce_kernels() {
  return load(reduce_kernel<float>, reduce_kernel<float16>, reduce_kernel<bfloat16>,
              limited_reduce_kernel<float>, limited_reduce_kernel<float16>,
              limited_reduce_kernel<bfloat16>);
}

cudaError_t launch_reduce(const ReduceJob& job, double* squares, cudaStream_t stream,
                          int max_blocks) {
  if (job.sources.count < 1 || job.sources.count > max_gpu_sources) return cudaErrorInvalidValue;
  return with_element_type(job.sources.type, [&]<class T>(T) {
    ReduceArguments arguments{job, squares, all_aligned(job.sum), {}};
    for (int source = 0; source < job.sources.count; ++source) {
      arguments.sources[source] = job.sources.at<T>(source);
      arguments.aligned = arguments.aligned && all_aligned(arguments.sources[source]);
    }
    if (max_blocks == 0 || job.tiles.size <= max_blocks)
      return launch(reduce_kernel<T>, job.tiles.size, arguments, stream);
    return launch(limited_reduce_kernel<T>,
                  std::min<std::int64_t>(max_blocks, divide_up(job.tiles.size, teams_if_limited)),
                  arguments, stream, teams_if_limited * block_threads);
  });
}

}  // namespace shardopt::detail::gpu
