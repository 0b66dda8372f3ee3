#pragma once

#include <CLI/CLI.hpp>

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

}  // namespace launch
