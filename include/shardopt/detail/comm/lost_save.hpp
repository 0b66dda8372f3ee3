#pragma once

// A background save that failed, with no call left to throw that. It is the one thing for which the
// library prints, and changes the exit status.

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

#include "shardopt/detail/comm/process_group.hpp"

namespace shardopt::detail {

inline std::atomic<bool> has_lost_save{false};

/// When the group's runner ends, if it has one. `thrown` is what that throws.
inline void report_lost_save(ProcessGroup& group, std::string_view thrown = {}) {
  group.family().has_runner = false;
  const std::string lost = std::exchange(group.family().lost_save, {});
  if (thrown.find(lost) != std::string_view::npos) return;
  std::fprintf(stderr, "shardopt: %s\n", lost.c_str());
  has_lost_save = true;
  [[maybe_unused]] static const int watching = std::atexit([] {
    std::fflush(nullptr);
    if (has_lost_save) std::_Exit(1);
  });
}

/// While the save's exception is being handled.
inline void fail_with_lost_save(ProcessGroup& group) {
  group.fail_with([&] {
    return group.family().lost_save = formatted("the background save of rank {} failed: {}",
                                                group.world_rank(), current_exception_text());
  });
  if (!group.family().has_runner) report_lost_save(group);
}

}  // namespace shardopt::detail
