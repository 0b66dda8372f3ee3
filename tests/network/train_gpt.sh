#!/usr/bin/env bash
# Usage: train_gpt.sh TRAIN_GPT      Needs root, iproute2 and OpenMPI.
# Trains on two machines, with two ranks each. First the losses must be those of threads. Then the
# link is cut in mid-run, and the job must end with an error that names ranks.
set -euo pipefail
program=$1
# shellcheck source=tests/network/namespaces.sh
source "$(dirname "$0")/namespaces.sh"

flags=(--width 32 --layers 2 --context 16 --batch 8 --sample 0)
train() { launch 4 "$program" --mpi "${flags[@]}" "$@"; }

"$program" --ranks 4 "${flags[@]}" --steps 20 --metrics "$work/threads" >/dev/null
train --steps 20 --metrics "$work/machines" >/dev/null
cmp "$work/threads" "$work/machines"

train --steps 1000000 --timeout 5 --metrics "$work/cut" >"$work/log" 2>&1 &
job=$!
until [[ -s $work/cut ]]; do
  kill -0 $job
  sleep 0.1
done
ip -n "${machines[1]}" link set data down
cut_at=$SECONDS
if wait $job; then exit 1; fi
grep -o 'timeout: rank .* waited 5 s for rank ., which did not answer.*' "$work/log"
((SECONDS - cut_at < 15)) # The timeout of 5 s, and mpirun's own end.
