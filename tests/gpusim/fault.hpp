#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace gpusim {

/// Ends the program. An error code could be swallowed by the code under test.
template <class... Args>
[[noreturn]] void fault(fmt::format_string<const Args&...> format, const Args&... args) {
  const std::string message = fmt::vformat(format, fmt::make_format_args(args...));
  std::fflush(stdout);
  std::fprintf(stderr, "gpusim: %s\n", message.c_str());
  std::_Exit(70);
}

}  // namespace gpusim
