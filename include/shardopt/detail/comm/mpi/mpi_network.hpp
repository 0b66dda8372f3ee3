#pragma once

#include <mpi.h>

#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>

#include "shardopt/detail/base/leak.hpp"
#include "shardopt/detail/comm/mpi/mpi_calls.hpp"
#include "shardopt/detail/comm/network.hpp"

namespace shardopt::detail::mpi {

/// It makes only calls that do not block, since no others can time out.
class MpiNetwork final : public Network {
 public:
  /// Collective. It works on a copy of `comm`, on which errors are returned, not fatal.
  MpiNetwork(MPI_Comm comm, std::chrono::duration<double> timeout) {
    const auto copy = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(comm, copy.get(), &request), "MPI_Comm_idup");
    const auto start = std::chrono::steady_clock::now();
    while (!is_complete(request)) {
      if (std::chrono::steady_clock::now() - start > timeout) {
        leak(copy);
        fail<GroupError>(
            "timeout: rank {} called mpi::Group() and waited {:g} s for the other ranks to call it "
            "too",
            rank_in(comm), timeout.count());
      }
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    comm_ = *copy;
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    int found = 0;
    int* bound = nullptr;
    check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &found),
          "MPI_Comm_get_attr");
    if (found != 0) tags_ = *bound;
    // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key_, nullptr),
          "MPI_Comm_create_keyval");
    check(MPI_Comm_set_attr(MPI_COMM_SELF, key_, this), "MPI_Comm_set_attr");
  }

  ~MpiNetwork() override {
    if (is_finalized_) return;
    on_finalize = {};
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);
    MPI_Comm_free_keyval(&key_);
  }

  std::function<void()> on_finalize;

  Request start(const Message& message, int tag) override {
    const auto bytes = static_cast<int>(message.bytes);
    MPI_Request handle = MPI_REQUEST_NULL;
    message.direction == Message::Direction::send
        ? check(MPI_Isend(message.data, bytes, MPI_BYTE, message.peer, tag % tags_, comm_, &handle),
                "MPI_Isend")
        : check(MPI_Irecv(message.data, bytes, MPI_BYTE, message.peer, tag % tags_, comm_, &handle),
                "MPI_Irecv");
    Request request = 0;
    std::memcpy(&request, static_cast<void*>(&handle), sizeof(MPI_Request));
    return request;
  }

  /// A message is too long only if the ranks disagree. It is never used, and the call log says why.
  bool test(Request request) override {
    MPI_Request handle = handle_of(request);
    int complete = 0;
    const int result = MPI_Test(&handle, &complete, MPI_STATUS_IGNORE);
    int kind = MPI_SUCCESS;
    if (result != MPI_SUCCESS) MPI_Error_class(result, &kind);
    if (kind != MPI_ERR_TRUNCATE) check(result, "MPI_Test");
    return complete != 0 || kind == MPI_ERR_TRUNCATE;
  }

  bool cancel(Request request) override {
    MPI_Request handle = handle_of(request);
    int complete = 0;
    MPI_Cancel(&handle);
    MPI_Test(&handle, &complete, MPI_STATUS_IGNORE);
    return complete != 0;
  }

  [[nodiscard]] bool is_thread_safe() const override { return level_ == MPI_THREAD_MULTIPLE; }

  /// After a failure the communicator stays, or stray messages could reach a later one.
  void close(bool is_orderly) noexcept override {
    if (is_orderly) MPI_Comm_free(&comm_);
  }

 private:
  /// It is a pointer in some implementations, and an int in others.
  static MPI_Request handle_of(Request request) {
    MPI_Request handle = MPI_REQUEST_NULL;
    std::memcpy(static_cast<void*>(&handle), &request, sizeof(MPI_Request));
    return handle;
  }

  static int on_delete(MPI_Comm /*comm*/, int /*key*/, void* value, void* /*extra*/) noexcept {
    auto& self = *static_cast<MpiNetwork*>(value);
    self.is_finalized_ = true;
    if (self.on_finalize) self.on_finalize();
    return MPI_SUCCESS;
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int level_ = thread_level();
  int tags_ = 32767;
  int key_ = MPI_KEYVAL_INVALID;
  bool is_finalized_ = false;
};

}  // namespace shardopt::detail::mpi
