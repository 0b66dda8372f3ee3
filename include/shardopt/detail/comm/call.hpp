#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "shardopt/detail/base/format.hpp"

namespace shardopt::detail {

/// A user's call, as the ranks compare it. Plain bytes, so that any transport can carry it.
class Call {
 public:
  Call() = default;

  /// `subject` names what the call is about and may be cut short; `key` must then tell it apart.
  explicit Call(std::string_view function, std::string_view subject = {}, std::int64_t key = 0,
                std::int64_t optimizer = 0)
      : key_(key), optimizer_(optimizer) {
    function.copy(function_.data(), function_.size() - 1);
    subject.copy(subject_.data(), subject_.size() - 1);
  }

  /// What a rank announces when it leaves its group for good.
  static Call departure() { return Call("departure"); }

  /// As in "called forward(block0)".
  [[nodiscard]] std::string describe() const {
    if (*this == Call()) return "made no call";
    if (*this == departure()) return "has returned";
    std::string text = formatted("called {}({})", function_.data(), subject_.data());
    if (optimizer_ > 1) text += formatted(" on optimizer {}", optimizer_);
    return unwinding_ != 0 ? text + " because of an exception" : text;
  }

  /// Notes that an exception made this call. It is still the same call.
  void mark_unwinding() { unwinding_ = 1; }

  /// The same call, for a group in which its optimizer has another number.
  [[nodiscard]] Call on_optimizer(std::int64_t number) const {
    Call call = *this;
    call.optimizer_ = number;
    return call;
  }

  /// All that makes two calls the same.
  [[nodiscard]] std::string_view identity() const {
    return {reinterpret_cast<const char*>(this), offsetof(Call, unwinding_)};
  }
  bool operator==(const Call& other) const { return identity() == other.identity(); }

 private:
  std::array<char, 24> function_{};
  std::array<char, 88> subject_{};
  [[maybe_unused]] std::int64_t key_ = 0;  // Read through `identity`.
  /// Counts a group's optimizers from 1; 0 for a call on the group itself.
  std::int64_t optimizer_ = 0;
  std::int64_t unwinding_ = 0;
};

/// The least and the greatest of some ranks' calls. If those two are the same, all are.
struct CallRange {
  struct Entry {
    Call call;
    int rank = 0;
  };

  /// Of equal calls the lowest rank wins, so that the order of merging does not matter.
  void merge(const CallRange& other) {
    const auto key = [](const Entry& entry, int sign) {
      return std::pair(entry.call.identity(), sign * entry.rank);
    };
    if (key(other.least, 1) < key(least, 1)) least = other.least;
    if (key(other.greatest, -1) > key(greatest, -1)) greatest = other.greatest;
  }

  [[nodiscard]] bool differs() const { return least.call != greatest.call; }

  [[nodiscard]] std::string describe_mismatch() const {
    const Entry& first = least.rank < greatest.rank ? least : greatest;
    const Entry& second = least.rank < greatest.rank ? greatest : least;
    return formatted(
        "the ranks disagree: rank {} {}, while rank {} {}. All ranks must make these calls, in the "
        "same order",
        first.rank, first.call.describe(), second.rank, second.call.describe());
  }

  Entry least;
  Entry greatest;
};

}  // namespace shardopt::detail
