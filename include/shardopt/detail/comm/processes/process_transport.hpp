#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <numeric>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/processes/network_link.hpp"
#include "shardopt/detail/comm/processes/shared_memory.hpp"
#include "shardopt/detail/comm/processes/tree.hpp"

namespace shardopt::detail::processes {

/// Ranks that are processes. Those of one machine have sockets and shared memory, and a Network
/// joins the machines.
///
/// The trainer's thread moves the packets while it is in the library. A helper thread looks now and
/// then too, so that a rank answers notices and passes them on wherever its trainer is.
class ProcessTransport final : public AsyncTransport {
 public:
  /// Collective. The ranks first meet with no knowledge of their machines, so that finding those
  /// has a timeout and can fail as any call does.
  static std::shared_ptr<ProcessGroup> make_group(const std::shared_ptr<Network>& network, int rank,
                                                  int size, const Sharing& sharing,
                                                  const Call& call,
                                                  std::chrono::duration<double> timeout,
                                                  std::function<void()> while_waiting = {}) {
    std::shared_ptr<ProcessGroup> group;
    try {
      std::vector<int> all(static_cast<std::size_t>(size));
      std::iota(all.begin(), all.end(), 0);
      ProcessGroup first(
          std::make_unique<ProcessTransport>(network, all, 0, Machine(rank, size), sharing));
      first.set_timeout(timeout);
      first.while_waiting = std::move(while_waiting);
      first.note(call);
      first.failing_together([&] { group = first.transport().split(first, call, all); });
    } catch (...) {
      network->close(false);
      throw;
    }
    static_cast<ProcessTransport&>(group->transport()).owns_network_ = true;
    return group;
  }

  /// `addresses` are the ranks' numbers in the network.
  ProcessTransport(std::shared_ptr<Network> network, std::vector<int> addresses, int tag,
                   Machine machine, const Sharing& sharing)
      : AsyncTransport(machine.placement),
        network_(std::move(network)),
        addresses_(std::move(addresses)),
        sharing_(sharing),
        machine_(std::move(machine)),
        tree_(placement.rank, machine_.leader_of, *responder,
              [&](int rank) -> std::unique_ptr<Link> {
                auto socket = machine_.packet_sockets.extract(rank);
                if (socket) return std::make_unique<LocalLink>(std::move(socket.mapped()));
                return std::make_unique<NetworkLink>(*network_, address(rank), tag);
              }) {
    if (placement.size > 1 && sharing.may_start_threads) helper_ = std::thread([this] { help(); });
  }
  ~ProcessTransport() override { close(); }

  Request start_merge(const CallRange& calls) override {
    return sending([&] { return tree_.start_merge(calls); });
  }
  Request start_gather(Bytes mine, std::int64_t offset, std::int64_t /*size*/) override {
    return sending([&] { return tree_.start_gather(mine, offset); });
  }
  void tell(const Notice& notice, Bytes payload) override {
    sending([&] { return tree_.route(notice, payload), 0; });
  }

  /// The ranks below must not depend on a later call of this one's for their result.
  bool test(Request request, std::span<std::byte> result) override {
    const std::lock_guard lock(mutex_);
    if (!tree_.has_finished(request)) receive(false);
    if (!flush(false) || !tree_.has_finished(request)) return false;
    tree_.take_result(request, result);
    return true;
  }

  bool poll() override {
    const std::lock_guard lock(mutex_);
    receive(false);
    return flush(false);
  }

  [[nodiscard]] int last_relay(int to) const override { return tree_.last_relay(to); }

  std::shared_ptr<Collectives> connect(ProcessGroup& group, const Call& call, DeviceContext& device,
                                       const CollectivesSpec& spec) override {
    end_transfers(&QueuedCollectives::closed);
    std::vector<Peer> peers = share_memory(group, call, machine_, device, spec);
    group.failing_together([&] {
      Channel channel{network_.get(), take_tags(group, call, Channel::tags), addresses_,
                      group.all_values(call, peers.front().rank)};
      optimizers_.push_back(std::make_shared<QueuedCollectives>(group, device, std::move(peers),
                                                                spec, std::move(channel)));
    });
    if (sharing_.trims_resident_size) optimizers_.back()->adviser = map_pages;
    return optimizers_.back();
  }

