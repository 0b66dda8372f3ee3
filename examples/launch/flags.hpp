#pragma once

#include <CLI/CLI.hpp>
#include <map>
#include <shardopt/policy_choice.hpp>
#include <string>

#include "launch/launch.hpp"

namespace launch {

inline void add_flags(CLI::App& app, Ranks& ranks) {
  CLI::Option* threads =
      app.add_option("--ranks", ranks.threads, "Ranks, as threads")->check(CLI::Range(1, 1024));
  CLI::Option* mpi = app.add_flag("--mpi", ranks.mpi, "A rank per MPI process")->excludes(threads);
  app.add_flag_callback(
         "--no-shared-windows", [&] { ranks.shared_windows = false; },
         "Send messages within a machine too, for when /dev/shm is small")
      ->needs(mpi);
  app.add_option("--timeout", ranks.timeout_seconds, "Seconds that a rank waits for another")
      ->check(CLI::PositiveNumber);
}

/// A flag whose values are those of an enum, by their names.
template <class Enum, class Target>
void add_choice(CLI::App& app, const char* flag, Target& target, std::initializer_list<Enum> values,
                const char* help) {
  std::map<std::string, Enum> by_name;
  for (const Enum value : values) by_name.emplace(to_string(value), value);
  app.add_option_function<std::string>(
         flag, [&target, by_name](const std::string& name) { target = by_name.at(name); }, help)
      ->check(CLI::IsMember(by_name));
}

template <class Target>
void add_offload_flag(CLI::App& app, Target& offload) {
  using enum shardopt::OffloadKind;
  add_choice(app, "--offload", offload, {none, cpu, cpu_all},
             "What to keep in host memory (default: none)");
}

}  // namespace launch
