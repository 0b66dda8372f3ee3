#!/usr/bin/env bash
# Usage: across_hosts.sh [BUILD_FOLDER]      Needs root, iproute2 and OpenMPI.
# Trains on two hosts made of network namespaces, with two ranks each. First the losses must be those
# of threads. Then the link is cut in mid-run, and the job must end with an error that names ranks.
#
# The launcher has a network of its own, as on a cluster, so it does not notice the cut.
set -euo pipefail
program=$(realpath "${1:-build/release}/bin/train_gpt")
work=$(mktemp -d)
hosts=("shardopt$$a" "shardopt$$b")

clean_up() {
  for host in "${hosts[@]}"; do
    ip netns pids "$host" | xargs -r kill -KILL
    ip netns delete "$host"
  done
  rm -rf "$work"
}
trap clean_up EXIT

for host in "${hosts[@]}"; do
  ip netns add "$host"
  ip -n "$host" link set lo up
done
# join INTERFACE SUBNET
join() {
  ip -n "${hosts[0]}" link add "$1" type veth peer name "$1" netns "${hosts[1]}"
  for i in 0 1; do
    ip -n "${hosts[i]}" address add "$2.$((i + 1))/24" dev "$1"
    ip -n "${hosts[i]}" link set "$1" up
  done
}
join control 10.0.1
join data 10.0.2

# Stands in for ssh. OpenMPI tells machines apart by their names.
cat >"$work/enter" <<'SCRIPT'
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
SCRIPT
chmod +x "$work/enter"

flags=(--width 32 --layers 2 --context 16 --batch 8 --sample 0)
train() {
  timeout 120 "$work/enter" "${hosts[0]}" mpirun --allow-run-as-root --bind-to none \
    --host "${hosts[0]}:2,${hosts[1]}:2" --mca plm_rsh_agent "$work/enter" \
    --mca oob_tcp_if_include control --mca pml ob1 --mca btl self,vader,tcp \
    --mca btl_tcp_if_include data --mca mpi_yield_when_idle 1 "$program" --mpi "${flags[@]}" "$@"
}

"$program" --ranks 4 "${flags[@]}" --steps 20 --metrics "$work/threads" >/dev/null
train --steps 20 --metrics "$work/hosts" >/dev/null
cmp "$work/threads" "$work/hosts"
echo "4 ranks on 2 hosts have the losses of 4 threads"

train --steps 1000000 --timeout 5 --metrics "$work/cut" >"$work/log" 2>&1 &
job=$!
until [[ -s $work/cut ]]; do
  kill -0 $job
  sleep 0.1
done
ip -n "${hosts[1]}" link set data down
cut_at=$SECONDS
if wait $job; then exit 1; fi
grep -o 'timeout: rank .* waited 5 s for rank ., rank ., which did not answer.*' "$work/log"
echo "the job ended $((SECONDS - cut_at)) s after the cut"
((SECONDS - cut_at < 15))
