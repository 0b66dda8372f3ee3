#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/collectives.hpp"
#include "shardopt/detail/comm/responder.hpp"

namespace shardopt::detail {

using Clock = std::chrono::steady_clock;

/// Where a rank runs.
struct Placement {
  int rank = 0;
  int size = 1;
  TransportKind kind = TransportKind::threads;
  /// The ranks that read each other's memory, this one included. 0 if that is not known.
  int peers = 0;
  /// Among the ranks of its machine.
  int local_rank = 0;
  int local_size = 1;
  /// Its share of the cores, which is 0 if there are more ranks than those.
  int cores = 0;
};

/// How the ranks of a ProcessGroup reach each other: as threads, as processes, or by NCCL alone.
/// Only the members that take the group wait for another rank, and they do that through it.
class AsyncTransport {
 public:
  /// Counts the merges and gathers from 1.
  using Request = std::uint64_t;

  static constexpr std::uint64_t max_merges = 256;
  static constexpr std::int64_t max_gather_bytes = std::int64_t{256} << 10U;

  explicit AsyncTransport(const Placement& the_placement, std::shared_ptr<Responder> given = {})
      : placement(the_placement),
        responder(given ? std::move(given)
                        : std::make_shared<Responder>(placement.rank, placement.size)) {}
  AsyncTransport(const AsyncTransport&) = delete;
  AsyncTransport& operator=(const AsyncTransport&) = delete;
  virtual ~AsyncTransport() = default;

  const Placement placement;
  const std::shared_ptr<Responder> responder;

  // All ranks start these in the same order, and a gather only when nothing else is under way.
  /// The result is the merge of every rank's `calls`.
  virtual Request start_merge(const CallRange& calls) = 0;
  /// Each of `size` bytes is one rank's, and `mine` lie at `offset`. The result is all of them.
  virtual Request start_gather(std::span<const std::byte> mine, std::int64_t offset,
                               std::int64_t size) = 0;
  /// Copies the result if it is there, and may not be asked again then.
  virtual bool test(Request request, std::span<std::byte> result) = 0;
  [[nodiscard]] virtual std::uint64_t most_merges() const { return max_merges; }

  /// The notice reaches the `responder` of its rank.
  virtual void tell(const Notice& notice, std::span<const std::byte> payload) = 0;
  [[nodiscard]] bool has_notices() const { return placement.kind != TransportKind::nccl; }
  /// The last rank through which a notice passes on its way to that one. It may be this one.
  [[nodiscard]] virtual int last_relay(int /*to*/) const { return placement.rank; }
  /// Does what can be done without waiting. True if all that was told has left.
  virtual bool poll() { return true; }

  // Collective.
  virtual std::shared_ptr<Collectives> connect(ProcessGroup& group, const Call& call,
                                               DeviceContext& device,
                                               const CollectivesSpec& spec) = 0;
  virtual std::shared_ptr<ProcessGroup> split(ProcessGroup& group, const Call& call,
                                              const std::vector<int>& members) = 0;
  /// Once all ranks have departed. Ends what is still under way.
  virtual void finish(ProcessGroup& /*group*/) {}
  /// Local, and the last call.
  virtual void close() noexcept {}

  // Waiting. Unless a transport can wake a rank, that rank polls.

  /// After progress, on which a wait of any rank may end.
  virtual void wake() { idle_since_ = Clock::now(); }
  virtual std::uint64_t wakeups() { return 0; }
  /// Returns once `wakeups()` may differ from `seen`, or at the deadline. A rank that has a core to
  /// itself polls without a pause, as MPI's own waits do. Otherwise, and after a second, pauses
  /// grow.
  virtual void sleep(std::uint64_t /*seen*/, Clock::time_point deadline) {
    using namespace std::chrono_literals;
    const Clock::time_point now = Clock::now();
    if (now - idle_since_ < (placement.cores > 0 ? 1s : 100us)) return std::this_thread::yield();
    std::this_thread::sleep_until(
        std::min(deadline, now + std::min<Clock::duration>((now - idle_since_) / 8, 1ms)));
  }

 private:
  Clock::time_point idle_since_ = Clock::now();
};

}  // namespace shardopt::detail
