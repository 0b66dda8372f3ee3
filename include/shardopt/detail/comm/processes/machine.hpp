#pragma once

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <map>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/process_group.hpp"
#include "shardopt/detail/comm/processes/local_socket.hpp"
#include "shardopt/detail/device/cpu/cores.hpp"

namespace shardopt::detail::processes {

/// How a process may use its machine.
struct Sharing {
  /// False makes this rank a machine of its own.
  bool has_neighbours = true;
  /// At most this many consecutive ranks of a machine read each other's memory. 0 is all.
  int most_peers = 0;
  /// Whether to take the peers' pages out of this process's resident size, by which `top` and Slurm
  /// would otherwise charge each rank for all weights.
  bool trims_resident_size = false;
  bool may_start_threads = true;
};

/// Which ranks of a group share a machine. The lowest of them leads it, and has two sockets to each
/// other one: for packets, and for files.
class Machine {
 public:
  /// Local. Each rank counts as a machine.
  Machine(int rank, int size) : placement{rank, size, TransportKind::mpi, 1}, ranks{rank} {
    for (int each = 0; each < size; ++each) leader_of.push_back(each);
  }

  /// Collective over `parent`, some of whose ranks are the group's `members`.
  Machine(ProcessGroup& parent, const Call& call, const std::vector<int>& members,
          const Sharing& sharing)
      : placement{parent.place_in(members), static_cast<int>(members.size()), TransportKind::mpi} {
    Card own = make_card(sharing);
    const Descriptor listener = listen_locally(own.socket);
    const std::vector<Card> all = parent.all_values(call, own);
    std::vector<Card> cards;
    std::map<std::tuple<Kernel, std::uint64_t, uid_t>, int> leaders;
    for (int rank = 0; const int member : members) {
      const Card& card = cards.emplace_back(all[static_cast<std::size_t>(member)]);
      const auto key = std::tuple(card.kernel, card.network, card.user);
      leader_of.push_back(card.has_neighbours ? leaders.try_emplace(key, rank).first->second
                                              : rank);
      ++rank;
    }
    for (int rank = 0; const int its_leader : leader_of) {
      if (its_leader == leader()) ranks.push_back(rank);
      ++rank;
    }
    place(sharing, std::ranges::count_if(all, [&](const Card& card) {
            return card.kernel == own.kernel && card.first_core == own.first_core;
          }));
    placement.rank == leader() ? accept(parent, listener, cards) : connect(parent, cards);
  }

  Placement placement;
  /// By rank.
  std::vector<int> leader_of;
  /// This machine's.
  std::vector<int> ranks;
  /// The place among those of the first of this rank's peers.
  int first_peer = 0;
  // By the rank at the other end.
  std::map<int, Descriptor> packet_sockets;
  std::map<int, Descriptor> file_sockets;

  [[nodiscard]] int leader() const { return leader_of[static_cast<std::size_t>(placement.rank)]; }

 private:
  using Kernel = std::array<char, 36>;

  /// What each rank tells all.
  struct Card {
    Kernel kernel{};
    std::uint64_t network = 0;
    uid_t user = geteuid();
    SocketName socket{};
    /// Any process of the machine can connect, and only a rank knows this.
    std::uint64_t token = 0;
    int first_core = first_usable_core();
    bool has_neighbours = false;
  };

  static Card make_card(const Sharing& sharing) {
    std::random_device random;
    Card card{.token = (std::uint64_t{random()} << 32U) | random() | 1U};
    std::ifstream("/proc/sys/kernel/random/boot_id")
        .read(card.kernel.data(), std::ssize(card.kernel));
    struct stat network{};
    if (stat("/proc/self/ns/net", &network) == 0) card.network = network.st_ino;
    card.has_neighbours = sharing.has_neighbours && card.network != 0 && card.kernel[0] != 0;
    return card;
  }

  /// So many ranks were left on this one's cores by their launcher.
  void place(const Sharing& sharing, std::int64_t core_sharers) {
    placement.local_size = static_cast<int>(ranks.size());
    placement.local_rank =
        static_cast<int>(std::ranges::find(ranks, placement.rank) - ranks.begin());
    const int most = sharing.most_peers > 0 ? sharing.most_peers : placement.local_size;
    first_peer = placement.local_rank / most * most;
    placement.peers = std::min(most, placement.local_size - first_peer);
    placement.cores = static_cast<int>(usable_cores() / core_sharers);
    if (!sharing.may_start_threads) placement.cores = std::min(placement.cores, 1);
  }

  void connect(ProcessGroup& parent, const std::vector<Card>& cards) {
    const SocketName& name = cards[static_cast<std::size_t>(leader())].socket;
    for (auto* sockets : {&packet_sockets, &file_sockets}) {
      const Descriptor& socket = (*sockets)[leader()] = new_socket();
      parent.wait_until([&] {
        return checked(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&name.address),
                                 name.size),
                       "connecting to another rank of this machine") == 0;
      });
      Word::send(socket, cards[static_cast<std::size_t>(placement.rank)].token);
    }
  }

  /// A connection that says nothing, or no rank's token, holds nothing up.
  void accept(ProcessGroup& parent, const Descriptor& listener, const std::vector<Card>& cards) {
    std::vector<Descriptor> unknown;
    parent.wait_until([&] {
      Descriptor fresh(checked(
          accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK), "accept"));
      if (fresh.get() >= 0) parent.transport().wake();
      if (fresh.get() >= 0 && is_of_this_user(fresh)) unknown.push_back(std::move(fresh));
      for (Descriptor& socket : unknown) {
        const auto card = std::ranges::find(cards, Word::receive(socket).first, &Card::token);
        if (card == cards.end()) continue;
        const auto rank = static_cast<int>(card - cards.begin());
        (packet_sockets.contains(rank) ? file_sockets : packet_sockets)[rank] = std::move(socket);
      }
      return file_sockets.size() + 1 == ranks.size();
    });
  }
};

}  // namespace shardopt::detail::processes
