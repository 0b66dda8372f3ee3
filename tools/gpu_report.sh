#!/usr/bin/env bash
# Usage: run [--simulator] [--rebuild] [STAGE...]
# The bundle's `run`: tests and measures on this machine's GPU, and prints a table. A stage that
# cannot run fails. With --simulator it rehearses all that, and measures nothing.
# shellcheck disable=SC2317 # The stages are called by name.
set -uo pipefail
logs=$(realpath -m "${OUT:-$(dirname "$0")/logs}")
cd "$(dirname "$0")" || exit

# In their order, with the seconds that each may take. All together take no more than `all_seconds`.
all_stages=(tests python kernels gpt nccl scenarios peers sanitizer)
declare -A seconds=([rebuild]=90 [tests]=70 [kernels]=60 [gpt]=120 [nccl]=90 [scenarios]=40 [python]=300 [peers]=110 [sanitizer]=80)
all_seconds=570

simulated=false
first=()
chosen=()
for word in "$@"; do
  case $word in
    --simulator) simulated=true ;;
    --rebuild) first=(rebuild) ;;
    *)
      [[ " ${all_stages[*]} " == *" $word "* ]] ||
        { echo "Usage: run [--simulator] [--rebuild] [STAGE...], of: ${all_stages[*]}" >&2 && exit 2; }
      chosen+=("$word")
      ;;
  esac
