#!/usr/bin/env bash
# Usage: slow_network.sh BENCH_STEP_MPI [RATE]      Needs root, iproute2 and OpenMPI.
# Times a stage 3 step with exact and with 8-bit gathers, in turns, on two network namespaces
# whose link carries RATE, or 2gbit.
set -euo pipefail
program=$(realpath "$1")
# shellcheck source=tests/network/namespaces.sh
source "$(dirname "$0")/../tests/network/namespaces.sh"

for name in "${machines[@]}"; do
  tc -n "$name" qdisc add dev data root tbf rate "${2:-2gbit}" burst 1mb latency 50ms
done
for _ in 1 2 3; do
  for case in 'step<so::Stage3>' int8_step; do
    # The second quotes are for the shell in the namespace.
    launch 4 -np 2 --map-by node "$program" --benchmark_filter="'^$case'" \
      --benchmark_color=false 2>&1 | grep "^$case"
  done
done
