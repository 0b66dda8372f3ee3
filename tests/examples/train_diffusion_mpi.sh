#!/usr/bin/env bash
# Usage: train_diffusion_mpi.sh PROGRAM MPIEXEC RANKS_FLAG
# A LibTorch module on two processes trains as it does in one.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

last_loss() { "$@" --batch 4 --sample-steps 1 --steps 5 | awk '$1 == "step" && $2 == 5 { print $4 }'; }
alone=$(last_loss "$1" --ranks 1)
together=$(last_loss "$2" "$3" 2 "$1" --mpi)
echo "one process: $alone, two: $together"
awk "BEGIN { exit !($alone > 0 && ($alone - $together) ^ 2 < 1e-4 ^ 2) }"
