#pragma once

// Sockets between the processes of one machine. Their names are abstract, so they leave no file,
// and reach as far as the network namespace does. None of them blocks.

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/comm/processes/link.hpp"
#include "shardopt/detail/io/descriptor.hpp"

namespace shardopt::detail::processes {

/// Returns `result`, unless it tells of an error other than that the call would have had to wait.
template <class E = GroupError, class Result>
Result checked(Result result, std::string_view call) {
  if (result < 0 && errno != EAGAIN)
    fail<E>("{} failed: {}", call, std::generic_category().message(errno));
  return result;
}

struct SocketName {
  sockaddr_un address{AF_UNIX, {}};
  socklen_t size = sizeof address;
};

inline Descriptor new_socket() {
  return Descriptor(
      checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"));
}

/// The kernel picks the name.
inline Descriptor listen_locally(SocketName& name) {
  Descriptor listener = new_socket();
  auto* address = reinterpret_cast<sockaddr*>(&name.address);
  checked(bind(listener.get(), address, sizeof(sa_family_t)), "bind");
  checked(listen(listener.get(), SOMAXCONN), "listen");
  checked(getsockname(listener.get(), address, &name.size), "getsockname");
  return listener;
}

inline bool is_of_this_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

/// A word, and perhaps an open file.
class Word {
 public:
  static void send(const Descriptor& socket, std::uint64_t value, int file = -1) {
    Word word;
    word.value_ = value;
    cmsghdr* header = CMSG_FIRSTHDR(&word.message_);
    header->cmsg_len = CMSG_LEN(sizeof file);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &file, sizeof file);
    if (file < 0) word.message_.msg_controllen = 0;
    checked(sendmsg(socket.get(), &word.message_, MSG_NOSIGNAL), "sendmsg");
  }

  /// The word is 0 if none has come.
  static std::pair<std::uint64_t, Descriptor> receive(const Descriptor& socket) {
    Word word;
    int file = -1;
    if (recvmsg(socket.get(), &word.message_, MSG_CMSG_CLOEXEC) <= 0) return {0, Descriptor()};
    if (const cmsghdr* header = CMSG_FIRSTHDR(&word.message_))
      std::memcpy(&file, CMSG_DATA(header), sizeof file);
    return {word.value_, Descriptor(file)};
  }

 private:
  Word() {
    message_.msg_iov = &data_;
    message_.msg_iovlen = 1;
    message_.msg_control = control_.data();
    message_.msg_controllen = control_.size();
  }

  std::uint64_t value_ = 0;
  iovec data_{&value_, sizeof value_};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
  msghdr message_{};
};

/// It needs no thread, so a comparison of calls takes microseconds.
class LocalLink final : public Link {
 public:
  explicit LocalLink(Descriptor socket) : socket_(std::move(socket)) {}
  ~LocalLink() override {
    constexpr std::size_t goodbye = 0;
    if (out_.empty()) ::send(socket_.get(), &goodbye, sizeof goodbye, MSG_NOSIGNAL);
  }

  bool flush() override {
    if (out_.empty()) return true;
    const ssize_t sent = ::send(socket_.get(), out_.data(), out_.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) out_.clear();  // Reading will tell why.
    if (sent > 0) out_.erase(out_.begin(), out_.begin() + sent);
    return out_.empty();
  }

 private:
  bool read() override {
    const ssize_t got = recv(socket_.get(), chunk_.data(), chunk_.size(), 0);
    if (got == 0 || (got < 0 && errno != EAGAIN)) ending = "its process has died";
    if (got > 0) in_.insert(in_.end(), chunk_.begin(), chunk_.begin() + got);
    return got > 0;
  }

  Descriptor socket_;
  std::vector<std::byte> chunk_ = std::vector<std::byte>(std::size_t{1} << 16U);
};

}  // namespace shardopt::detail::processes
