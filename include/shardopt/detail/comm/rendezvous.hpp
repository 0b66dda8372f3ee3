// A call that one rank may make alone, or all ranks together, as a save is.
//
// A rank cannot tell another that is late from one that will never come. So it offers the call to
// rank 0's Responder, and waits a moment. Only if all ranks offer it at once is it announced, as a
// collective. Otherwise each rank that comes makes it alone, which must have the same result.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "shardopt/detail/comm/process_group.hpp"

namespace shardopt::detail {

class Rendezvous {
 public:
  /// Ends the work of a rank that began alone.
  struct AllCame {};

  /// For a quick call. False if this rank must make it alone. With `patience` it waits just so
  /// long, even if a rank has acted alone before.
  static bool is_joined(ProcessGroup& group, const Call& call,
                        std::optional<Clock::duration> patience = {}) {
    Rendezvous rendezvous(group, call, patience ? Notice::Kind::offer : Notice::Kind::follow);
    return rendezvous.wait(patience) || !rendezvous.withdraw();
  }

  /// For a long one. True if `work(rendezvous)` has made the call alone. It must `check` often, and
  /// `commit` before it does what lasts.
  template <class Work>
  static bool try_alone(ProcessGroup& group, const Call& call, const Work& work) {
    Rendezvous rendezvous(group, call, Notice::Kind::offer);
    if (rendezvous.wait()) return false;
    try {
      work(rendezvous);
      return true;
    } catch (const AllCame&) {
      return false;
    } catch (const Error&) {
      if (group.failed() || rendezvous.withdraw()) throw;
      return false;
    }
  }

  void check() const {
    if (have_all_come()) throw AllCame();
  }
  void commit() {
    if (!withdraw()) throw AllCame();
  }

  /// Waits until `ready()`, which may depend on another rank that is alone in the same call.
  template <class Ready>
  void wait_until(const Ready& ready) const {
    group_.wait_until([&] { return check(), ready(); }, std::chrono::milliseconds(5));
  }

 private:
  Rendezvous(ProcessGroup& group, const Call& call, Notice::Kind kind)
      : group_(group),
        kind_(kind),
        key_((std::hash<std::string_view>()(call.identity()) + (2 * group.announced())) | 1U) {
    group.throw_if_failed();
    group.note(call);
    if (!have_all_come()) group.tell({.kind = kind_, .to = 0, .key = key_});
  }

  [[nodiscard]] bool have_all_come() const {
    return group_.size() == 1 || !group_.transport().has_notices() ||
           group_.responder().joined == key_;
  }

  /// It gives up early if another rank has gone on. It stays longer in company, where all will
  /// probably come.
  bool wait(std::optional<Clock::duration> patience = {}) {
    using namespace std::chrono_literals;
    const Clock::time_point start = Clock::now();
    for (Clock::duration waited = 1ms;; waited += std::min<Clock::duration>(waited, 100ms)) {
      group_.wait_until([&] { return have_all_come() || Clock::now() >= start + waited; }, 1ms);
      if (have_all_come()) return true;
      const Notice answer = group_.ask({.kind = kind_, .to = 0, .key = key_});
      const Notice other = group_.rank() == 0 ? group_.ask({.to = 1}) : answer;
      if (other.calls > group_.announced() || answer.result == 0) return false;
      if (waited >= std::min(patience.value_or(answer.result > 1 ? 30s : 1s), group_.timeout() / 4))
        return false;
    }
  }

  /// False if it is too late for that.
  bool withdraw() {
    is_alone_ =
        is_alone_ ||
        group_.ask({.kind = Notice::Kind::withdraw, .to = 0, .key = key_}).result < group_.size();
    return is_alone_;
  }

  ProcessGroup& group_;
  Notice::Kind kind_;
  std::uint64_t key_;
  bool is_alone_ = false;
};

}  // namespace shardopt::detail
