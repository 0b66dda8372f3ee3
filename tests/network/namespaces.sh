# shellcheck shell=bash
# Sourced. Makes four machines of network namespaces, with a switch between them, and a folder $work.
# All end with the script. It exits with 77, which CTest counts as a skip, if it may not make them.
#
# The launcher has a network of its own, as on a cluster. So only the job's bytes cross the link
# `data`, and the launcher does not notice when that is cut.
switch=shardopt$$s
machines=("shardopt$$"{a,b,c,d})
ip netns add "$switch" || exit 77
work=$(mktemp -d)
clean_up() {
  for name in "${machines[@]}" "$switch"; do
    ip netns pids "$name" | xargs -r kill -KILL
    ip netns delete "$name"
  done
  rm -rf "$work"
}
trap clean_up EXIT

for name in "${machines[@]}"; do
  ip netns add "$name"
  ip -n "$name" link set lo up
done
# connect INTERFACE SUBNET
connect() {
  ip -n "$switch" link add name "$1" up type bridge
  for i in "${!machines[@]}"; do
    ip -n "$switch" link add name "$1$i" up master "$1" type veth peer name "$1" netns "${machines[i]}"
    ip -n "${machines[i]}" address add "$2.$((i + 1))/24" dev "$1"
    ip -n "${machines[i]}" link set "$1" up
  done
}
connect control 10.0.1
connect data 10.0.2

# Stands in for ssh. OpenMPI tells machines apart by their names.
cat >"$work/enter" <<'SCRIPT'
#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
SCRIPT
chmod +x "$work/enter"

# launch RANKS COMMAND...: runs it under mpirun, with two ranks to a machine.
launch() {
  local hosts
  hosts=$(printf '%s:2,' "${machines[@]:0:$1/2}")
  timeout 300 "$work/enter" "${machines[0]}" mpirun --allow-run-as-root --bind-to none \
    --host "${hosts%,}" --mca plm_rsh_agent "$work/enter" --mca plm_rsh_no_tree_spawn 1 \
    --mca oob_tcp_if_include control --mca pml ob1 --mca btl self,vader,tcp \
    --mca btl_tcp_if_include data --mca mpi_yield_when_idle 1 "${@:2}"
}
