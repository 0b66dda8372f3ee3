#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <new>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/base/fork.hpp"
#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/comm/stragglers.hpp"
#include "shardopt/error.hpp"

namespace shardopt::detail {

/// How often a host thread looks at an NCCL call or a GPU event that it waits for.
inline constexpr std::chrono::microseconds poll_interval{20};

/// One rank's end of a group: the call log, small gathers on the host, and failure.
///
/// Why nothing hangs. Each rank announces every collective call that the user makes. A call is
/// agreed once all ranks have announced the same one, and no weight changes before that. Different
/// calls, an exception or a departure fail the group. Waits for other ranks go through
/// `wait_until`, which ends on failure or at the timeout.
///
/// A rank may be in several groups, by `split` or as a part of a model. They then fail together,
/// and a wait in any of them moves the transfers of all along.
class ProcessGroup {
 public:
  /// What all of a rank's groups share.
  struct Family {
    std::vector<ProcessGroup*> groups;
    Call last_call;
    /// Whether a call has thrown their failure.
    bool has_reported = false;
    /// Whether `run_ranks` or `mpi::run` will throw it when it ends.
    bool has_runner = false;
    /// Why a background save failed, if no call was left to throw that.
    std::string lost_save;
  };

  explicit ProcessGroup(std::unique_ptr<AsyncTransport> transport)
      : transport_(std::move(transport)),
        log_(*transport_),
        world_ranks_(static_cast<std::size_t>(size())) {
    std::iota(world_ranks_.begin(), world_ranks_.end(), 0);
    family_->groups.push_back(this);
  }
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup() {
    if (!has_ended_) transport_->close();
    std::erase(family_->groups, this);
  }

  /// As in TransportOptions.
  std::function<void()> while_waiting;
  /// Once set, this rank needs no other, and its own failure concerns none.
  bool is_departing = false;
  const ForkGuard fork_guard;

  [[nodiscard]] AsyncTransport& transport() const { return *transport_; }
  [[nodiscard]] Responder& responder() const { return *transport_->responder; }
  [[nodiscard]] Family& family() const { return *family_; }
  [[nodiscard]] int rank() const { return transport_->placement.rank; }
  [[nodiscard]] int size() const { return transport_->placement.size; }
  [[nodiscard]] int cores() const { return std::max(1, transport_->placement.cores); }

  // Messages name a rank by its place in the group that this one was first split from.
  [[nodiscard]] int world_rank() const { return world_rank(rank()); }
  [[nodiscard]] int world_rank(int of) const { return world_ranks_[static_cast<std::size_t>(of)]; }
  [[nodiscard]] std::vector<int> world_ranks(std::vector<int> members) const {
    for (int& member : members) member = world_rank(member);
    return members;
  }

  /// This rank's place among `members`.
  [[nodiscard]] int place_in(const std::vector<int>& members) const {
    return static_cast<int>(std::ranges::find(members, rank()) - members.begin());
  }

  /// Local. The group of some of this one's ranks, which `transport` connects. `join` must follow,
  /// and cannot fail.
  std::shared_ptr<ProcessGroup> make_child(std::unique_ptr<AsyncTransport> transport,
                                           const std::vector<int>& members) {
    auto child = std::make_shared<ProcessGroup>(std::move(transport));
    child->world_ranks_ = world_ranks(members);
    child->timeout_ = timeout_;
    child->while_waiting = while_waiting;
    family_->groups.reserve(family_->groups.size() + 1);
    return child;
  }

  /// Local. From now on the two groups fail together.
  void join(ProcessGroup& other) {
    const std::shared_ptr<Family> theirs = other.family_;
    if (theirs == family_) return;
    family_->groups.insert(family_->groups.end(), theirs->groups.begin(), theirs->groups.end());
    family_->has_runner = family_->has_runner || theirs->has_runner;
    for (ProcessGroup* group : theirs->groups) group->family_ = family_;
  }

