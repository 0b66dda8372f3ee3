#pragma once

#include <cstring>
#include <shardopt/detail/comm/process_group.hpp>
#include <stdexcept>

#include "support/test_optimizer.hpp"

namespace test {

/// Rank 0 of a group whose other ranks are not there. They seem to do and say what this one does.
class MirrorTransport : public so::detail::AsyncTransport {
 public:
  explicit MirrorTransport(int ranks)
      : AsyncTransport({.size = ranks, .kind = so::TransportKind::nccl}) {}

  Request start_merge(const so::detail::CallRange& calls) override {
    calls_ = calls;
    is_merge_ = true;
    return 1;
  }

  Request start_gather(std::span<const std::byte> mine, std::int64_t, std::int64_t) override {
    if (!mine.empty()) mine_.assign(mine.begin(), mine.end()), next_ = 0;
    is_merge_ = false;
    return 1;
  }

  bool test(Request, std::span<std::byte> result) override {
    if (is_merge_) return std::memcpy(result.data(), &calls_, sizeof calls_), true;
    for (std::byte& each : result) each = mine_.at(next_++ % mine_.size());
    return true;
  }

  void tell(const so::detail::Notice&, std::span<const std::byte>) override {}

  std::shared_ptr<so::detail::Collectives> connect(so::detail::ProcessGroup&,
                                                   const so::detail::Call&,
                                                   so::detail::DeviceContext&,
                                                   const so::detail::CollectivesSpec&) override {
    throw std::logic_error("there is nobody to connect to");
  }
  std::shared_ptr<so::detail::ProcessGroup> split(so::detail::ProcessGroup&,
                                                  const so::detail::Call&,
                                                  const std::vector<int>&) override {
    throw std::logic_error("there is nobody to split from");
  }

 private:
  bool is_merge_ = true;
  so::detail::CallRange calls_;
  Bytes mine_;
  std::size_t next_ = 0;
};

}  // namespace test
