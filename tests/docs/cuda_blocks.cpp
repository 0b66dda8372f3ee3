// Only compiled. examples/cuda runs the same.

#include <shardopt/cuda.hpp>
#ifdef WITH_MPI
#include <shardopt/mpi.hpp>
#endif

namespace so = shardopt;

namespace {

[[maybe_unused]] void on_threads(const so::Model& model, cudaStream_t (*stream_of)(int)) {
  so::run_ranks(so::cuda::device_count(), [&](so::Group& threads) {
    so::Options options;
    options.device = so::cuda::device(threads.rank(), stream_of(threads.rank()));
    so::cuda::Group group(threads, options.device);
    so::Optimizer<so::Stage3, so::Bf16> opt(group, model, options);
  });
}

#ifdef WITH_MPI
[[maybe_unused]] void on_processes(so::mpi::Group& group, so::Options& options,
                                   cudaStream_t stream) {
  options.device = so::cuda::device(group.local_rank(), stream);
  so::cuda::Group gpus(group, options.device);
}
#endif

}  // namespace
