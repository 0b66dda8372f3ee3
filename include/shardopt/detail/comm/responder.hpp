#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/comm/call.hpp"

namespace shardopt::detail {

/// A message out of turn. It needs nothing of the receiving rank's trainer.
struct Notice {
  enum class Kind : std::uint8_t {
    abort,     ///< The group has failed. The payload says why.
    status,    ///< Asks only for what every answer has.
    offer,     ///< To rank 0: the sender is in the call `key`, and would like company.
    follow,    ///< The same, unless a rank has acted alone since the last collective call.
    withdraw,  ///< To rank 0: it will make that call alone.
    all_came,  ///< From rank 0: all ranks have offered `key`.
    read,      ///< Asks for some `bytes` of the array `key` of an optimizer.
    dropped,   ///< To rank 0: the sender's optimizer has ended.
    released,  ///< From rank 0: it has ended on all ranks.
    answer,
  };
  /// The sender too.
  static constexpr int everyone = -1;

  Kind kind = Kind::status;
  int to = everyone;
  int from = 0;
  /// The collective calls that the sender has made. With `abort`, has finished.
  std::uint64_t calls = 0;
  Call last_call{};
  /// Unless 0, the notice is a question, and its answer has the same.
  std::uint64_t ticket = 0;
  std::uint64_t key = 0;
  std::int64_t optimizer = 0;
  /// The steps after which a `read` wants the array.
  std::int64_t steps = 0;
  Range bytes{};
  /// The size of the array that was read, or the ranks that offer the same call.
  std::int64_t result = 0;
};

/// An optimizer's state, as other ranks read it. For any thread.
class Lender {
 public:
  /// A result that says to ask again.
  static constexpr std::int64_t not_yet = -1;

  virtual ~Lender() = default;
  /// Copies those of the wanted bytes that the array has, and returns its size.
  virtual std::int64_t read(const Notice& question, std::vector<std::byte>& bytes) = 0;
};

/// The part of a rank that acts on notices. For any thread.
class Responder {
 public:
  static constexpr std::uint64_t never = std::numeric_limits<std::uint64_t>::max();

  Responder(int rank, int size)
      : rank_(rank),
        answers_(static_cast<std::size_t>(size)),
        offers_(rank == 0 ? answers_.size() : 0) {}

  /// The group counts as failed once this rank has finished so many calls.
  std::atomic<std::uint64_t> fails_after{never};
  /// The last key of `all_came`.
  std::atomic<std::uint64_t> joined{0};
  /// The world rank of one that has left in good order, if the transport knows of one.
  std::atomic<int> gone{-1};

  /// `tell(notice, payload)` sends the replies.
  template <class Tell>
  // NOLINTNEXTLINE(misc-no-recursion)
  void hear(const Notice& notice, std::span<const std::byte> payload, const Tell& tell) {
    using enum Notice::Kind;
    Notice reply{.kind = answer, .to = notice.from, .ticket = notice.ticket};
    std::vector<std::byte> bytes;
    if (notice.kind == abort) {
      take_failure({reinterpret_cast<const char*>(payload.data()), payload.size()}, notice.calls);
    } else if (notice.kind == offer || notice.kind == follow || notice.kind == withdraw) {
      if (count_offers(notice, reply)) tell(sign({.kind = all_came, .key = notice.key}), {});
    } else if (notice.kind == all_came) {
      joined = notice.key;
    } else if (notice.kind == read) {
      const std::shared_ptr<Lender> lender = find(notice.optimizer);
      reply.result = lender ? lender->read(notice, bytes) : Lender::not_yet;
    } else if (notice.kind == dropped) {
      if (count_drop(notice)) tell(sign({.kind = released, .optimizer = notice.optimizer}), {});
    } else if (notice.kind == released) {
      release(notice.optimizer);
    } else if (notice.kind == answer) {
      const std::lock_guard lock(mutex_);
      answers_[static_cast<std::size_t>(notice.from)] = notice;
      if (!payload.empty()) payload_.assign(payload.begin(), payload.end());
      return;
    }
    if (notice.ticket != 0) tell(sign(reply), bytes);
  }

  void note_call(const Call& call) {
    const std::lock_guard lock(mutex_);
    ++calls_;
    last_call_ = call;
  }

  [[nodiscard]] Notice sign(Notice notice) {
    const std::lock_guard lock(mutex_);
    notice.from = rank_;
    notice.calls = calls_;
    notice.last_call = last_call_;
    return notice;
  }

  /// That rank's last. It also copies as much of the last payload as fits.
  [[nodiscard]] Notice answer_of(int rank, std::span<std::byte> payload = {}) {
    const std::lock_guard lock(mutex_);
    std::copy_n(payload_.begin(), std::min(payload.size(), payload_.size()), payload.begin());
    return answers_[static_cast<std::size_t>(rank)];
  }

  /// The first cause stays. It allocates nothing, since the cause may be an exhausted heap.
  void take_failure(std::string_view cause, std::uint64_t after) {
    Loans ended;  // They are freed outside the lock.
    const std::lock_guard lock(mutex_);
    if (fails_after == never) cause.copy(failure_.data(), failure_.size() - 1);
    fails_after = std::min<std::uint64_t>(fails_after, after);
    ended.swap(loans_);
  }
  /// It never changes once `fails_after` is set.
  [[nodiscard]] std::string_view failure() const { return failure_.data(); }

  /// Until the optimizer has ended on all ranks, or the group has.
  void lend(std::int64_t optimizer, std::shared_ptr<Lender> lender) {
    const std::lock_guard lock(mutex_);
    if (fails_after == never) loans_[optimizer].lender = std::move(lender);
  }

 private:
  struct Loan {
    std::shared_ptr<Lender> lender;
    std::size_t drops = 0;
  };
  using Loans = std::map<std::int64_t, Loan>;

  std::shared_ptr<Lender> find(std::int64_t optimizer) {
    const std::lock_guard lock(mutex_);
    const auto found = loans_.find(optimizer);
    return found != loans_.end() ? found->second.lender : nullptr;
  }

  bool count_drop(const Notice& notice) {
    const std::lock_guard lock(mutex_);
    const auto found = loans_.find(notice.optimizer);
    return found != loans_.end() && ++found->second.drops == answers_.size();
  }

  void release(std::int64_t optimizer) {
    Loans::node_type ended;
    const std::lock_guard lock(mutex_);
    ended = loans_.extract(optimizer);
  }

  /// True for the last rank to come.
  bool count_offers(const Notice& notice, Notice& reply) {
    const std::lock_guard lock(mutex_);
    reply.result = std::ssize(offers_);
    if (notice.key == completed_) return false;
    if (notice.kind == Notice::Kind::withdraw) alone_after_ = notice.calls;
    const bool stays = notice.kind == Notice::Kind::offer || alone_after_ != notice.calls;
    offers_[static_cast<std::size_t>(notice.from)] = stays ? notice.key : 0;
    reply.result = stays ? std::ranges::count(offers_, notice.key) : 0;
    if (reply.result == std::ssize(offers_)) completed_ = notice.key;
    return notice.key == completed_;
  }

  int rank_;
  std::mutex mutex_;
  std::uint64_t calls_ = 0;
  Call last_call_;
  std::array<char, 2048> failure_{};
  std::vector<Notice> answers_;
  std::vector<std::byte> payload_;
  Loans loans_;
  // Rank 0's.
  std::vector<std::uint64_t> offers_;
  std::uint64_t completed_ = 0;
  std::uint64_t alone_after_ = never;
};

}  // namespace shardopt::detail
