#pragma once

#include <fmt/core.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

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
    std::string text = fmt::format("called {}({})", function_.data(), subject_.data());
    if (optimizer_ > 1) text += fmt::format(" on optimizer {}", optimizer_);
    return text;
  }

  bool operator==(const Call&) const = default;

 private:
  std::array<char, 24> function_{};
  std::array<char, 88> subject_{};
  std::int64_t key_ = 0;
  /// Counts a group's optimizers from 1; 0 for a call on the group itself.
  std::int64_t optimizer_ = 0;
};

inline std::string describe_mismatch(int rank, const Call& call, int other_rank,
                                     const Call& other_call) {
  return fmt::format(
      "the ranks disagree: rank {} {}, while rank {} {}. All ranks must make these calls, in the "
      "same order",
      rank, call.describe(), other_rank, other_call.describe());
}

}  // namespace shardopt::detail