  /// All that may fail comes before the last barrier. The child joins only after it, or a rank that
  /// has gone on and failed there would end that barrier for the others.
  std::shared_ptr<ProcessGroup> split(ProcessGroup& group, const Call& call,
                                      const std::vector<int>& members) override {
    const int tag = take_tags(group, call, 1);
    auto child = group.make_child(
        std::make_unique<ProcessTransport>(network_, group.world_ranks(members), tag,
                                           Machine(group, call, members, sharing_), sharing_),
        members);
    group.barrier(call);
    group.join(*child);
    return child;
  }

  void finish(ProcessGroup& group) override {
    end_transfers([](const QueuedCollectives&) { return true; });
    group.barrier(Call::departure());
    has_finished_ = true;
  }

  void close() noexcept override {
    if (std::exchange(is_closed_, true)) return;
    {
      const std::lock_guard lock(mutex_);
      stops_helper_ = true;
    }
    stop_.notify_one();
    if (helper_.joinable()) helper_.join();
    optimizers_.clear();
    tree_.links.clear();
    if (owns_network_) network_->close(has_finished_);
  }

 private:
  [[nodiscard]] int address(int rank) const { return addresses_[static_cast<std::size_t>(rank)]; }

  /// Collective. The first of so many tags that no rank of the group has used.
  int take_tags(ProcessGroup& group, const Call& call, int count) {
    const int first = std::ranges::max(group.all_values(call, network_->next_tag));
    network_->next_tag = first + count;
    return first;
  }

  /// Collective, since an optimizer ends locally, while its messages may be under way.
  template <class Chosen>
  void end_transfers(const Chosen& is_chosen) {
    for (const auto& each : optimizers_) {
      if (!std::invoke(is_chosen, *each)) continue;
      each->close();
      each->drain();
    }
    std::erase_if(optimizers_, [](const auto& each) { return each->closed(); });
  }

  template <class Send>
  auto sending(const Send& send) -> decltype(send()) {
    wake();
    const std::lock_guard lock(mutex_);
    const auto result = send();
    flush(false);
    return result;
  }

  bool flush(bool is_helper) {
    bool is_flushed = true;
    for (const auto& [rank, link] : tree_.links) {
      if (!is_helper || link->is_thread_safe()) is_flushed = link->flush() && is_flushed;
    }
    return is_flushed;
  }

  void receive(bool is_helper) {
    for (const auto& [rank, link] : tree_.links) {
      if (is_helper && !link->is_thread_safe()) continue;
      while (const std::optional<Bytes> packet = link->receive()) tree_.receive(rank, *packet);
      if (link->ending) note({address(rank), *link->ending});
    }
    if (const std::optional<Ending> ending = network_->ending()) note(*ending);
  }

  void note(const Ending& ending) {
    if (ending.cause.empty()) return void(responder->gone = ending.rank);
    abort(
        formatted("rank {} lost rank {}: {}", address(placement.rank), ending.rank, ending.cause));
  }

  void abort(std::string_view cause) {
    if (responder->fails_after == 0) return;
    const bool has_cause = responder->fails_after != Responder::never;
    tree_.route({.kind = Notice::Kind::abort},
                std::as_bytes(std::span(has_cause ? responder->failure() : cause)));
  }

  /// It looks seldom, but at once while a rank asks one thing after another.
  void help() noexcept {
    using namespace std::chrono_literals;
    std::unique_lock lock(mutex_);
    const auto pause = [&] { return Clock::now() - tree_.last_notice < 50ms ? 50us : 20'000us; };
    try {
      while (!stop_.wait_for(lock, pause(), [&] { return stops_helper_; })) {
        receive(true);
        flush(true);
      }
    } catch (const std::exception& error) {
      responder->take_failure(error.what(), 0);
    }
  }

  std::shared_ptr<Network> network_;
  std::vector<int> addresses_;
  Sharing sharing_;
  Machine machine_;
  std::list<std::shared_ptr<QueuedCollectives>> optimizers_;
  bool owns_network_ = false;
  bool has_finished_ = false;
  bool is_closed_ = false;

  // The helper shares these.
  std::mutex mutex_;
  Tree tree_;
  std::condition_variable stop_;
  bool stops_helper_ = false;
  std::thread helper_;
};

}  // namespace shardopt::detail::processes
