#!/usr/bin/env bash
# The bundle's `run`: tests, compute-sanitizer and benchmarks on this machine's GPU, then a table.
# It needs only an NVIDIA driver. With --simulator it rehearses all that, and measures nothing.
set -uo pipefail
cd "$(dirname "$0")" || exit
logs=${OUT:-$PWD/logs}
mkdir -p "$logs"
rows=()
status=0
row() { rows+=("$(printf '%-34s %s' "$1" "$2")"); }

libraries=$PWD/lib
simulated=false
if [[ ${1:-} == --simulator ]]; then
  simulated=true
  libraries=$PWD/gpusim:$libraries
  export SHARDOPT_BENCH_SMALL=1
fi
# PyTorch's wheels bring an NCCL, where the system has none.
wheel_nccl=$(python3 -c 'import nvidia.nccl as n; print(list(n.__path__)[0] + "/lib")' 2>/dev/null)
libraries=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}${wheel_nccl:+:$wheel_nccl}
bundled() { LD_LIBRARY_PATH=$libraries "$@"; }

# check NAME COMMAND...: runs it into a log, and makes a row if it fails.
check() {
  echo "running $1" >&2
  bundled "${@:2}" >"$logs/$1.log" 2>&1 && return
  row "$1" "FAILED: see $logs/$1.log"
  status=1
  return 1
}
check_passes() { check "$@" && row "$1" passed; }

# figures PROGRAM: its cases as "name milliseconds share-of-copy parameters".
figures() {
  awk '/^ *"name":/ { name = $2; gsub(/[",]/, "", name); sub(/\/[0-9].*/, "", name); sub(/.*\//, "", name) }
       /"real_time":/ { ms = $2 + 0 } /"% of probe":/ { share = $4 + 0 } /"parameters":/ { count = $2 + 0 }
       /^ *},?$/ && name { printf "%s %.3f %.0f %.0f\n", name, ms, share, count; name = ""; count = 0 }' \
    "$logs/$1.json"
}

benchmark() {
  check "$1" "bin/$1" --benchmark_out="$logs/$1.json" || return
  local name ms share count
  while read -r name ms share count; do
    if $simulated; then
      row "$name" "right answer"
    else
      row "$name" "$ms ms, $share% of a device copy$( ((count == 0)) || echo ", $count parameters")"
    fi
  done < <(figures "$1")
}

sanitize() {
  if $simulated || ! command -v compute-sanitizer >/dev/null; then
    row compute-sanitizer "skipped: it needs a GPU, and to be on PATH"
    return
  fi
  for tool in memcheck racecheck synccheck; do
    # Some tests provoke errors from the runtime on purpose.
    check_passes "$tool" compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
      bin/gpu_tests '--test-case=*called on views*,*share one GPU*,*non-finite*'
  done
}

compare_with_pytorch() {
  if $simulated || ! python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
    row "PyTorch's fused AdamW" "skipped: it needs a GPU, and PyTorch for CUDA"
  elif check pytorch env LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-}" python3 torch_adamw.py; then
    row "PyTorch's fused AdamW" "$(figures bench_cuda | awk -v peer="$(tail -n 1 "$logs/pytorch.log")" \
      '$1 == "step" { printf "%s ms, which is %.2f times step", peer, peer / $2 }')"
  fi
}

gpus=$(bundled bin/gpu_probe) || {
  code=$?
  echo "$gpus"
  exit $code
}
check_passes gpu_tests bin/gpu_tests
sanitize
benchmark bench_cuda
compare_with_pytorch
if [[ -x bin/nccl_tests ]] && ! bundled ldd bin/nccl_tests | grep -q 'not found'; then
  check_passes nccl_tests bin/nccl_tests
  benchmark bench_nccl
else
  row NCCL "skipped: libnccl.so.2 was not found"
fi

printf '\n%s\n' "$gpus"
printf '%s\n' "${rows[@]}"
exit $status
