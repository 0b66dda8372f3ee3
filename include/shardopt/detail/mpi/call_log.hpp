#pragma once

#include <mpi.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "shardopt/detail/mpi/mpi_calls.hpp"
#include "shardopt/detail/transport/call.hpp"

namespace shardopt::detail::mpi {

/// Compares the processes' calls. Each call starts a non-blocking all-reduce that finds the least
/// and the greatest of the ranks' calls: if those two are the same, all are.
class CallLog {
 public:
  /// How many calls a rank may be ahead of the slowest.
  static constexpr std::uint64_t capacity = 256;

  explicit CallLog(MPI_Comm comm) : comm_(comm), rank_(rank_in(comm)) {
    check(MPI_Type_contiguous(sizeof(Extremes), MPI_BYTE, &type_), "MPI_Type_contiguous");
    check(MPI_Type_commit(&type_), "MPI_Type_commit");
    check(MPI_Op_create(widen, 1, &op_), "MPI_Op_create");
  }
  CallLog(const CallLog&) = delete;
  CallLog& operator=(const CallLog&) = delete;
  ~CallLog() { close(); }

  [[nodiscard]] std::uint64_t agreed() const { return agreed_; }
  [[nodiscard]] const Call& last_agreed() const { return last_agreed_; }

  void post(const Call& call) {
    Entry& entry = entries_[posted_++ % capacity];
    entry.extremes = {{call, rank_}, {call, rank_}};
    check(MPI_Iallreduce(MPI_IN_PLACE, &entry.extremes, 1, type_, op_, comm_, &entry.request),
          "MPI_Iallreduce");
  }

  /// Takes in the comparisons that have finished. Describes the mismatch, if it gets to one.
  std::optional<std::string> advance() {
    for (; agreed_ < posted_; ++agreed_) {
      Entry& entry = entries_[agreed_ % capacity];
      if (!is_complete(entry.request)) break;
      const auto& [least, greatest] = entry.extremes;
      if (least.call != greatest.call) {
        const Vote& first = least.rank < greatest.rank ? least : greatest;
        const Vote& second = least.rank < greatest.rank ? greatest : least;
        return describe_mismatch(first.rank, first.call, second.rank, second.call);
      }
      last_agreed_ = least.call;
    }
    return std::nullopt;
  }

  /// MPI keeps both for as long as a comparison still uses them.
  void close() {
    if (op_ == MPI_OP_NULL) return;
    MPI_Op_free(&op_);
    MPI_Type_free(&type_);
  }

 private:
  struct Vote {
    Call call;
    int rank = 0;
  };

  struct Extremes {
    Vote least;
    Vote greatest;
  };

  struct Entry {
    Extremes extremes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  /// Of equal calls the lowest rank wins, so that all ranks get the same result.
  // NOLINTNEXTLINE(readability-non-const-parameter): MPI's signature
  static void widen(void* in, void* in_out, int* count, MPI_Datatype* /*type*/) {
    for (int i = 0; i < *count; ++i) {
      Extremes theirs;
      Extremes ours;
      std::memcpy(&theirs, static_cast<Extremes*>(in) + i, sizeof theirs);
      std::memcpy(&ours, static_cast<Extremes*>(in_out) + i, sizeof ours);
      if (std::tuple(theirs.least.call.identity(), theirs.least.rank) <
          std::tuple(ours.least.call.identity(), ours.least.rank)) {
        ours.least = theirs.least;
      }
      if (std::tuple(theirs.greatest.call.identity(), -theirs.greatest.rank) >
          std::tuple(ours.greatest.call.identity(), -ours.greatest.rank)) {
        ours.greatest = theirs.greatest;
      }
      std::memcpy(static_cast<Extremes*>(in_out) + i, &ours, sizeof ours);
    }
  }

  MPI_Comm comm_;
  int rank_;
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
  MPI_Op op_ = MPI_OP_NULL;
  std::vector<Entry> entries_ = std::vector<Entry>(capacity);
  std::uint64_t posted_ = 0;
  std::uint64_t agreed_ = 0;
  Call last_agreed_;
};

}  // namespace shardopt::detail::mpi
