#pragma once

// Merges, gathers and notices run over a tree. Each machine's leader has that machine's other ranks
// below it, and the leaders form a binary tree. So a rank sends a few packets for each call,
// however many ranks there are.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/async_transport.hpp"
#include "shardopt/detail/comm/processes/link.hpp"

namespace shardopt::detail::processes {

/// It only queues packets on its `links`, and is given those that come.
class Tree {
 public:
  using Request = AsyncTransport::Request;

  /// `link_to(rank)` is asked for each neighbour.
  Tree(int rank, const std::vector<int>& leader_of, Responder& responder,
       const std::function<std::unique_ptr<Link>(int)>& link_to)
      : rank_(rank), parent_of_(leader_of), responder_(responder) {
    std::vector<int> leaders;
    for (int each = 0; int& parent : parent_of_) {
      if (parent == each) {
        parent = leaders.empty() ? none : leaders[(leaders.size() - 1) / 2];
        leaders.push_back(each);
      }
      if (parent == rank) links[each] = link_to(each);
      if (each++ == rank && parent != none) links[parent] = link_to(parent);
    }
  }

  /// By the rank at the other end.
  std::map<int, std::unique_ptr<Link>> links;
  /// When the last notice passed.
  Clock::time_point last_notice;

  Request start_merge(const CallRange& calls) {
    rise({Kind::merge, ++started_}, bytes_of(calls));
    return started_;
  }
  Request start_gather(Bytes mine, std::int64_t offset) {
    rise({Kind::gather, ++started_, offset}, mine);
    return started_;
  }

  [[nodiscard]] bool has_finished(Request request) const { return request <= finished_; }

  void take_result(Request request, std::span<std::byte> result) {
    const Round& round = round_of(request);
    if (round.kind == Kind::merge)
      return void(std::memcpy(result.data(), &round.calls, result.size()));
    Gathered& gathered = gathered_[request % 2];
    std::copy_n(gathered.bytes.begin(), result.size(), result.begin());
    std::ranges::fill(gathered.filled(), std::byte{0});
    gathered.range = {};
  }

  /// `from` is the neighbour that passed it on. Only the first abort is spread.
  // NOLINTBEGIN(misc-no-recursion): a reply gets no reply
  void route(const Notice& notice, Bytes payload, int from = none) {
    last_notice = Clock::now();
    const bool is_for_all = notice.to == Notice::everyone;
    const bool is_old = notice.kind == Notice::Kind::abort && std::exchange(has_aborted_, true);
    for (const auto& [rank, link] : links) {
      if (is_for_all ? rank != from && !is_old : rank == next_hop(notice.to))
        link->send({bytes_of(Header{Kind::notice}), bytes_of(notice), payload});
    }
    if (is_for_all || notice.to == rank_) {
      responder_.hear(notice, payload,
                      [&](const Notice& reply, Bytes bytes) { route(reply, bytes); });
    }
  }
  // NOLINTEND(misc-no-recursion)

  void receive(int from, Bytes packet) {
    const auto header = take<Header>(packet);
    if (header.kind == Kind::notice) {
      const auto notice = take<Notice>(packet);
      return route(notice, packet, from);
    }
    if (from != parent(rank_)) return rise(header, packet);
    add(header, packet);
    fall(header, packet);
  }

  [[nodiscard]] int last_relay(int to) const {
    int below = rank_;
    while (below != none && parent(below) != to) below = parent(below);
    if (to == rank_) return to;
    return below != none ? below : parent(to);
  }

 private:
  static constexpr int none = -1;

  enum class Kind : std::uint64_t { merge, gather, notice };  // NOLINT(*-enum-size): no padding

  struct Header {
    Kind kind = Kind::merge;
    Request number = 0;
    /// Where a gather's bytes belong.
    std::int64_t offset = 0;
  };

  struct Round {
    Request number = 0;
    Kind kind = Kind::merge;
    /// Of this rank and its children.
    std::size_t arrived = 0;
    CallRange calls{};
  };

  /// All bytes outside `range` are 0, so that parts can be joined by OR.
  struct Gathered {
    std::span<std::byte> filled() {
      return {bytes.data() + range.begin, static_cast<std::size_t>(range.size())};
    }

    std::vector<std::byte> bytes = std::vector<std::byte>(AsyncTransport::max_gather_bytes);
    Range range;
  };

  [[nodiscard]] int parent(int of) const { return parent_of_[static_cast<std::size_t>(of)]; }
  Round& round_of(Request number) { return rounds_[number % rounds_.size()]; }

  [[nodiscard]] int next_hop(int to) const {
    if (to == rank_) return none;
    while (to != none && parent(to) != rank_) to = parent(to);
    return to != none ? to : parent(rank_);
  }

  void add(const Header& header, Bytes bytes) {
    Round& round = round_of(header.number);
    const bool is_first = round.number != header.number;
    if (is_first) round = {header.number, header.kind};
    if (header.kind == Kind::merge) {
      const auto calls = take<CallRange>(bytes);
      return is_first ? void(round.calls = calls) : round.calls.merge(calls);
    }
    if (bytes.empty()) return;
    auto& [all, range] = gathered_[header.number % 2];
    const auto target = all.begin() + header.offset;
    std::transform(bytes.begin(), bytes.end(), target, target, std::bit_or());
    const Range part{header.offset, header.offset + std::ssize(bytes)};
    range = range.empty() ? part
                          : Range{std::min(range.begin, part.begin), std::max(range.end, part.end)};
  }

  void rise(Header header, Bytes bytes) {
    add(header, bytes);
    Round& round = round_of(header.number);
    const int above = parent(rank_);
    if (++round.arrived < links.size() + (above == none ? 1 : 0)) return;
    Gathered& gathered = gathered_[header.number % 2];
    bytes = header.kind == Kind::merge ? bytes_of(round.calls) : gathered.filled();
    header.offset = gathered.range.begin;
    above == none ? fall(header, bytes) : links.at(above)->send({bytes_of(header), bytes});
  }

  void fall(const Header& header, Bytes bytes) {
    for (const auto& [rank, link] : links) {
      if (rank != parent(rank_)) link->send({bytes_of(header), bytes});
    }
    finished_ = header.number;
  }

  int rank_;
  std::vector<int> parent_of_;
  Responder& responder_;
  /// A child may be that many merges ahead of this rank, which has as many results to read.
  std::vector<Round> rounds_ = std::vector<Round>(2 * AsyncTransport::max_merges);
  /// A child may begin the next gather before this rank has read the last.
  std::array<Gathered, 2> gathered_;
  Request started_ = 0;
  Request finished_ = 0;
  bool has_aborted_ = false;
};

}  // namespace shardopt::detail::processes
