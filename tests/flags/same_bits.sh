#!/usr/bin/env bash
# Usage: same_bits.sh TUNED_PROGRAM RECKLESS_PROGRAM COMPILER [FLAG...]
# Under the most reckless flags, with the library or with the headers alone, the bits must be the same.
set -euo pipefail
tuned=$1
reckless=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$@" -Ofast -march=native -ffp-contract=fast "$(dirname "$0")/print_bits.cpp" -lfmt -pthread -o "$work/bare"
expected=$("$tuned")
actual=$("$work/bare")
printf 'tuned: %s\nbare:  %s\n' "$expected" "$actual"
[[ $expected == "5 steps, hash "* && $actual == "$expected" && $("$reckless") == "$expected" ]]
