#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardopt/detail/comm/async_transport.hpp"
#include "shardopt/detail/comm/call.hpp"

namespace shardopt::detail {

/// Compares the ranks' calls, without holding any rank up: each call starts a merge over all ranks,
/// and its result is read later.
class CallLog {
 public:
  explicit CallLog(AsyncTransport& transport)
      : transport_(transport), requests_(transport.most_merges()) {}

  [[nodiscard]] std::uint64_t posted() const { return posted_; }
  [[nodiscard]] std::uint64_t agreed() const { return agreed_; }
  [[nodiscard]] const Call& last_agreed() const { return last_agreed_; }
  /// The last place is kept for a departure, which must not wait.
  [[nodiscard]] bool has_room() const { return posted_ + 1 < agreed_ + requests_.size(); }

  /// `rank` is this one's in messages.
  void post(const Call& call, int rank) {
    transport_.responder->note_call(call);
    requests_[posted_ % requests_.size()] = transport_.start_merge({{call, rank}, {call, rank}});
    ++posted_;
  }

  /// Takes in the comparisons that have finished. Describes the mismatch, if it gets to one.
  std::optional<std::string> advance() {
    const std::span room = std::as_writable_bytes(std::span(&result_, 1));
    for (; agreed_ < posted_; ++agreed_) {
      if (!result_.differs() && !transport_.test(requests_[agreed_ % requests_.size()], room))
        break;
      if (result_.differs()) return result_.describe_mismatch();
      last_agreed_ = result_.least.call;
    }
    return std::nullopt;
  }

 private:
  AsyncTransport& transport_;
  std::vector<AsyncTransport::Request> requests_;
  std::uint64_t posted_ = 0;
  std::uint64_t agreed_ = 0;
  CallRange result_;
  Call last_agreed_;
};

}  // namespace shardopt::detail
