#pragma once

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "shardopt/detail/mpi/call_log.hpp"
#include "shardopt/detail/mpi/mpi_calls.hpp"
#include "shardopt/detail/mpi/noticeboard.hpp"
#include "shardopt/detail/mpi/roll_call.hpp"
#include "shardopt/detail/transport/channel.hpp"
#include "shardopt/detail/transport/failure_text.hpp"

namespace shardopt::detail::mpi {

/// A rank that is a process. No blocking MPI call can be timed out, so it starts and polls.
class MpiChannel final : public Channel {
 public:
  /// `comm` is the library's own.
  explicit MpiChannel(MPI_Comm comm)
      : Channel(rank_in(comm), ranks_in(comm)), comm_(comm), log_(comm), notices_(comm) {}

  [[nodiscard]] MPI_Comm comm() const { return comm_; }

  /// `sharers` ranks run on the same `cores`.
  void share_cores(int cores, int sharers) {
    cores_ = std::max(1, cores / sharers);
    may_spin_ = sharers <= cores;
  }
  [[nodiscard]] int cores() const override { return cores_; }

  std::uint64_t agreed() override {
    if (has_failed()) return log_.agreed();
    if (const std::optional<std::string> mismatch = log_.advance()) fail(*mismatch);
    return log_.agreed();
  }

  void all_gather(const Call& call, std::span<const std::byte> mine,
                  std::span<std::byte> all) override {
    const auto ranks = static_cast<std::size_t>(size());
    in_rounds(call, mine.size(), ranks, [&](std::size_t at, std::size_t bytes) {
      std::copy_n(mine.data() + at, bytes,
                  parcel_.data() + (static_cast<std::size_t>(rank()) * bytes));
      check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, parcel_.data(),
                           static_cast<int>(bytes), MPI_BYTE, comm_, &collective_),
            "MPI_Iallgather");
      wait_until([&] { return is_complete(collective_); });
      for (std::size_t from = 0; from < ranks; ++from) {
        std::copy_n(parcel_.data() + (from * bytes), bytes, all.data() + (from * mine.size()) + at);
      }
    });
  }

  void broadcast(const Call& call, std::span<std::byte> data, int root) override {
    in_rounds(call, data.size(), 1, [&](std::size_t at, std::size_t bytes) {
      if (rank() == root) std::copy_n(data.data() + at, bytes, parcel_.data());
      check(
          MPI_Ibcast(parcel_.data(), static_cast<int>(bytes), MPI_BYTE, root, comm_, &collective_),
          "MPI_Ibcast");
      wait_until([&] { return is_complete(collective_); });
      if (rank() != root) std::copy_n(parcel_.data(), bytes, data.data() + at);
    });
  }

  void fail(std::string_view message) override {
    if (has_failed()) return;
    take_failure(message, finished());
    Notice notice{.kind = Notice::Kind::failure, .calls = finished()};
    failure_.get().copy(notice.text.data(), notice.text.size() - 1);
    try {
      notices_.send_to_all(notice);
      poll_briefly([&] { return notices_.all_sent(); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): ranks that cannot be told will time out
    }
  }

  [[nodiscard]] bool failed() override {
    try {
      read_notices();
      agreed();
    } catch (const GroupError& error) {
      fail(error.what());
    }
    return has_failed();
  }

  void wake() override { idle_since_ = Clock::now(); }

  /// The last MPI calls. Any later use of the group throws.
  void close() {
    take_failure("this mpi::Group has ended, with MPI_Finalize or mpi::run", 0);
    notices_.close();
    log_.close();
  }

 private:
  static constexpr std::uint64_t never = std::numeric_limits<std::uint64_t>::max();
  static constexpr std::size_t parcel_bytes = std::size_t{1} << 20U;

  [[nodiscard]] std::uint64_t finished() const { return std::min(log_.agreed(), before_data_); }

  /// A notice can overtake the last messages of a call that its sender finished. It takes effect
  /// only after that call, which so succeeds on all ranks.
  [[nodiscard]] bool has_failed() const { return finished() >= fails_after_; }

  void take_failure(std::string_view message, std::uint64_t after) {
    if (fails_after_ == never) failure_.set(message);
    fails_after_ = std::min(fails_after_, after);
  }

  void read_notices() {
    while (const std::optional<Notice> notice = notices_.receive()) {
      if (notice->kind == Notice::Kind::failure) {
        take_failure(notice->text.data(), notice->calls);
      } else if (notice->kind == Notice::Kind::roll_call) {
        notices_.send({Notice::Kind::present, 0, announced(), last_call()}, notice->from);
      } else if (roll_call_) {
        roll_call_->add(notice->from, {notice->calls, notice->last_call});
      }
    }
  }

  /// Data goes through `parcel_`, because after a failure MPI may write to it at any later time.
  template <class Round>
  void in_rounds(const Call& call, std::size_t bytes, std::size_t senders, const Round& round) {
    throw_if_failed();
    before_data_ = announced();
    barrier(call);
    const std::size_t limit = std::max<std::size_t>(1, parcel_.size() / senders);
    for (std::size_t at = 0; at < bytes; at += limit) round(at, std::min(limit, bytes - at));
    before_data_ = never;
  }

  void post(const Call& call) override {
    throw_if_failed();
    wait_until([&] { return agreed() + CallLog::capacity > announced(); });
    log_.post(call);
    wake();
  }

  std::uint64_t wakeups() override { return 0; }

  /// MPI moves data only while it is polled. A rank that has a core to itself polls without a
  /// pause, as MPI's own waits do. Otherwise, and after a second, pauses grow with the time waited.
  void sleep(std::uint64_t /*seen*/, Clock::time_point deadline) override {
    using namespace std::chrono_literals;
    const Clock::time_point now = Clock::now();
    if (now - idle_since_ < (may_spin_ ? 1s : 100us)) return std::this_thread::yield();
    std::this_thread::sleep_until(
        std::min(deadline, now + std::min<Clock::duration>((now - idle_since_) / 8, 1ms)));
  }

  [[nodiscard]] Clock::duration time_to_find_laggards() const override {
    return std::min<Clock::duration>(timeout() / 4, std::chrono::seconds(2));
  }

  template <class Done>
  void poll_briefly(const Done& done) {
    const Clock::time_point deadline = Clock::now() + time_to_find_laggards();
    while (!done() && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  std::string describe_laggards() override {
    roll_call_.emplace(rank(), size(), RollCall::Answer{announced(), last_call()});
    notices_.send_to_all({.kind = Notice::Kind::roll_call});
    poll_briefly([&] { return failed() || roll_call_->complete(); });
    return roll_call_->describe(log_.last_agreed());
  }

  std::string report_failure() override { return failure_.get(); }

  MPI_Comm comm_;
  CallLog log_;
  Noticeboard notices_;
  std::optional<RollCall> roll_call_;
  std::vector<std::byte> parcel_ = std::vector<std::byte>(parcel_bytes);
  MPI_Request collective_ = MPI_REQUEST_NULL;
  /// While a call's data is on its way, the number of calls before it.
  std::uint64_t before_data_ = never;
  FailureText failure_;
  std::uint64_t fails_after_ = never;
  int cores_ = 1;
  bool may_spin_ = false;
  Clock::time_point idle_since_ = Clock::now();
};

}  // namespace shardopt::detail::mpi
