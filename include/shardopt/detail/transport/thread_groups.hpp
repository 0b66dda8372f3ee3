#pragma once

// The definitions for run_ranks.hpp.

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/portability.hpp"
#include "shardopt/detail/require.hpp"
#include "shardopt/detail/transport/thread_channel.hpp"
#include "shardopt/error.hpp"
#include "shardopt/group.hpp"

// NOLINTBEGIN(misc-definitions-in-headers,misc-use-internal-linkage): src/core.cpp alone reads them
namespace shardopt {

SHARDOPT_INLINE_UNLESS_COMPILED void run_ranks(int ranks, const std::function<void(Group&)>& body) {
  if (ranks < 1)
    detail::fail("run_ranks: the number of ranks is {}, but must be at least 1", ranks);
  const auto commons = std::make_shared<detail::ThreadCommons>(ranks);
  std::mutex mutex;
  std::exception_ptr first_cause;
  std::exception_ptr first_effect;

  // A GroupError is only the effect of another rank's exception, but may well get here first.
  const auto keep_cause = [&](std::exception_ptr& first) {
    const std::lock_guard lock(mutex);
    if (!first) first = std::current_exception();
  };
  std::vector<Group> groups;
  groups.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    const auto channel = std::make_shared<detail::ThreadChannel>(commons, rank, ranks);
    groups.emplace_back(channel, channel);
  }
  const auto run_rank = [&](Group& group) {
    try {
      body(group);
      commons->hub.post(group.rank(), detail::Call::departure());
    } catch (const GroupError&) {
      keep_cause(first_effect);
      group.channel()->fail_with_current_exception();
    } catch (...) {
      keep_cause(first_cause);
      group.channel()->fail_with_current_exception();
    }
  };

  std::vector<std::thread> threads;
  try {
    for (std::size_t rank = 1; rank < groups.size(); ++rank) {
      threads.emplace_back(run_rank, std::ref(groups[rank]));
    }
    run_rank(groups.front());
  } catch (...) {
    keep_cause(first_cause);
    groups.front().channel()->fail_with([&] {
      return detail::formatted("the thread of rank {} did not start", threads.size() + 1);
    });
  }
  for (std::thread& thread : threads) thread.join();

  if (first_cause) std::rethrow_exception(first_cause);
  if (first_effect) std::rethrow_exception(first_effect);
  if (commons->hub.has_unreported_failure()) throw GroupError(commons->hub.report_failure());
}

SHARDOPT_INLINE_UNLESS_COMPILED Group single_rank_group() {
  const auto channel =
      std::make_shared<detail::ThreadChannel>(std::make_shared<detail::ThreadCommons>(1), 0, 1);
  return {channel, channel};
}

}  // namespace shardopt
// NOLINTEND(misc-definitions-in-headers,misc-use-internal-linkage)
