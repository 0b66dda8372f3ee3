#!/usr/bin/env bash
# Usage: run.sh BUILD_FOLDER READER SECONDS SEED
# A seed of 0 is a random one.
set -euo pipefail
tests=$(dirname "$0")/..
corpus=$1/corpus/$2
mkdir -p "$corpus"
case $2 in
  safetensors) seeds=("$tests/fixtures/pretrained") ;;
  manifest) seeds=("$tests"/fixtures/format-*) ;;
  *) seeds=("$tests/fuzz/seeds/$2") ;;
esac
if FUZZ_READER=$2 "$1/bin/fuzz_readers" -max_total_time="$3" -seed="$4" -max_len=4096 -timeout=10 \
  -artifact_prefix="$1/$2-" "$corpus" "${seeds[@]}" >"$1/$2.log" 2>&1; then
  echo "$2: $(tail -n 1 "$1/$2.log")"
else
  tail -n 40 "$1/$2.log"
  exit 1
fi
