#pragma once

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/nccl/launch_gate.hpp"
#include "shardopt/detail/comm/process_group.hpp"
#include "shardopt/detail/device/cuda/runtime_calls.hpp"

namespace shardopt::detail::gpu {

/// Before it, aborting a non-blocking communicator could hang.
inline constexpr int oldest_nccl = NCCL_VERSION(2, 24, 0);
static_assert(NCCL_VERSION_CODE >= oldest_nccl, "shardopt: NCCL must be 2.24 or later");

inline void check(ncclResult_t result, std::string_view call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail<DeviceError>("{} failed: {}. {}", call, ncclGetErrorString(result),
                    ncclGetLastError(nullptr));
}

/// Non-blocking, because a blocking call cannot be timed out.
inline ncclConfig_t non_blocking_config() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.maxCTAs = 32;  // Each takes a multiprocessor. NCCL_MAX_CTAS overrides it.
  return config;
}

inline ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(comm, &state), "ncclCommGetAsyncError");
  return state;
}

/// Collective. The id that rank `maker` has made. The ranks may name different ones.
inline ncclUniqueId share_id(ProcessGroup& group, const Call& call, int device, int maker) {
  const OnDevice current(device);
  ncclUniqueId id{};
  if (group.rank() == maker) check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return group.all_values(call, id)[static_cast<std::size_t>(maker)];
}

/// Owns a group's non-blocking NCCL communicator and those of its teams, and gives them the timeout
/// that NCCL lacks.
///
/// A stalled NCCL kernel holds up every stream that waits for it, and the trainer may then be stuck
/// in a cudaStreamSynchronize of its own. So a watchdog thread aborts the communicator once the
/// group or NCCL has failed, or no call has finished for the length of the timeout. The kernels
/// then end, and the next call throws.
class Communicator {
 public:
  /// Collective. All ranks of `group` give the same id.
  Communicator(const ncclUniqueId& id, int device, ProcessGroup& group)
      : group_(group),
        responder_(group.transport().responder),
        device_(device),
        gate_(LaunchGate::of({std::begin(id.internal), std::end(id.internal)})) {
    try {
      int version = 0;
      check(ncclGetVersion(&version), "ncclGetVersion");
      if (version < oldest_nccl) {
        fail<DeviceError>("the NCCL that was loaded is {}.{}, but must be 2.24 or later",
                          version / 10000, version / 100 % 100);
      }
      const OnDevice current(device_);
      for (Event& event : in_flight_) event = make_event();
      gate_->join(group.rank());
      start(id, {0, 1, group.size(), group.rank()});
      watchdog_ = std::thread([this] { watch(); });
    } catch (...) {
      abort();
      throw;
    }
  }

