#!/usr/bin/env bash
# Usage: train_spirals_mpi.sh PROGRAM MPIEXEC...
# Processes with a simulated GPU each, joined by NCCL, must get the figures of threads.
set -euo pipefail
program=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

figures() { "$@" --steps 3 | grep -E '^(step|accuracy)'; }
expected=$(figures "$program" --ranks 3)
for flags in '--stage 1' '--stage 3' '--offload cpu-all'; do
  # shellcheck disable=SC2086 # Several words.
  actual=$(GPUSIM_MEETING=$work figures "${@:2}" 3 "$program" --mpi $flags)
  diff <(echo "$expected") <(echo "$actual")
done