done
((${#chosen[@]} > 0)) || chosen=("${all_stages[@]}")
if $simulated && ((${#chosen[@]} == ${#all_stages[@]})); then unset 'chosen[-1]'; fi # The sanitizer needs a GPU.

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$logs"
rm -f "$logs"/{report.txt,log.txt,bench_cuda.json,bench_nccl.json}

# Where the system has no cuBLAS or NCCL, PyTorch's wheels or the toolkit may.
wheels=$(python3 -c 'import glob, nvidia; print(*(d for p in nvidia.__path__ for d in glob.glob(p + "/*/lib")), sep=":")' 2>/dev/null)
toolkit=$(command -v nvcc | sed 's|/bin/nvcc$|/lib64|')
libraries=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}${wheels:+:$wheels}${toolkit:+:$toolkit}
if $simulated; then
  libraries=$PWD/gpusim:$libraries
  export SHARDOPT_BENCH_SMALL=1
fi
bundled=(env LD_LIBRARY_PATH="$libraries")

declare -A count=([passed]=0 [measured]=0 [skipped]=0 [FAILED]=0)
# row NAME VERDICT [DETAILS]
row() {
  count[$2]=$((count[$2] + 1))
  printf '%-34s %s\n' "$1" "$2${3:+: $3}" | tee -a "$logs/report.txt"
}

# check NAME COMMAND...: runs it in the stage's time, with its output in $work/output. Makes a row if it fails.
check() {
  local left=$((deadline - SECONDS)) code
  ((left > 0)) || { row "$1" FAILED "no time was left for it" && return 1; }
  timeout --kill-after=2 "$left" "${@:2}" >"$work/output" 2>&1
  code=$?
  { echo "==== $1: status $code, $SECONDS s from the start" && tail -c 500000 "$work/output"; } >>"$logs/log.txt"
  case $code in
    0) return ;;
    124) row "$1" FAILED "stopped after $left s" ;;
    *) row "$1" FAILED "status $code, see log.txt" ;;
  esac
  tail -n 40 "$work/output" | cut -c 1-200 | sed 's/^/    /' >&2
  return 1
}

passes() { check "$@" && row "$1" passed; }

# loads PROGRAM: makes a row if not.
loads() {
  local missing="it was not built"
  [[ ! -x bin/$1 ]] || missing=$("${bundled[@]}" ldd "bin/$1" | awk '/not found/ { print $1 " was not found"; exit }')
  [[ -z $missing ]] || { row "$1" FAILED "$missing" && return 1; }
}

# cases PROGRAM ARGUMENT...: a doctest program, whose cases skip themselves on a machine that they do not fit.
cases() {
  local all ran
  loads "$1" && check "$1" "${bundled[@]}" "bin/$1" "${@:2}" || return
  ran=$(awk '/^\[doctest\] test cases:/ { print $4 }' "$work/output")
  all=$("${bundled[@]}" "bin/$1" "${@:2}" --no-skip --count | awk '/filters:/ { print $NF }')
  ((ran > 0)) && row "$1" passed "$ran of $all cases"
  ((ran == all && ran > 0)) || row "$1" skipped "$((all - ran)) of $all cases, which need another machine"
}

# measured NAME TEXT
measured() {
  if [[ -z $2 ]]; then
    row "$1" FAILED "it gave no figure"
  elif $simulated; then
    row "$1" passed "a rehearsal, with no figure"
  else
    row "$1" measured "$2"
  fi
}

# figures PROGRAM: its cases as "name milliseconds share-of-copy parameters".
figures() {
  awk '/^ *"name":/ { name = $2; gsub(/[",]/, "", name); sub(/\/[0-9].*/, "", name); sub(/.*\//, "", name) }
       /"real_time":/ { ms = $2 + 0 } /"% of probe":/ { share = $4 + 0 } /"parameters":/ { count = $2 + 0 }
       /^ *},?$/ && name { printf "%s %.3f %.1f %.0f\n", name, ms, share, count; name = ""; count = 0 }' \
    "$logs/$1.json"
}

# target TEXT CONDITION
target() { echo "; target $1: $(awk "BEGIN { print ($2) ? \"met\" : \"MISSED\" }")"; }

benchmark() {
  loads "$1" && check "$1" "${bundled[@]}" "bin/$1" --benchmark_out="$logs/$1.json" || return
  local name ms share parameters text
  while read -r name ms share parameters; do
    [[ $ms != 0.000 || $name != muon_step ]] || { row "$name" FAILED "it needs cuBLAS" && continue; }
    text="$ms ms$( ((parameters == 0)) || echo " for $parameters parameters"), $share% of a device copy"
    [[ $name != update && $name != reduce_8_sources ]] || text+=$(target 90% "$share >= 90")
    [[ $name != update || $parameters != 1000000000 || $gpus != *H100* ]] || text+=$(target "11 ms" "$ms <= 11")
    measured "$name" "$text"
  done < <(figures "$1")
}

stage_rebuild() {
  local source=${SHARDOPT_SOURCE:-$PWD/source} flags architecture=${gpus##*, }
  mapfile -t flags < <(tr -d ' ' <source/nvcc_flags)
  passes "kernels rebuilt for $architecture" nvcc "${flags[@]}" -arch="$architecture" -lineinfo --no-compress \
    -I"$source/include" -Isource/generated -shared -Xcompiler=-fPIC -cudart=none "$source"/kernels/cuda/*.cu \
    -o "$work/libkernels.so" || finish # The other stages would show the old kernels.
  cp "$work/libkernels.so" lib
}

stage_tests() { cases gpu_tests; }

stage_kernels() { benchmark bench_cuda; }

stage_gpt() {
  loads train_gpt || return
  local size='--width 128 --heads 2 --layers 2 --context 48 --batch 5' name
  local large=(--width 768 --heads 12 --layers 12 --context 512 --batch 16 --steps 100 --lr 6e-4)
  if $simulated; then size='' large=(--width 16 --heads 1 --layers 1 --context 8 --batch 2 --steps 10); fi
  SIZE=$size passes "train_gpt agrees with the CPU" "${bundled[@]}" ./train_gpt_cuda.sh bin/train_gpt agrees
  name="train_gpt, ${large[1]} wide"
  check "$name" "${bundled[@]}" bin/train_gpt --device cuda --ranks 1 --data source/include/shardopt/model.hpp \
    --sample 0 "${large[@]}" &&
    if awk '/^step / { if (!first) first = $4; last = $4 } END { exit !(last + 0 > 0 && last < first) }' "$work/output"; then
      measured "$name" "$(grep '^step ' "$work/output" | tail -n 1), with ${large[*]}"
    else
      row "$name" FAILED "its loss did not fall"
    fi
  SIZE=$size passes "train_gpt at each stage" "${bundled[@]}" ./train_gpt_cuda.sh bin/train_gpt same_losses
  SIZE=$size passes "train_gpt resumes" "${bundled[@]}" ./train_gpt_cuda.sh bin/train_gpt files
}

stage_nccl() {
  cases nccl_tests
  benchmark bench_nccl
  loads nccl_pair || return
  local pair=("${bundled[@]}" GPUSIM_MEETING="$work" NCCL_DEBUG=WARN) library
  passes "2 NCCL ranks, as 2 hosts" "${pair[@]}" bin/nccl_pair
  library=$("${bundled[@]}" ldd bin/nccl_pair | awk '/libnccl/ { print $3 }')
  if grep -q MULTI_RANK_GPU_ENABLE "$library"; then
    passes "2 NCCL ranks, as 1 host" "${pair[@]}" NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_MAX_CTAS=4 bin/nccl_pair
  else
    row "2 NCCL ranks, as 1 host" skipped "it needs NCCL 2.30"
  fi
}

stage_scenarios() { cases scenarios_tests --no-skip '--test-case=*on GPUs*'; }

# Sets `python` to the words that start it with the bundle's package, on the GPUs. Makes a row if it cannot.
find_python() {
  python=(env PYTHONPATH="$PWD/python:$PWD/python/tests/gpu_site" SHARDOPT_TEST_DEVICE=cuda PYTHONDONTWRITEBYTECODE=1)
  local architecture # The last that the wheel has PTX for.
  architecture=$(grep -aohP '^\.target sm_\K\d+' python/shardopt/_native*.so 2>/dev/null | tail -n 1)
  if $simulated; then python+=(GPUSIM_FOLDER="$PWD/gpusim" GPUSIM_MEETING="$work" GPUSIM_ARCH="$architecture"); fi
  python+=(python3)
  check "shardopt and PyTorch on a GPU" "${python[@]}" -c \
    'import os, shardopt, torch; assert shardopt.__path__[0].startswith(os.getcwd()); torch.ones(1).cuda()'
}

stage_python() {
  find_python || return
  local tests=(python/tests/test_{gpu,direct,passes,tensors,precision,optimizers,offload,tensor_parallel}.py)
  local case mode ms mib text their_ms their_mib
  local launched=python/tests/test_unchanged.py::test_the_flags_of_deepspeed_start_a_trainer_that_generates
  $simulated || tests+=(python/tests/test_compile.py) # Inductor's kernels need a GPU.
  local workers=$((($(nproc) + 2) / 2))
  check "Python's tests" "${python[@]}" -m pytest -q --tb=short -p no:cacheprovider --rootdir python/tests \
    -n $((workers < 8 ? workers : 8)) "$launched" "${tests[@]}" &&
    row "Python's tests" passed "$(tail -n 1 "$work/output")"

  check "GPT-2" "${python[@]}" gpt2_on_gpus.py || return
  while read -r case mode ms mib; do
    text="$ms ms and $mib MiB"
    if [[ $case == shardopt* ]]; then
      read -r _ _ their_ms their_mib < <(grep "^fsdp2 $mode " "$work/output")
      text+=$(target "1.15 times FSDP2's speed" "$their_ms / $ms >= 1.15")$(target "less memory" "$mib < $their_mib")
    fi
    measured "GPT-2, $case, $mode" "$text"
  done < <(grep -E '^[a-z0-9]+ (eager|compiled) ' "$work/output")
}

# peer NAME OUR_CASE TARGET SCRIPT ARGUMENT...: on as many parameters as that case of bench_cuda had.
peer() {
  local ours parameters theirs ratio
  read -r _ ours _ parameters < <(figures bench_cuda | grep "^$2 ")
  check "$1" python3 "${@:4}" --device "$device" --parameters "$parameters" || return
  theirs=$(sed -nE 's/^(\{"ms": )?([0-9]+\.[0-9]{1,3})[0-9]*([,}].*)?$/\2/p' "$work/output" | tail -n 1)
  ratio=$(awk "BEGIN { printf \"%.2f\", ${theirs:-0} / $ours }")
  measured "$1" "${theirs:+$theirs ms, and $2 is $ratio times as fast${3:+$(target "$3" "$ratio >= $3")}}"
}

stage_peers() {
  local device=cuda stage
  if $simulated; then device=cpu; fi
  if ! timeout 40 python3 -c "import torch; torch.ones(1, device='$device')" 2>/dev/null; then
    row "PyTorch and DeepSpeed" FAILED "python3 has no PyTorch for $device"
    return
  fi
  [[ -s $logs/bench_cuda.json ]] || { row "PyTorch and DeepSpeed" FAILED "they need the stage kernels" && return; }
  peer "PyTorch's fused AdamW" step 1.5 torch_adamw.py
  peer FSDP2 stage_3_job '' sharded_step.py fsdp2 --ranks 1 --rounds 21
  python3 -c 'import importlib.util as u; assert u.find_spec("deepspeed")' 2>/dev/null ||
    { row DeepSpeed skipped "it is not installed" && return; }
  for stage in 2 3; do
    peer "DeepSpeed, stage $stage" "stage_${stage}_job" '' sharded_step.py "zero$stage" --ranks 1 --rounds 21
  done
}

stage_sanitizer() {
  if $simulated || ! command -v compute-sanitizer >/dev/null; then
    row compute-sanitizer FAILED "it needs a GPU, and to be on PATH"
    return
  fi
  # Some tests provoke errors from the runtime on purpose.
  local sanitizer=("${bundled[@]}" compute-sanitizer --error-exitcode 1 --report-api-errors no) tool
  for tool in memcheck racecheck synccheck; do
    passes "$tool" "${sanitizer[@]}" --tool "$tool" bin/gpu_tests '--test-case=*called on views*,*share one GPU*,*non-finite*'
  done
  loads train_gpt && passes "memcheck of train_gpt" "${sanitizer[@]}" bin/train_gpt --device cuda --ranks 2 \
    --data run --width 36 --heads 2 --layers 1 --context 5 --batch 3 --steps 2 --sample 4
}

finish() {
  echo "Of these rows, ${count[passed]} passed, ${count[measured]} are measurements, ${count[skipped]} were skipped" \
    "and ${count[FAILED]} failed, in $SECONDS s. The logs are in $logs." | tee -a "$logs/report.txt"
  exit $((count[FAILED] > 0))
}

gpus=$(timeout 30 "${bundled[@]}" bin/gpu_probe)
code=$?
echo "$gpus" | tee "$logs/report.txt"
((code == 0)) || exit $code
for stage in "${first[@]}" "${chosen[@]}"; do
  deadline=$((SECONDS + seconds[$stage]))
  # A stage that is run alone has all the time. The simulator's speed shows nothing.
  if ((deadline > all_seconds || ${#chosen[@]} == 1)); then deadline=$all_seconds; fi
  if $simulated; then deadline=$((SECONDS + 1200)); fi
  "stage_$stage"
done
finish
