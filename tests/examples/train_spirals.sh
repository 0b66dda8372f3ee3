#!/usr/bin/env bash
# Usage: train_spirals.sh PROGRAM WITH_NCCL
set -euo pipefail
program=$1

# Guessing gets a third right, and the best straight lines about a half.
log=$("$program")
echo "$log"
awk '/^accuracy/ { right = $2 + 0 } END { exit !(right >= 90) }' <<<"$log"

short_run() { "$program" --steps 3 "$@" | grep -E '^(step|accuracy)'; }
expected=$(short_run --stage 0)
variants=('--stage 1' '--stage 2' '--stage 3' '--stage 0 --offload cpu' '--stage 1 --offload cpu'
  '--stage 2 --offload cpu' '--offload cpu' '--offload cpu-all')
if [[ $2 == TRUE ]]; then variants+=(--nccl); fi
for flags in "${variants[@]}"; do
  # shellcheck disable=SC2086 # Several words.
  diff <(echo "$expected") <(short_run $flags)
done
