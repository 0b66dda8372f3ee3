#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "shardopt/detail/state/rank_context.hpp"
#include "shardopt/step.hpp"

namespace shardopt::detail {

/// Adds up a step's StepTimings. The CPU waits on the calling thread, so the host's clock serves. A
/// GPU waits on its streams, so each wait lies between two events, which are read only if the user
/// asks.
class StepTimer {
 public:
  using Item = double StepTimings::*;

  explicit StepTimer(const RankContext& context) : context_(context) {
    // Two gathers and two waits for a buffer for each unit and micro-batch, and the step's own.
    const std::int64_t wanted =
        (4 * std::ssize(context.layout.units) * context.options.accumulation_steps) + 4;
    for (Record& record : records_) {
      while (std::ssize(record.spans) < std::min<std::int64_t>(wanted, 4096)) {
        Event begin = context.device().make_timing_event();
        if (!begin) break;
        record.spans.push_back({std::move(begin), context.device().make_timing_event()});
      }
    }
  }

  /// For work that holds up `stream`.
  template <class Body>
  void time(Item item, Stream stream, const Body& body) {
    Record& record = records_[current_];
    if (record.spans.empty()) return time_on_host(item, body);
    if (record.used == record.spans.size()) return body();
    Span& span = record.spans[record.used];
    span.item = item;
    context_.device().record(span.begin, stream);
    body();
    context_.device().record(span.end, stream);
    ++record.used;
  }

  template <class Body>
  void time_on_host(Item item, const Body& body) {
    const Clock::duration idle_before = context_.group().idle();
    const Clock::time_point start = Clock::now();
    body();
    const Clock::duration idle = context_.group().idle() - idle_before;
    StepTimings& sums = records_[current_].on_host;
    sums.*item += std::chrono::duration<double>(Clock::now() - start - idle).count();
    sums.other_ranks += std::chrono::duration<double>(idle).count();
  }

  void end_step() {
    current_ = 1 - current_;
    records_[current_].on_host = {};
    records_[current_].used = 0;
  }

  [[nodiscard]] StepTimings last_step() const {
    const Record& record = records_[1 - current_];
    StepTimings sums = record.on_host;
    for (std::size_t i = 0; i < record.used; ++i) {
      const Span& span = record.spans[i];
      sums.*span.item += context_.device().seconds_between(span.begin, span.end);
    }
    return sums;
  }

 private:
  struct Span {
    Event begin;
    Event end;
    Item item = nullptr;
  };

  struct Record {
    StepTimings on_host;
    std::vector<Span> spans;
    std::size_t used = 0;
  };

  const RankContext& context_;
  /// Of the step under way, and of the last.
  std::array<Record, 2> records_;
  std::size_t current_ = 0;
};

}  // namespace shardopt::detail
