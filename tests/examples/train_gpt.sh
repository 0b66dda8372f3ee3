#!/usr/bin/env bash
# Usage: train_gpt.sh PROGRAM CHECK [MPIEXEC...]
set -euo pipefail
program=$1
launcher=()
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

losses() { sed -E 's/.*"loss": ([^,]*),.*/\1/' "$work/$1"; }

# Those of three letters or more, one on a line.
words() { LC_ALL=C grep -oE '[A-Za-z]{3,}' | tr '[:upper:]' '[:lower:]'; }

# tiny NAME FLAG...: ten steps of a small model, with the metrics in $work/NAME.
tiny() {
  "${launcher[@]}" "$program" --width 32 --heads 4 --layers 2 --context 16 --batch 7 --steps 10 --sample 20 \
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
  demo)
    [[ -v SHARDOPT_TEST_FULL ]] || exit 77 # It takes a minute of both cores.
    "$program" | tee "$work/log"
    if grep '^note:' "$work/log"; then exit 1; fi
    awk '/^stage [0-3] .*%/ { size[$2] = $3 * ($4 == "MiB" ? 1024 : 1) }
         END { exit !(size[3] > 0 && size[3] < 0.85 * size[2] && size[3] < 0.75 * size[1] && size[3] < 0.3 * size[0]) }' "$work/log"
    root=$(dirname "$0")/../..
    cat "$root/README.md" "$root"/docs/*.md | words >"$work/known"
    # The count of different words keeps "the the the" from passing.
    sed '1,/^sample:/d' "$work/log" | words |
      awk 'NR == FNR { known[$1]; next } { ++all } $1 in known { ++real; different += !seen[$1]++ }
           END { print real " of " all " words are in the manual, " different " of them different"
                 exit !(real >= 0.75 * all && different >= 20) }' "$work/known" -
    ;;
  learns)
    flags=(--ranks 2 --width 128 --heads 4 --layers 3 --context 32 --batch 16 --lr 2e-3 --steps 100)
    "$program" "${flags[@]}" --sample 40 --metrics "$work/exact" | tee "$work/log"
    grep -q '^total ' "$work/log"
    grep -q '^sample:' "$work/log"
    losses exact | awk 'NR == 1 { first = $1 } END { exit !(NR == 100 && $1 < 0.6 * first) }'
    # One pair of runs differs by 1% either way, and the text changes with the manual. Four average out.
    for seed in 0 1 2 3; do
      ((seed == 0)) || "$program" "${flags[@]}" --seed $seed --sample 0 --metrics "$work/exact" >/dev/null
      "$program" "${flags[@]}" --seed $seed --adam8bit --sample 0 --metrics "$work/coded" >/dev/null
      paste <(losses exact) <(losses coded) | tail -n 10 >>"$work/last"
      rm "$work/exact" "$work/coded"
    done
    awk '{ exact += $1; coded += $2 }
         END { print exact / NR, coded / NR; exit !(NR == 40 && coded != exact && coded < 1.02 * exact) }' "$work/last"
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
  resumes)
    flags=(--ranks 2 --precision fp16 --width 32 --layers 2 --context 16 --batch 7 --steps 800 --sample 0 --save-every 7)
    "$program" "${flags[@]}" --checkpoint "$work/whole" --metrics "$work/unbroken" --export "$work/unbroken.safetensors"
    flags+=(--checkpoint "$work/run" --metrics "$work/broken" --export "$work/broken.safetensors")
    touch "$work/broken"
    for signal in INT KILL TERM; do
      before=$(wc -l <"$work/broken")
      "$program" "${flags[@]}" >"$work/log" &
      until (($(wc -l <"$work/broken") > before + 20)); do kill -0 $!; sleep 0.01; done
      kill -$signal $!
      if wait $!; then exit 1; fi
      [[ $signal == KILL ]] || grep "stopped after step $(wc -l <"$work/broken")" "$work/log"
    done
    "$program" "${flags[@]}" --stage 1 | grep resumed
    cmp "$work/unbroken" "$work/broken"
    cmp "$work/unbroken.safetensors" "$work/broken.safetensors"
    ;;
  pretrained)
    # The tokens 0, 1, 2 in turn, of a vocabulary of 3.
    { printf 'shardopt tokens\n\3\0\0\0' && for _ in {1..40}; do printf '\0\0\0\0\1\0\0\0\2\0\0\0'; done; } >"$work/tokens"
    tiny first --data "$work/tokens" --lr 0.02 --export "$work/model.safetensors"
    "$program" --data "$work/tokens" --init "$work/model.safetensors" --heads 4 --context 16 --ranks 3 --steps 1 --metrics "$work/second"
    # It starts where the first run ended, and not where that began.
    { losses first && losses second; } |
      awk '{ print loss[NR] = $1 } END { exit !((loss[11] - loss[10]) ^ 2 < 0.05 ^ 2 && loss[1] - loss[11] > 0.5) }'
    refused "vocabulary of 3" --init "$work/model.safetensors"
    refused "--context 17" --init "$work/model.safetensors" --data "$work/tokens" --context 17
    printf '\3\0\0\0' >>"$work/tokens"
    refused "damaged token file" --data "$work/tokens"
    ;;
  configs)
    echo '{"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": "auto"},
           "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}' >"$work/config"
    small=(--width 32 --layers 2 --context 16 --steps 10 --sample 0)
    "$program" "${small[@]}" --config "$work/config" --ranks 2 --metrics "$work/by_file" | grep 'stage 2, bf16, offload cpu'
    "$program" "${small[@]}" --stage 2 --ranks 2 --batch 8 --accumulation 2 --metrics "$work/by_flags"
    cmp "$work/by_file" "$work/by_flags"
    refused "ranks = 3" --config "$work/config" --ranks 3
    ;;
  rules)
    for rule in "muon --lr 1e-2" "lion --lr 2e-3" "sgd --lr 0.3"; do
      read -ra flags <<<"--steps 40 --rule $rule"
      for stage in 0 3; do
        "$program" --width 32 --layers 2 --context 16 --sample 0 --ranks 2 "${flags[@]}" --stage $stage \
          --metrics "$work/$stage" >/dev/null
      done
      cmp "$work/0" "$work/3"
      losses 3 | awk 'NR == 1 { first = $1 } END { exit !($1 < first - 1) }'
    done
    refused "--adam8bit" --rule lion --adam8bit
    ;;
  mpi)
    tiny threads --ranks 3
    launcher=("${@:3}" 3)
    tiny windows --mpi
    tiny messages --mpi --no-shared-windows
    cmp "$work/threads" "$work/windows"
    cmp "$work/threads" "$work/messages"
    ;;
  preemption)
    flags=(--width 32 --layers 2 --context 16 --steps 100000 --save-every 100000 --sample 0 --checkpoint "$work/run" --metrics "$work/metrics")
    touch "$work/metrics"
    # shellcheck disable=SC2016 # Each rank's shell expands it.
    "${@:3}" 2 sh -c 'echo $$ >"$0" && exec "$@"' "$work/rank" "$program" --mpi "${flags[@]}" >"$work/log" &
    until (($(wc -l <"$work/metrics") > 3)); do kill -0 $!; sleep 0.01; done
    # A rank that stands still makes the step longer than the time that SIGTERM would leave.
    kill -STOP "$(<"$work/rank")"
    kill -USR1 $!
    sleep 4
    kill -CONT "$(<"$work/rank")"
    if wait $!; then exit 1; fi
    steps=$(wc -l <"$work/metrics")
    grep "stopped after step $steps" "$work/log"
    [[ $(ls "$work/run") == "$(printf 'step-%06d' "$steps")" ]]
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
