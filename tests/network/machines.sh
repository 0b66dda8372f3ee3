#!/usr/bin/env bash
# Usage: machines.sh NETWORK_JOB SHARDOPT bytes|faults      Needs root, iproute2 and OpenMPI.
# Trains on machines made of network namespaces, with two ranks each.
set -euo pipefail
job=$1 shardopt=$2
# shellcheck source=tests/network/namespaces.sh
source "$(dirname "$0")/namespaces.sh"

# over_mpi RANKS ARGUMENT...
over_mpi() { launch "$1" "$job" mpi "$@"; }

# over_tcp RANKS ARGUMENT...: prints what the ranks have printed, once all have ended.
over_tcp() {
  rm -f "$work"/rank*
  for ((rank = 0; rank < $1; ++rank)); do
    timeout 300 ip netns exec "${machines[rank / 2]}" "$job" $rank "$@" >"$work/rank$rank" &
  done
  wait
  cat "$work"/rank*
}

# The links carry what the plan says, and up to 3% of headers and of the ranks' calls. With no
# replicas, stage 3 saves the gathers of up to 3 of 16 units in each pass.
check_bytes() {
  for layer in {0..15}; do echo "layer.$layer.weight 512x512"; done >"$work/shapes"
  for ranks in 4 8; do
    for over in over_tcp over_mpi; do
      $over $ranks bytes >"$work/counted"
      while read -r stage size sent; do
        planned=$("$shardopt" plan "$work/shapes" --ranks $ranks --ranks-per-machine 2 --device cpu \
          --accumulation 4 --stage "$stage" --shard-size "$size" --json |
          grep -om1 '"between_machines_bytes": *[0-9]*' | tr -dc 0-9)
        echo "$over, $ranks ranks, stage $stage, shard size $size: $sent bytes, and $planned planned"
        least=$((stage == 3 && size == 0 ? 90 : 100))
        ((100 * sent >= least * planned && 100 * sent <= 103 * planned))
      done <"$work/counted"
      (($(sed -n 's/^3 2 //p' "$work/counted") * 4 <= $(sed -n 's/^3 0 //p' "$work/counted")))
    done
  done
}

# The last rank has the fault. Every survivor must name a rank of its machine, and the run must go
# on from its last whole checkpoint on half the machines, to the weights of an unbroken one.
check_faults() {
  unbroken=$(over_tcp 2 "$work/unbroken" | sed -n '1s/.* to //p')
  # shellcheck disable=SC2016 # The rank's shell expands it.
  local -A faults=([kill]='kill -KILL $PPID' [cut]='ip link set data down')
  for test in '4 kill step' '8 kill save' '8 cut step' '4 cut save'; do
    read -r ranks fault when <<<"$test"
    run=$work/$fault-$when
    over_tcp "$ranks" "$run" "${faults[$fault]}" "$when" 2>/dev/null | tee "$work/errors"
    if [[ $fault == kill ]]; then
      (($(grep -c "^GroupError: .*lost rank $((ranks - 1))" "$work/errors") == ranks - 1))
    else
      (($(grep -c '^GroupError: timeout: .* waited 4 s for rank' "$work/errors") == ranks))
      grep -q "for rank $((ranks - 2)), which did not answer" "$work/rank0"
    fi
    ip -n "${machines[ranks / 2 - 1]}" link set data up
    (($(over_tcp $((ranks / 2)) "$run" | grep -cxF "from step 2 to $unbroken") == ranks / 2))
  done
}

"check_$3"
