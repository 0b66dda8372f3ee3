#!/usr/bin/env bash
# Usage: train_gpt.sh PROGRAM CHECK [MPIEXEC...]
set -euo pipefail
program=$1
launcher=()
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

losses() { sed -E 's/.*"loss": ([^,]*),.*/\1/' "$work/$1"; }

# tiny NAME FLAG...: ten steps of a small model, with the metrics in $work/NAME.
tiny() {
  "${launcher[@]}" "$program" --width 32 --layers 2 --context 16 --batch 7 --steps 10 --sample 20 \
    --metrics "$work/$1" "${@:2}" >/dev/null
}

# refused TEXT FLAG...
refused() {
  if "$program" "${@:2}" >"$work/log" 2>&1; then
    echo "accepted: ${*:2}"
    exit 1
  fi
  grep -F -e "$1" "$work/log"
}

case $2 in
  learns)
    "$program" --metrics "$work/defaults" | tee "$work/log"
    grep -q '^total ' "$work/log"
    grep -q '^sample:' "$work/log"
    losses defaults | awk 'NR == 1 { first = $1 } END { exit !(NR == 100 && $1 < 0.6 * first) }'
    ;;
  gradients)
    "$program" --check-gradients
    "$program" --check-gradients --recompute --ranks 3
    ;;
  same_losses)
    for precision in fp32 fp16 bf16; do
      tiny baseline --precision $precision --stage 0
      for flags in '--stage 1' '--stage 2 --offload cpu' '--offload cpu-all --recompute'; do
        # shellcheck disable=SC2086 # Several words.
        tiny sharded --precision $precision $flags
        cmp "$work/baseline" "$work/sharded"
      done
    done
    # Another split of the batch, with idle micro-batches, changes only the order of the sums.
    tiny whole --precision fp32 --ranks 1
    tiny split --precision fp32 --ranks 3 --accumulation 3
    paste <(losses whole) <(losses split) |
      awk '{ print } ($1 - $2) ^ 2 > 1e-8 { far = 1 } END { exit far || NR != 10 }'
    ;;
  mpi)
    tiny threads --ranks 3
    launcher=("${@:3}" 3)
    tiny windows --mpi
    tiny messages --mpi --no-shared-windows
    cmp "$work/threads" "$work/windows"
    cmp "$work/threads" "$work/messages"
    ;;
  bad_input)
    echo short >"$work/short"
    refused "needs --stage 3" --stage 2 --offload cpu-all
    refused "--stage" --stage 4
    refused "cannot read '$work/absent'" --data "$work/absent"
    refused "has 6 bytes" --data "$work/short"
    refused "cannot write" --metrics "$work/absent/metrics"
    refused "adam.lr is -1" --lr -1
    ;;
  *) exit 2 ;;
esac
