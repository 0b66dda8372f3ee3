#pragma once

#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardopt::detail::processes {

using Bytes = std::span<const std::byte>;

template <class T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

/// Takes a value off the front.
template <class T>
T take(Bytes& bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes = bytes.subspan(sizeof value);
  return value;
}

/// Carries packets to and from one other rank, in order, as a stream in which each follows its
/// size. No member blocks. Its buffers only grow, so that a step allocates nothing.
class Link {
 public:
  Link() {
    out_.reserve(std::size_t{1} << 16U);
    in_.reserve(std::size_t{1} << 17U);
  }
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// Set once all that will ever come has been received. It is empty after a goodbye.
  std::optional<std::string> ending;

  /// Only queues the packet. A size of 0 is the goodbye.
  void send(std::initializer_list<Bytes> parts) {
    std::size_t size = 0;
    for (const Bytes part : parts) size += part.size();
    out_.reserve(out_.size() + sizeof size + size);
    out_.insert(out_.end(), bytes_of(size).begin(), bytes_of(size).end());
    for (const Bytes part : parts) out_.insert(out_.end(), part.begin(), part.end());
  }

  /// The packet is valid until the next call.
  std::optional<Bytes> receive() {
    while (!ending) {
      Bytes unread = Bytes(in_).subspan(taken_);
      if (unread.size() >= sizeof(std::size_t)) {
        const auto size = take<std::size_t>(unread);
        if (size == 0) ending = "";
        if (size > 0 && size <= unread.size()) {
          taken_ += sizeof size + size;
          return unread.first(size);
        }
      }
      in_.erase(in_.begin(), in_.begin() + static_cast<std::ptrdiff_t>(taken_));
      taken_ = 0;
      if (ending || !read()) break;
    }
    return std::nullopt;
  }

  /// Whether all that was sent will arrive with no further call.
  virtual bool flush() = 0;
  /// Whether another thread than the trainer's may flush and receive.
  [[nodiscard]] virtual bool is_thread_safe() const { return true; }

 protected:
  std::vector<std::byte> out_;
  std::vector<std::byte> in_;

 private:
  /// Appends to `in_`. False if nothing has come.
  virtual bool read() = 0;

  std::size_t taken_ = 0;
};

}  // namespace shardopt::detail::processes
