#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "shardopt/detail/base/leak.hpp"
#include "shardopt/detail/comm/network.hpp"
#include "shardopt/detail/comm/processes/link.hpp"

namespace shardopt::detail::processes {

/// A Link to another machine. A receiver must know a message's size, so each part of the stream
/// starts with a head of a fixed size, which holds a comparison of calls whole.
class NetworkLink final : public Link {
 public:
  NetworkLink(Network& network, int peer, int tag) : network_(network), peer_(peer), tag_(tag) {}

  ~NetworkLink() override {
    if (incoming_->head_request != 0 && network_.cancel(incoming_->head_request))
      incoming_->head_request = 0;
    if (incoming_->is_in_use()) leak(std::move(incoming_));
    if (std::ranges::any_of(outgoing_, &Part::is_in_use)) leak(std::move(outgoing_));
  }

  bool flush() override {
    bool is_flushed = true;
    for (Part& part : outgoing_) is_flushed = has_finished(part) && is_flushed;
    while (!out_.empty()) {
      const auto free = std::ranges::find(outgoing_, false, &Part::is_in_use);
      Part& part = free != outgoing_.end() ? *free : outgoing_.emplace_back();
      const std::int64_t size = std::min(std::ssize(out_), Network::max_message_bytes);
      const std::int64_t first = std::min(size, std::ssize(part.head.bytes));
      part.head.size = size;
      std::copy_n(out_.begin(), first, part.head.bytes.begin());
      part.rest.assign(out_.begin() + first, out_.begin() + size);
      out_.erase(out_.begin(), out_.begin() + size);
      start_head(Message::Direction::send, part);
      start_rest(Message::Direction::send, part);
      is_flushed = has_finished(part) && is_flushed;
    }
    return is_flushed;
  }

  [[nodiscard]] bool is_thread_safe() const override { return network_.is_thread_safe(); }

 private:
  struct Part {
    struct Head {
      std::int64_t size = 0;
      std::array<std::byte, 368> bytes{};
    };

    [[nodiscard]] bool is_in_use() const { return head_request != 0 || rest_request != 0; }

    Head head;
    std::vector<std::byte> rest;
    Network::Request head_request = 0;
    Network::Request rest_request = 0;
  };

  void start_head(Message::Direction direction, Part& part) {
    part.head_request = network_.start(
        {direction, reinterpret_cast<std::byte*>(&part.head), sizeof part.head, peer_}, tag_);
  }
  void start_rest(Message::Direction direction, Part& part) {
    if (part.rest.empty()) return;
    part.rest_request =
        network_.start({direction, part.rest.data(), std::ssize(part.rest), peer_}, tag_);
  }
  bool has_finished(Part& part) {
    return network_.finished(part.head_request) && network_.finished(part.rest_request);
  }

  bool read() override {
    Part& part = *incoming_;
    if (!part.is_in_use()) start_head(Message::Direction::receive, part);
    const bool awaits_head = part.head_request != 0;
    if (!network_.finished(part.head_request)) return false;
    const std::int64_t first = std::min(part.head.size, std::ssize(part.head.bytes));
    if (awaits_head) {
      part.rest.resize(static_cast<std::size_t>(part.head.size - first));
      start_rest(Message::Direction::receive, part);
    }
    if (!network_.finished(part.rest_request)) return false;
    in_.insert(in_.end(), part.head.bytes.begin(), part.head.bytes.begin() + first);
    in_.insert(in_.end(), part.rest.begin(), part.rest.end());
    return true;
  }

  Network& network_;
  int peer_;
  int tag_;
  std::unique_ptr<Part> incoming_ = std::make_unique<Part>();
  std::list<Part> outgoing_;
};

}  // namespace shardopt::detail::processes
