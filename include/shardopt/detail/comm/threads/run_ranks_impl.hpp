#pragma once

// The definitions for <shardopt/run_ranks.hpp>.

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "shardopt/detail/base/portability.hpp"
#include "shardopt/detail/comm/host_connector.hpp"
#include "shardopt/detail/comm/lost_save.hpp"
#include "shardopt/detail/comm/threads/thread_transport.hpp"
#include "shardopt/detail/device/cpu/cores.hpp"
#include "shardopt/run_ranks.hpp"

namespace shardopt {
namespace detail {

inline std::vector<Group> make_thread_groups(int ranks) {
  const auto world = std::make_shared<ThreadWorld>(ranks, std::make_shared<ThreadSignals>());
  std::vector<Group> groups;
  groups.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    groups.push_back(
        HostConnector::make_group(std::make_shared<ProcessGroup>(std::make_unique<ThreadTransport>(
                                      world, rank, usable_cores() / ranks)),
                                  "this group has ended, since run_ranks has returned"));
  }
  return groups;
}

}  // namespace detail

SHARDOPT_FUNC void run_ranks(int ranks, const std::function<void(Group&)>& body) {
  if (ranks < 1)
    detail::fail("run_ranks: the number of ranks is {}, but must be at least 1", ranks);
  std::vector<Group> groups = detail::make_thread_groups(ranks);
  std::mutex mutex;
  std::exception_ptr first_cause;
  std::exception_ptr first_effect;

  // A GroupError is only the effect of another rank's exception, but may well get here first.
  const auto keep_cause = [&](std::exception_ptr& first) {
    const std::lock_guard lock(mutex);
    if (!first) first = std::current_exception();
  };
  const auto run_rank = [&](Group& group) {
    try {
      group.process_group()->family().has_runner = true;
      body(group);
      detail::HostConnector::of(group).announce_departure();
    } catch (const GroupError&) {
      keep_cause(first_effect);
      group.process_group()->fail_with_current_exception();
    } catch (...) {
      keep_cause(first_cause);
      group.process_group()->fail_with_current_exception();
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
    groups.front().process_group()->fail_with([&] {
      return detail::formatted("the thread of rank {} did not start", threads.size() + 1);
    });
  }
  for (std::thread& thread : threads) thread.join();

  const auto end = [&](std::string_view thrown) {
    for (const Group& group : groups) {
      detail::report_lost_save(*group.process_group(), thrown);
      // An optimizer that has been moved out would wait for ranks that have gone.
      if (ranks > 1) detail::HostConnector::of(group).end();
    }
  };
  const bool was_reported = std::ranges::any_of(
      groups, [](const Group& group) { return group.process_group()->family().has_reported; });
  try {
    if (first_cause) std::rethrow_exception(first_cause);
    if (first_effect) std::rethrow_exception(first_effect);
    for (const Group& group : groups) {
      if (!was_reported) group.process_group()->throw_if_failed();
    }
  } catch (const std::exception& error) {
    end(error.what());
    throw;
  } catch (...) {
    end("");
    throw;
  }
  end(was_reported ? groups.front().process_group()->responder().failure() : "");
}

SHARDOPT_FUNC Group single_rank_group() { return detail::make_thread_groups(1).front(); }

}  // namespace shardopt
