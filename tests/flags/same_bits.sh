#!/usr/bin/env bash
# Usage: same_bits.sh TUNED_PROGRAM COMPILER [FLAG...]
# The headers alone, under the most reckless flags, must give the bits of the tuned kernels.
set -euo pipefail
tuned=$1
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$@" -Ofast -march=native -ffp-contract=fast "$(dirname "$0")/print_bits.cpp" -lfmt -pthread -o "$work/bare"
expected=$("$tuned")
actual=$("$work/bare")
printf 'tuned: %s\nbare:  %s\n' "$expected" "$actual"
[[ $expected == "5 steps, hash "* && $actual == "$expected" ]]
