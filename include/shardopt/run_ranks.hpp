#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "shardopt/detail/require.hpp"
#include "shardopt/detail/transport/thread_channel.hpp"
#include "shardopt/error.hpp"
#include "shardopt/group.hpp"

namespace shardopt {

/// Runs `body` as `ranks` ranks, each on its own thread, and returns when all have ended. Rank 0
/// runs on the calling thread. If a rank throws or returns early, the others get a GroupError from
/// their current or next call, and `run_ranks` rethrows the first exception that left a rank.
inline void run_ranks(int ranks, const std::function<void(Group&)>& body) {
  if (ranks < 1)
    detail::fail("run_ranks: the number of ranks is {}, but must be at least 1", ranks);
  const auto commons = std::make_shared<detail::ThreadCommons>(ranks);
  std::mutex mutex;
  std::exception_ptr first_cause;

  const auto fail_group = [&](const std::string& context) {
    const std::lock_guard lock(mutex);
    if (!first_cause) first_cause = std::current_exception();
    commons->hub.fail(context + detail::current_exception_text());
  };
  std::vector<Group> groups;
  groups.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    groups.emplace_back(std::make_shared<detail::ThreadChannel>(commons, rank, ranks));
  }
  const auto run_rank = [&](Group& group) {
    try {
      body(group);
      commons->hub.post(group.rank(), detail::Call::departure());
    } catch (...) {
      fail_group(fmt::format("rank {} {} and then threw: ", group.rank(),
                             group.channel()->last_call().describe()));
    }
  };

  std::vector<std::thread> threads;
  try {
    for (std::size_t rank = 1; rank < groups.size(); ++rank) {
      threads.emplace_back(run_rank, std::ref(groups[rank]));
    }
    run_rank(groups.front());
  } catch (const std::system_error&) {
    fail_group(fmt::format("the thread of rank {} did not start: ", threads.size() + 1));
  }
  for (std::thread& thread : threads) thread.join();

  if (first_cause) std::rethrow_exception(first_cause);
  if (commons->hub.has_unreported_failure()) throw GroupError(commons->hub.report_failure());
}

}  // namespace shardopt