  [[nodiscard]] Clock::duration timeout() const { return timeout_; }
  void set_timeout(std::chrono::duration<double> timeout) {
    require_positive("the timeout in seconds", timeout.count());
    // A deadline any further off would overflow the clock.
    const std::chrono::duration<double> century = std::chrono::years(100);
    timeout_ = std::chrono::ceil<Clock::duration>(std::min(timeout, century));
  }

  std::int64_t number_next_optimizer() { return ++optimizers_; }
  void attach(Collectives& collectives) { collectives_.push_back(&collectives); }
  void detach(Collectives& collectives) { std::erase(collectives_, &collectives); }

  // Calls.

  /// Remembers a call that involves no other rank, for error messages.
  void note(const Call& call) { family_->last_call = call; }
  [[nodiscard]] const Call& last_call() const { return family_->last_call; }

  /// Logs a collective call, without waiting for the other ranks to make it.
  void announce(const Call& call) {
    note(call);
    throw_if_failed();
    wait_until([&] { return agreed(), log_.has_room(); });
    failing_together([&] { log_.post(call, world_rank()); });
  }
  /// It neither waits nor throws the group's failure.
  void announce_departure() {
    if (!failed()) log_.post(Call::departure(), world_rank());
  }
  [[nodiscard]] std::uint64_t announced() const { return log_.posted(); }

  /// How many calls, from the first, all ranks have announced alike.
  std::uint64_t agreed() {
    if (has_failed()) return log_.agreed();
    if (const std::optional<std::string> mismatch = log_.advance()) fail(*mismatch);
    return log_.agreed();
  }
  void await_agreement(std::uint64_t calls) {
    wait_until([&] { return agreed() >= calls; });
  }

  // These announce `call` and wait. They succeed on all ranks, or throw GroupError on all. Only the
  // failure of another of a rank's groups can end one that has succeeded elsewhere.

  void barrier(const Call& call) {
    announce(call);
    await_agreement(announced());
  }

  /// Each byte is one rank's, and `mine` are this one's. Afterwards every rank has all.
  void gather(const Call& call, std::span<std::byte> bytes, Range mine) {
    throw_if_failed();
    before_data_ = announced();
    barrier(call);
    Range{0, size() > 1 ? std::ssize(bytes) : 0}.in_chunks(
        AsyncTransport::max_gather_bytes, [&](Range part) {
          const auto of = [&](Range range) {
            return std::span(bytes.data() + range.begin, static_cast<std::size_t>(range.size()));
          };
          const Range own =
              mine.within(part).empty() ? Range{part.begin, part.begin} : mine.within(part);
          AsyncTransport::Request request = 0;
          failing_together([&] {
            request = transport_->start_gather(of(own), own.begin - part.begin, part.size());
          });
          wait_until([&] { return transport_->test(request, of(part)); });
        });
    before_data_ = Responder::never;
  }

  void all_gather(const Call& call, std::span<const std::byte> mine, std::span<std::byte> all) {
    const std::int64_t begin = rank() * std::ssize(mine);
    std::ranges::copy(mine, all.begin() + begin);
    gather(call, all, {begin, begin + std::ssize(mine)});
  }

