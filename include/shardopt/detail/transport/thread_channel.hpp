#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/cpu/cores.hpp"
#include "shardopt/detail/transport/channel.hpp"
#include "shardopt/detail/transport/direct_transport.hpp"
#include "shardopt/detail/transport/thread_hub.hpp"
#include "shardopt/detail/transport/together.hpp"

namespace shardopt::detail {

/// All that the ranks of one process share.
struct ThreadCommons {
  static constexpr std::size_t mailbox_bytes = std::size_t{64} << 10U;

  /// Ranks pass copies, never pointers to their own stacks, so any of them may leave at any time.
  /// Rounds alternate between two mailboxes: a rank gets past round r + 1 only once every rank has
  /// finished reading round r.
  struct Mailbox {
    std::array<std::byte, mailbox_bytes> bytes{};
    std::weak_ptr<Port> port;
  };

  explicit ThreadCommons(int size) : hub(size), mailboxes(static_cast<std::size_t>(size)) {}

  ThreadHub hub;
  std::vector<std::array<Mailbox, 2>> mailboxes;
};

/// A rank that is a thread.
class ThreadChannel final : public Channel, public Connector {
 public:
  ThreadChannel(std::shared_ptr<ThreadCommons> commons, int rank, int size)
      : Channel(rank, size), commons_(std::move(commons)), hub_(commons_->hub) {}

  [[nodiscard]] Topology topology(const Options& /*options*/) const override {
    return {.ranks_per_machine = size()};
  }
  [[nodiscard]] int cores() const override { return std::max(1, usable_cores() / size()); }

  std::uint64_t agreed() override { return hub_.agreed(); }
  void fail(std::string_view message) override { hub_.fail(message); }
  [[nodiscard]] bool failed() override { return hub_.failed(); }
  void wake() override { hub_.wake(); }

  void all_gather(const Call& call, std::span<const std::byte> mine,
                  std::span<std::byte> all) override {
    in_rounds(mine.size(), [&](std::size_t at, std::size_t bytes) {
      std::copy_n(mine.data() + at, bytes, mailbox(rank()).bytes.data());
      barrier(call);
      for (int from = 0; from < size(); ++from) {
        std::copy_n(mailbox(from).bytes.data(), bytes,
                    all.data() + (static_cast<std::size_t>(from) * mine.size()) + at);
      }
    });
  }

  void broadcast(const Call& call, std::span<std::byte> data, int root) override {
    in_rounds(data.size(), [&](std::size_t at, std::size_t bytes) {
      if (rank() == root) std::copy_n(data.data() + at, bytes, mailbox(root).bytes.data());
      barrier(call);
      if (rank() != root) std::copy_n(mailbox(root).bytes.data(), bytes, data.data() + at);
    });
  }

  std::shared_ptr<Transport> connect(const Call& call, Backend& backend,
                                     const TransportNeeds& needs) override {
    std::shared_ptr<Port> mine;
    allocate_together(*this, call, [&] { mine = std::make_shared<Port>(backend, needs); });
    next_round();
    mailbox(rank()).port = mine;
    barrier(call);
    std::vector<std::shared_ptr<Port>> ports;
    ports.reserve(commons_->mailboxes.size());
    for (int from = 0; from < size(); ++from) ports.push_back(mailbox(from).port.lock());
    barrier(call);  // No rank may drop its port before all have taken hold of it.
    failing_together([&] {
      for (const auto& port : ports) backend.reach(port->device);
    });
    return std::make_shared<DirectTransport>(*this, backend, std::move(ports));
  }

 private:
  ThreadCommons::Mailbox& mailbox(int of) {
    return commons_->mailboxes[static_cast<std::size_t>(of)][round_ % 2];
  }

  void next_round() {
    throw_if_failed();  // After a failure, a slower rank may still be reading the next mailbox.
    ++round_;
  }

  /// Runs at least one round, so that an empty message is still compared.
  template <class Round>
  void in_rounds(std::size_t bytes, const Round& round) {
    for (std::size_t at = 0; at == 0 || at < bytes; at += ThreadCommons::mailbox_bytes) {
      next_round();
      round(at, std::min(ThreadCommons::mailbox_bytes, bytes - at));
    }
  }

  void post(const Call& call) override {
    wait_until([&] { return announced() < agreed() + ThreadHub::log_capacity; });
    hub_.post(rank(), call);
  }

  std::uint64_t wakeups() override { return hub_.wakeups(); }
  void sleep(std::uint64_t seen, Clock::time_point deadline) override {
    hub_.sleep(seen, deadline);
  }
  std::string report_failure() override { return hub_.report_failure(); }

  std::string describe_laggards() override { return hub_.describe_laggards(rank()); }

  std::shared_ptr<ThreadCommons> commons_;
  ThreadHub& hub_;
  std::size_t round_ = 0;
};

}  // namespace shardopt::detail