  ~Communicator() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    stop_.notify_one();
    watchdog_.join();
    abort();
  }

  /// Collective over the whole group. Gives a team its communicator, unless it has one.
  void add(const Call& call, const Team& team) {
    if (team.size == 1 || !teams_.insert(key_of(team)).second) return;
    guarded([&] { start(share_id(group_, call, device_, team.first), team); });
  }

  /// Runs `body`, and counts the GPU memory that goes meanwhile as NCCL's.
  template <class Body>
  void counting_memory(const Body& body) {
    const OnDevice current(device_);
    const std::int64_t before = free_memory();
    body();
    bytes_ += std::max<std::int64_t>(0, before - free_memory());
  }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  Allocation adopt(Allocation memory) { return gate_->adopt(std::move(memory)); }

  /// Calls `calls(comm)` as one NCCL group, and returns once they are on `stream`.
  template <class Calls>
  void enqueue(cudaStream_t stream, const Calls& calls) {
    enqueue(stream, {.size = group_.size()}, calls);
  }

  /// The same with a team's communicator. All ranks use their teams in the same order.
  template <class Calls>
  void enqueue(cudaStream_t stream, const Team& team, const Calls& calls) {
    const OnDevice current(device_);
    guarded([&] {
      await([&] {
        const std::lock_guard lock(mutex_);
        if (started_ - finished_ == in_flight_.size()) retire_finished();
        return started_ - finished_ < in_flight_.size();
      });
      gate_->pass(group_.rank());
      with_comm([&] {
        check(ncclGroupStart(), "ncclGroupStart");
        try {
          calls(comms_.at(key_of(team)));
        } catch (...) {
          (void)ncclGroupEnd();  // The group is the thread's, and must not swallow the trainer's
                                 // calls.
          throw;
        }
        check(ncclGroupEnd(), "ncclGroupEnd");
      });
      await_state("an NCCL call");
      gate_->pass(group_.rank());
      const std::lock_guard lock(mutex_);
      check(cudaEventRecord(native(in_flight_[started_ % in_flight_.size()]), stream),
            "cudaEventRecord");
      if (started_++ == finished_) last_progress_ = Clock::now();
      timeout_ = group_.timeout();
    });
  }

  /// Holds the calling thread until an event that may come after NCCL calls.
  void synchronize(const Event& event) {
    guarded([&] {
      await([&] {
        poll();
        return has_happened(event);
      });
      poll();  // An abort also lets the event happen.
    });
  }

  /// False once it has been aborted. Throws if NCCL has failed.
  [[nodiscard]] bool is_sound() {
    check(error_, "NCCL");
    const std::lock_guard lock(mutex_);
    check(state(), "NCCL");
    return !is_aborted_;
  }

  /// Fails the group if the watchdog has struck, and stops NCCL if the group has failed.
  void relay_failure() {
    if (timed_out_ && !group_.failed()) group_.fail_as_stalled();
    if (const ncclResult_t error = error_; error != ncclSuccess && !group_.failed()) {
      group_.fail(formatted("rank {} {}, and NCCL then failed: {}", group_.world_rank(),
                            group_.last_call().describe(), ncclGetErrorString(error)));
    }
    if (group_.failed()) abort();
  }

  /// Collective, with no call in flight. The orderly end, where the destructor alone would abort.
  void finalize() {
    guarded([&] {
      for (std::size_t left = comms_.size(); left > 0; --left) {
        with_comm([&] { check(ncclCommFinalize(comms_.begin()->second), "ncclCommFinalize"); });
        await_state("ncclCommFinalize");
        with_comm([&] {
          check(ncclCommDestroy(comms_.extract(comms_.begin()).mapped()), "ncclCommDestroy");
        });
      }
    });
  }

  void abort() noexcept {
    {
      const std::lock_guard lock(mutex_);
      abort_locked();
    }
    gate_->leave(group_.rank());
  }

 private:
  /// The same on all ranks, for their teams of one scope.
  static std::pair<int, int> key_of(const Team& team) { return {team.size, team.stride}; }

  void start(const ncclUniqueId& id, const Team& team) {
    counting_memory([&] {
      {
        const std::lock_guard lock(mutex_);
        ncclConfig_t config = non_blocking_config();
        check(ncclCommInitRankConfig(&comms_[key_of(team)], team.size, id, team.member, &config),
              "ncclCommInitRankConfig");
      }
      await_state("starting NCCL");
    });
  }

  /// That of the first communicator that is busy or has failed.
  [[nodiscard]] ncclResult_t state() const {
    for (const auto& [key, comm] : comms_) {
      if (const ncclResult_t each = state_of(comm); each != ncclSuccess) return each;
    }
    return ncclSuccess;
  }

  /// NCCL allows one thread at a time in a communicator.
  template <class Use>
  void with_comm(const Use& use) {
    std::unique_lock lock(mutex_);
    if (!is_aborted_) return use();
    lock.unlock();
    relay_failure();
    group_.throw_if_failed();
    fail<DeviceError>("the NCCL communicator was aborted");
  }

  template <class Body>
  void guarded(const Body& body) {
    try {
      group_.failing_together(body);
    } catch (...) {
      abort();
      throw;
    }
  }

  /// Whether NCCL is still busy with the last call. Throws if it has failed since.
  bool poll(std::string_view what = "NCCL") {
    ncclResult_t result = ncclSuccess;
    with_comm([&] { check(result = state(), what); });
    return result == ncclInProgress;
  }

  template <class Ready>
  void await(const Ready& ready) {
    group_.wait_until(ready, poll_interval);
  }

  /// Until then, the work may not be on its stream yet, and NCCL refuses another call.
  void await_state(std::string_view what) {
    await([&] { return !poll(what); });
  }

  /// The group has failed or is ending, so there is no one to tell if this fails too.
  void abort_locked() noexcept {
    // Together, or one abort could wait for a kernel that only another ends.
    const bool are_several = comms_.size() > 1;
    if (are_several) (void)ncclGroupStart();
    for (const auto& [key, comm] : comms_) {
      if (comm != nullptr) (void)ncclCommAbort(comm);
    }
    if (are_several) (void)ncclGroupEnd();
    comms_.clear();
    is_aborted_ = true;
  }

  void retire_finished() {
    while (finished_ < started_ && has_happened(in_flight_[finished_ % in_flight_.size()])) {
      ++finished_;
      last_progress_ = Clock::now();
    }
  }

  void watch() {
    std::unique_lock lock(mutex_);
    try {
      check(cudaSetDevice(device_), "cudaSetDevice");
      // Otherwise a query of ours would break a CUDA graph that the trainer is capturing.
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
      while (!stop_.wait_for(lock, std::chrono::milliseconds(100), [&] { return stopping_; })) {
        retire_finished();
        if (finished_ == started_ || comms_.empty()) continue;
        if (const ncclResult_t result = state(); result != ncclInProgress) error_ = result;
        timed_out_ = Clock::now() - last_progress_ >= timeout_;
        if (timed_out_ || error_ != ncclSuccess || responder_->fails_after != Responder::never)
          return abort_locked();
      }
    } catch (const DeviceError&) {
      abort_locked();  // The GPU has failed, and says so again to the rank's own thread.
    }
  }

  ProcessGroup& group_;
  std::shared_ptr<const Responder> responder_;
  int device_;
  std::shared_ptr<LaunchGate> gate_;
  std::int64_t bytes_ = 0;
  std::mutex mutex_;
  std::map<std::pair<int, int>, ncclComm_t> comms_;
  bool is_aborted_ = false;
  /// Its keys, for the rank's own thread.
  std::set<std::pair<int, int>> teams_{{group_.size(), 1}};
  /// A ring with an event after each call that may not have finished.
  std::vector<Event> in_flight_ = std::vector<Event>(1024);
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
  Clock::time_point last_progress_;
  Clock::duration timeout_{};
  std::atomic<bool> timed_out_{false};
  /// What NCCL has told the watchdog.
  std::atomic<ncclResult_t> error_{ncclSuccess};
  bool stopping_ = false;
  std::condition_variable stop_;
  std::thread watchdog_;
};

}  // namespace shardopt::detail::gpu