  /// Every rank's value, by rank.
  template <class T>
  std::vector<T> all_values(const Call& call, const T& mine) {
    std::vector<T> all(static_cast<std::size_t>(size()));
    all_gather(call, std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  void broadcast(const Call& call, std::span<std::byte> bytes, int root) {
    gather(call, bytes, {0, rank() == root ? std::ssize(bytes) : 0});
  }

  // Notices.

  void tell(const Notice& notice) {
    if (!failed()) failing_together([&] { transport_->tell(responder().sign(notice), {}); });
  }

  /// Waits for the answer, and copies its payload.
  Notice ask(Notice question, std::span<std::byte> payload = {}) {
    throw_if_failed();
    question.ticket = ++tickets_;
    tell(question);
    wait_until([&] { return responder().answer_of(question.to).ticket == question.ticket; });
    return responder().answer_of(question.to, payload);
  }

  // Waiting.

  /// Waits until `ready()`. Meanwhile it moves the transfers of all this rank's optimizers along,
  /// since another rank may be waiting for one of them. `poll` is for a condition that changes with
  /// no `wake()`.
  template <class Ready>
  void wait_until(const Ready& ready, Clock::duration poll = std::chrono::hours(1)) {
    if (ready()) return;
    const Clock::time_point deadline = Clock::now() + timeout_;
    for (std::uint64_t census = 0;;) {
      const std::uint64_t seen = transport_->wakeups();
      // Read before `ready`, so that a call that was agreed before a failure succeeds everywhere.
      const bool had_failed = failed();
      move_transfers();
      if (ready()) return;
      if (had_failed) throw GroupError(report_failure());
      const Clock::time_point now = Clock::now();
      if (census == 0 && now >= deadline - time_to_answer()) census = ask_everyone();
      if (now >= deadline) fail_as_stalled(census);
      pause(seen, now, std::min(census == 0 ? deadline - time_to_answer() : deadline, now + poll));
    }
  }

  /// For a wait that depends on no other rank. Throws if the group has failed, or is interrupted.
  void allow_interruption() {
    throw_if_failed();
    if (while_waiting) failing_together(while_waiting);
  }

  /// How long those waits have had nothing to do, in all.
  [[nodiscard]] Clock::duration idle() const { return idle_; }

  // Failure.

  /// Makes every rank's current or next call throw GroupError. The first message stays. It never
  /// throws, since destructors call it.
  void fail(std::string_view message) noexcept {
    for (ProcessGroup* group : family_->groups) group->fail_alone(message);
  }

  [[nodiscard]] bool failed() {
    if (family_->groups.size() > 1) spread_failure();
    return has_failed_alone();
  }
  void throw_if_failed() {
    if (failed()) throw GroupError(report_failure());
  }

  /// As `fail(explain())`, even if there is no memory left to explain in.
  template <class Explain>
  void fail_with(const Explain& explain) {
    try {
      fail(explain());
    } catch (const std::bad_alloc&) {
      std::array<char, 48> text{};
      std::snprintf(text.data(), text.size(), "rank %d ran out of heap memory", world_rank());
      fail(text.data());
    }
  }

  void fail_with_current_exception() {
    fail_with([&] {
      return formatted("rank {} {} and then threw: {}", world_rank(), last_call().describe(),
                       current_exception_text());
    });
  }

  /// Runs work that no rank may leave half done. If it throws, the group fails, so that a caller
  /// who catches the exception cannot pair its next call with the rest of the others' work.
  template <class Body>
  void failing_together(const Body& body) {
    try {
      body();
    } catch (...) {
      fail_with_current_exception();
      throw;
    }
  }

  /// Runs a user's call that is made of several collectives, and throws its own errors on all ranks
  /// alike. Only the heap can fail one rank between any two of them, and that fails the group.
  template <class Body>
  decltype(auto) guarding_heap(const Body& body) {
    try {
      return body();
    } catch (const std::bad_alloc&) {
      fail_with([&] {
        return formatted("rank {} {} and ran out of heap memory", world_rank(),
                         last_call().describe());
      });
      throw GroupError(report_failure());
    }
  }

  /// For a wait that is not `wait_until`'s.
  void fail_as_stalled() {
    const std::uint64_t census = ask_everyone();
    poll_briefly([&] {
      return std::ranges::all_of(world_ranks_, [&, rank = 0](int) mutable {
        return !transport_->has_notices() || responder().answer_of(rank++).ticket == census;
      });
    });
    fail_as_stalled(census);
  }

  /// From here on the transport is not used, and any use of the group throws.
  void end(std::string_view why) noexcept {
    responder().take_failure(why, 0);
    if (!std::exchange(has_ended_, true)) transport_->close();
  }
  [[nodiscard]] bool has_ended() const { return has_ended_; }

 private:
  [[nodiscard]] std::uint64_t finished() const { return std::min(log_.agreed(), before_data_); }

  /// An abort can overtake the last messages of a call that its sender finished. It takes effect
  /// only after that call, which so succeeds on all ranks.
  [[nodiscard]] bool has_failed() const {
    return finished() >= responder().fails_after || fork_guard.is_forked();
  }

  // As `fail` and `failed`, for this group and not the rank's others.

  void fail_alone(std::string_view message) noexcept {
    if (has_failed()) return;
    responder().take_failure(message, finished());
    if (is_departing) return;
    try {
      transport_->tell({.kind = Notice::Kind::abort, .from = rank(), .calls = finished()},
                       std::as_bytes(std::span(responder().failure())));
      poll_briefly([&] { return transport_->poll(); });
    } catch (...) {  // NOLINT(bugprone-empty-catch): ranks that cannot be told will time out
    }
  }

  bool has_failed_alone() {
    if (has_ended_ || fork_guard.is_forked()) return true;
    try {
      transport_->poll();
      agreed();
    } catch (...) {
      fail_with_current_exception();
    }
    return has_failed();
  }

  void spread_failure() {
    for (ProcessGroup* group : family_->groups) {
      if (!group->has_ended_ && group->has_failed_alone())
        return fail(group->responder().failure());
    }
  }

  std::string report_failure() {
    family_->has_reported = true;
    if (fork_guard.is_forked()) return "a forked child cannot use its parent's group or optimizers";
    return std::string(responder().failure());
  }

  void move_transfers() {
    failing_together([&] {
      for (const ProcessGroup* group : family_->groups) {
        if (group->has_ended_ || fork_guard.is_forked()) continue;
        for (Collectives* collectives : group->collectives_) collectives->progress();
      }
    });
  }

  void pause(std::uint64_t seen, Clock::time_point now, Clock::time_point until) {
    if (const int gone = responder().gone; gone >= 0 && last_call() != Call::departure())
      fail(formatted("rank {} has ended, but rank {} still needs it", gone, world_rank()));
    if (while_waiting && now - interrupted_ > std::chrono::milliseconds(50)) {
      interrupted_ = now;
      failing_together(while_waiting);
    }
    transport_->sleep(seen, until);
    idle_ += Clock::now() - now;
  }

  /// The last part of the timeout, in which the ranks say where they are.
  [[nodiscard]] Clock::duration time_to_answer() const {
    return std::min<Clock::duration>(timeout_ / 4, std::chrono::seconds(2));
  }

  template <class Done>
  void poll_briefly(const Done& done) {
    const Clock::time_point deadline = Clock::now() + time_to_answer();
    while (!done() && Clock::now() < deadline) {
      transport_->poll();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  /// Returns the ticket.
  std::uint64_t ask_everyone() {
    tell({.ticket = ++tickets_});
    return tickets_;
  }

  void fail_as_stalled(std::uint64_t census) {
    fail(formatted("timeout: rank {} {} and waited {:g} s for {}", world_rank(),
                   last_call().describe(), std::chrono::duration<double>(timeout_).count(),
                   describe_stragglers(*transport_, census, log_, world_ranks_)));
  }

  std::vector<Collectives*> collectives_;
  std::shared_ptr<Family> family_ = std::make_shared<Family>();
  std::unique_ptr<AsyncTransport> transport_;
  CallLog log_;
  std::vector<int> world_ranks_;
  /// While a call's data is on its way, the number of calls before it.
  std::uint64_t before_data_ = Responder::never;
  std::uint64_t tickets_ = 0;
  std::int64_t optimizers_ = 0;
  bool has_ended_ = false;
  Clock::duration timeout_ = std::chrono::minutes(10);
  Clock::duration idle_{};
  Clock::time_point interrupted_;
};

}  // namespace shardopt::detail
