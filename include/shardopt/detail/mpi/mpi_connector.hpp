#pragma once

#include <mpi.h>

#include <cstddef>
#include <exception>
#include <list>
#include <memory>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#include "shardopt/detail/mpi/mpi_channel.hpp"
#include "shardopt/detail/mpi/mpi_transport.hpp"
#include "shardopt/detail/mpi/neighbourhood.hpp"
#include "shardopt/detail/mpi/shared_window.hpp"
#include "shardopt/detail/transport/together.hpp"

namespace shardopt::detail::mpi {

/// Owns all that a group has from MPI. An optimizer ends locally, while other ranks may still read
/// its buffers. So they stay here until all ranks next meet, to build an optimizer or to leave.
///
/// MPI has no non-blocking form of the calls that make and free windows. They follow a barrier,
/// with no allocation in between, which leaves only an instant in which a process could stop
/// unnoticed.
class MpiConnector final : public Connector {
 public:
  /// Collective. `ranks_per_window` 0 is all of a machine.
  MpiConnector(std::shared_ptr<MpiChannel> channel, int ranks_per_window)
      : channel_(std::move(channel)) {
    try {
      std::vector<int> room(static_cast<std::size_t>(channel_->size()));
      channel_->barrier(Call("mpi::Group", formatted("ranks_per_window {}", ranks_per_window)));
      near_.emplace(channel_->comm(), ranks_per_window, std::move(room));
      channel_->share_cores(usable_cores(), near_->core_sharers);
      // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
      check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key_, nullptr),
            "MPI_Comm_create_keyval");
      check(MPI_Comm_set_attr(MPI_COMM_SELF, key_, this), "MPI_Comm_set_attr");
    } catch (...) {
      channel_->fail_with_current_exception();
      abandon_all();
      throw;
    }
  }

  ~MpiConnector() override {
    if (finalized_) return;
    if (std::uncaught_exceptions() > exceptions_) {
      channel_->fail_with([&] {
        return formatted("rank {} {} and then threw an exception", channel_->rank(),
                         channel_->last_call().describe());
      });
    }
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);  // Calls on_finalize.
    MPI_Comm_free_keyval(&key_);
  }

  [[nodiscard]] const Neighbourhood& neighbourhood() const { return *near_; }

  [[nodiscard]] Topology topology(const Options& options) const override {
    if (options.device.kind() != DeviceKind::cpu) {
      fail("Options::device is {}, but MPI moves only host memory. Use cuda::Group over this group",
           to_string(options.device));
    }
    return {DeviceKind::cpu, TransportKind::mpi, static_cast<int>(near_->ranks.size())};
  }

  std::shared_ptr<Transport> connect(const Call& call, Backend& backend,
                                     const TransportNeeds& needs) override {
    free_closed(call);
    Link& link = links_->emplace_back();
    std::vector<Segment> near = near_->ranks.size() > 1
                                    ? share(call, link, needs.shared_bytes)
                                    : keep(call, link, backend, needs.shared_bytes);
    channel_->failing_together([&] {
      channel_->barrier(call);
      check(MPI_Comm_dup(channel_->comm(), &link.comm), "MPI_Comm_dup");
      link.transport =
          std::make_shared<MpiTransport>(*channel_, backend, link.comm, std::move(near), needs);
      channel_->attach(*link.transport);
    });
    return link.transport;
  }

  /// Collective, and the group's last call. After a failure it frees nothing, and throws.
  void leave() {
    if (std::exchange(left_, true)) return;
    try {
      channel_->barrier(Call::departure());
      for (const Link& link : *links_) {
        if (link.transport) link.transport->close();
      }
      free_closed(Call::departure());
    } catch (...) {
      channel_->fail_with_current_exception();
      abandon_all();
      throw;
    }
    channel_->close();
    MPI_Comm own = channel_->comm();
    check(MPI_Comm_free(&near_->comm), "MPI_Comm_free");
    check(MPI_Comm_free(&own), "MPI_Comm_free");
  }

 private:
  /// One optimizer's. It has no transport if its set-up ran out of memory.
  struct Link {
    std::optional<SharedWindow> window;
    Allocation own_memory;
    MPI_Comm comm = MPI_COMM_NULL;
    std::shared_ptr<MpiTransport> transport;
  };

  static int on_finalize(MPI_Comm /*comm*/, int /*key*/, void* value, void* /*extra*/) noexcept {
    auto& self = *static_cast<MpiConnector*>(value);
    self.finalized_ = true;
    try {
      self.leave();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the other ranks have been told
    }
    return MPI_SUCCESS;
  }

  // All ranks take the same two turns through `allocate_together`, with a window or without.

  std::vector<Segment> share(const Call& call, Link& link, std::int64_t bytes) {
    allocate_together(*channel_, call, [&] { SharedWindow::require_room(*near_, bytes); });
    allocate_together(*channel_, call, [&] { link.window.emplace(*near_, bytes).claim_pages(); });
    return link.window->segments();
  }

  std::vector<Segment> keep(const Call& call, Link& link, Backend& backend, std::int64_t bytes) {
    allocate_together(*channel_, call, [] {});
    allocate_together(*channel_, call, [&] {
      link.own_memory = backend.allocate(Space::device, std::int64_t{sizeof(Counters)} + bytes);
    });
    return {{channel_->rank(), new (link.own_memory.get()) Counters()}};
  }

  /// Collective. Frees the links whose optimizers have ended on all ranks.
  void free_closed(const Call& call) {
    std::vector<bool> in_use(links_->size());
    std::vector<std::byte> mine;
    for (const Link& link : *links_)
      mine.push_back(link.transport && !link.transport->closed() ? std::byte{1} : std::byte{0});
    std::vector<std::byte> all(mine.size() * static_cast<std::size_t>(channel_->size()));
    channel_->all_gather(call, mine, all);
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (all[i] != std::byte{0}) in_use[i % in_use.size()] = true;
    }
    auto link = links_->begin();
    for (const bool used : in_use) {
      if (!used) free(call, *link);
      link = used ? std::next(link) : links_->erase(link);
    }
  }

  void free(const Call& call, Link& link) {
    if (link.transport) link.transport->drain();
    channel_->barrier(call);
    if (link.transport) channel_->detach(*link.transport);
    if (link.window) link.window->free();
    if (link.comm != MPI_COMM_NULL) check(MPI_Comm_free(&link.comm), "MPI_Comm_free");
  }

  void abandon_all() {
    channel_->close();
    abandon(channel_);
    abandon(links_);
  }

  std::shared_ptr<MpiChannel> channel_;
  std::optional<Neighbourhood> near_;
  std::shared_ptr<std::list<Link>> links_ = std::make_shared<std::list<Link>>();
  int key_ = MPI_KEYVAL_INVALID;
  int exceptions_ = std::uncaught_exceptions();
  bool left_ = false;
  bool finalized_ = false;
};

}  // namespace shardopt::detail::mpi
