#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace shardopt::detail {

struct Message {
  enum class Direction : std::uint8_t { send, receive };

  Direction direction;
  std::byte* data;
  std::int64_t bytes;
  int peer;
};

/// How the connection to a rank has ended.
struct Ending {
  int rank = 0;
  /// Empty if that rank said goodbye.
  std::string cause{};
};

/// Carries messages between processes: MPI does, or a trainer's own Transport. All groups that come
/// from one share it. No member waits for another rank.
class Network {
 public:
  /// Names a message that was started. It is never 0.
  using Request = std::uintptr_t;

  static constexpr std::int64_t max_message_bytes = std::int64_t{32} << 20U;

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  /// The lowest that no group or optimizer of this rank has used.
  int next_tag = 1;

  /// Between two ranks, the messages of one tag match in order. A rank may send to itself. The
  /// caller keeps the buffer until the request has finished.
  virtual Request start(const Message& message, int tag) = 0;
  /// Whether it has finished. It is then forgotten.
  virtual bool test(Request request) = 0;
  /// Takes a receive back, and forgets it. False if its buffer may still be written.
  virtual bool cancel(Request request) = 0;

  /// The first, if the network can tell.
  virtual std::optional<Ending> ending() { return std::nullopt; }
  /// Whether another thread than the trainer's may call it too.
  [[nodiscard]] virtual bool is_thread_safe() const = 0;
  /// The last call. Unless `is_orderly`, messages may be unfinished.
  virtual void close(bool is_orderly) noexcept = 0;

  /// As `test`, but it may be asked again: a finished request becomes 0.
  bool finished(Request& request) {
    const Request polled = std::exchange(request, 0);  // It is also forgotten if `test` throws.
    if (polled != 0 && !test(polled)) request = polled;
    return request == 0;
  }

  /// Empties `requests` once all have finished.
  bool finished(std::vector<Request>& requests) {
    while (!requests.empty() && finished(requests.back())) requests.pop_back();
    return requests.empty();
  }
};

}  // namespace shardopt::detail
