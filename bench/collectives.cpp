// Reduce-scatter and all-gather of bf16 between ranks that are threads, waiting included. The
// probes move the same bytes within each rank's own memory. Bytes are those that all ranks read and
// write.

#include <cstring>
#include <shardopt/run_ranks.hpp>

#include "beside_probe.hpp"
#include "probes.hpp"

namespace bench {
namespace {

using namespace so::detail;

class Rank final : public GradientSink {
 public:
  Rank(so::Group& group, std::int64_t bytes)
      : group_(group),
        shard_(bytes / 2 / group.size()),
        transport_(group.connector()->connect(Call("benchmark"), cpu_, {bytes, 2})),
        whole_(reinterpret_cast<so::bfloat16*>(transport_->memory())),
        sum_(cpu_, shard_, 0),
        reports_(static_cast<std::size_t>(TileList::over(shard_).size)) {
    std::fill_n(whole_, bytes / 2, so::bfloat16(static_cast<float>(group.rank() + 1)));
    for (int rank = 0; rank < group.size(); ++rank) own_slices_.push_back(slice(rank));
  }

  void receive(std::size_t /*unit*/, Extent part, const Sources& sources) override {
    cpu_.reduce({TileList::over(part.size()), sources, sum_.data() + part.begin, false,
                 reports_.data() + (part.begin / tile_elements)},
                Stream::transfer);
  }

  void reduce_scatter() {
    finish(transport_->start(ReduceScatter{transport_->memory(), so::DType::bf16, shard_, 0, this},
                             Stream::trainer));
  }

  void reduce_scatter_probe() {
    probe_reduce({{}, {own_slices_.data(), group_.size(), so::DType::bf16}, sum_.data()},
                 {0, shard_});
    group_.barrier();
  }

  void all_gather() {
    finish(transport_->start(AllGather{slice(group_.rank()), transport_->memory(), 2 * shard_},
                             Stream::trainer));
  }

  void all_gather_probe() {
    for (int turn = 1; turn < group_.size(); ++turn) {
      std::memcpy(slice((group_.rank() + turn) % group_.size()), slice(group_.rank()),
                  static_cast<std::size_t>(2 * shard_));
    }
    group_.barrier();
  }

  [[nodiscard]] float last_sum() const { return sum_.data()[shard_ - 1]; }
  [[nodiscard]] float last_weight() const {
    return static_cast<float>(whole_[(group_.size() * shard_) - 1]);
  }

 private:
  [[nodiscard]] std::byte* slice(int rank) const {
    return reinterpret_cast<std::byte*>(whole_ + (rank * shard_));
  }
  void finish(Ticket ticket) { transport_->await_release(ticket, Stream::trainer); }

  so::Group& group_;
  CpuBackend cpu_{1};
  std::int64_t shard_;
  std::unique_ptr<Transport> transport_;
  so::bfloat16* whole_;
  Array<float> sum_;
  std::vector<TileReport> reports_;
  std::vector<const void*> own_slices_;
};

void reduce_scatter(benchmark::State& state) {
  const std::int64_t bytes = state.range(0);
  const auto ranks = static_cast<int>(state.range(1));
  so::run_ranks(ranks, [&](so::Group& group) {
    Rank rank(group, bytes);
    rank.reduce_scatter();
    require_answer("the sum", rank.last_sum(), ranks * (ranks + 1) / 2.0);
    measure(
        state, group, [&] { rank.reduce_scatter(); }, [&] { rank.reduce_scatter_probe(); },
        bytes * (ranks + 2));
  });
}

void all_gather(benchmark::State& state) {
  const std::int64_t bytes = state.range(0);
  const auto ranks = static_cast<int>(state.range(1));
  so::run_ranks(ranks, [&](so::Group& group) {
    Rank rank(group, bytes);
    rank.all_gather();
    require_answer("the last rank's weight", rank.last_weight(), ranks);
    measure(
        state, group, [&] { rank.all_gather(); }, [&] { rank.all_gather_probe(); },
        2 * bytes * (ranks - 1));
  });
}

void configure(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"bytes", "ranks"})->ArgsProduct({{4 << 10, 1 << 20, 64 << 20, 256 << 20}, {2}});
  cases->UseManualTime()->Unit(benchmark::kMicrosecond)->Iterations(31);
}

BENCHMARK(reduce_scatter)->Apply(configure);
BENCHMARK(all_gather)->Apply(configure);

}  // namespace
}  // namespace bench
