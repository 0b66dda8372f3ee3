#pragma once

#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>

#include "fault.hpp"

namespace gpusim {

/// The simulated machine, from the environment. README.md lists the variables.
struct Settings {
  bool driver = choice("GPUSIM_DRIVER", {"present", "absent"}) == "present";
  std::string_view peers = choice("GPUSIM_PEER_ACCESS", {"yes", "no", "lies", "lies-to-nccl"});
  bool peer_access = peers != "no";
  bool counts_only = choice("GPUSIM_MODE", {"run", "count"}) == "count";
  int nccl_version = static_cast<int>(number("GPUSIM_NCCL_VERSION", 22809));
  bool newest_first = choice("GPUSIM_ORDER", {"lazy", "newest"}) == "newest";
  int devices = static_cast<int>(number("GPUSIM_DEVICES", 4));
  int architecture = static_cast<int>(number("GPUSIM_ARCH", 90));
  const char* meeting = variable("GPUSIM_MEETING");
  const char* nccl_host = variable("NCCL_HOSTID");
  std::int64_t bytes_per_device = std::int64_t{counts_only ? 256 : 2} << 30U;

 private:
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  static const char* variable(const char* name) { return std::getenv(name); }

  static std::int64_t number(const char* name, std::int64_t otherwise) {
    return variable(name) != nullptr ? std::stoll(variable(name)) : otherwise;
  }

  /// The first is the default.
  static std::string_view choice(const char* name,
                                 std::initializer_list<std::string_view> allowed) {
    for (const std::string_view value : allowed) {
      if (variable(name) == nullptr || value == variable(name)) return value;
    }
    fault("{} cannot be '{}'", name, variable(name));
  }
};

inline const Settings& settings() {
  static const Settings read_once;
  return read_once;
}

}  // namespace gpusim
