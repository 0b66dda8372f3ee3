#pragma once

#include <mpi.h>

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "shardopt/detail/mpi/mpi_calls.hpp"
#include "shardopt/detail/transport/call.hpp"

namespace shardopt::detail::mpi {

struct Notice {
  enum class Kind : std::uint8_t { failure, roll_call, present };

  Kind kind = Kind::failure;
  int from = 0;
  /// With `failure`, the collective calls that the sender has finished. With `present`, has made.
  std::uint64_t calls = 0;
  Call last_call{};
  std::array<char, 1536> text{};
};

/// Messages out of turn, which need no other rank's help. They are sent only when something is
/// wrong.
class Noticeboard {
 public:
  explicit Noticeboard(MPI_Comm comm) : comm_(comm), rank_(rank_in(comm)), size_(ranks_in(comm)) {
    listen();
  }
  Noticeboard(const Noticeboard&) = delete;
  Noticeboard& operator=(const Noticeboard&) = delete;
  ~Noticeboard() { close(); }

  std::optional<Notice> receive() {
    if (listening_ == MPI_REQUEST_NULL || !is_complete(listening_)) return std::nullopt;
    const Notice notice = inbox_;
    listen();
    return notice;
  }

  void send(const Notice& notice, int to) { post(outbox_.emplace_back(notice), to); }

  void send_to_all(const Notice& notice) {
    Notice& kept = outbox_.emplace_back(notice);
    for (int to = 0; to < size_; ++to) {
      if (to != rank_) post(kept, to);
    }
  }

  bool all_sent() { return all_complete(sends_); }

  void close() {
    if (listening_ == MPI_REQUEST_NULL) return;
    MPI_Cancel(&listening_);
    MPI_Wait(&listening_, MPI_STATUS_IGNORE);  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker)
  }

 private:
  void listen() {
    check(MPI_Irecv(&inbox_, sizeof inbox_, MPI_BYTE, MPI_ANY_SOURCE, 0, comm_, &listening_),
          "MPI_Irecv");
  }

  void post(Notice& notice, int to) {
    notice.from = rank_;
    check(MPI_Isend(&notice, sizeof notice, MPI_BYTE, to, 0, comm_,
                    &sends_.emplace_back(MPI_REQUEST_NULL)),
          "MPI_Isend");
  }

  MPI_Comm comm_;
  int rank_;
  int size_;
  Notice inbox_;
  MPI_Request listening_ = MPI_REQUEST_NULL;
  std::deque<Notice> outbox_;
  std::vector<MPI_Request> sends_;
};

}  // namespace shardopt::detail::mpi
