#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <shardopt/memory_plan.hpp>
#include <string>
#include <utility>

namespace command {

inline void print_json(const nlohmann::json& value) {
  fmt::print("{}\n", value.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

/// At least one mark for anything above 0.
inline std::string bar(std::int64_t amount, std::int64_t full, char mark = '#') {
  constexpr double width = 24;
  const auto marks = static_cast<std::size_t>(width * static_cast<double>(amount) /
                                              static_cast<double>(std::max<std::int64_t>(full, 1)));
  std::string text(amount > 0 ? std::max<std::size_t>(marks, 1) : 0, mark);
  return text;
}

/// Shows long work on standard error: a bar on a terminal, and a line now and then elsewhere.
class Progress {
 public:
  Progress(std::string label, std::int64_t total_bytes)
      : label_(std::move(label)), total_(total_bytes) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (on_terminal_) std::fputs("\r\x1b[K", stderr);
  }

  void advance(std::int64_t bytes) {
    done_ += bytes;
    const auto now = std::chrono::steady_clock::now();
    if (now - shown_ < std::chrono::milliseconds(on_terminal_ ? 100 : 5000)) return;
    shown_ = now;
    fmt::print(stderr, "{} [{:.<24}] {} of {}{}", label_, bar(done_, total_),
               shardopt::format_bytes(done_), shardopt::format_bytes(total_),
               on_terminal_ ? "\x1b[K\r" : "\n");
  }

 private:
  std::string label_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  std::chrono::steady_clock::time_point shown_ = std::chrono::steady_clock::now();
};

}  // namespace command
