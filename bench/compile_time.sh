#!/usr/bin/env bash
# Usage: compile_time.sh [COMPILER]
# How long the quickstart takes to compile, as the median of three, and the size of its code.
set -euo pipefail
cd "$(dirname "$0")/.."
compiler=${1:-g++}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
TIMEFORMAT=%1R

compile() {
  "$compiler" -std=c++20 -I include -isystem /usr/include/eigen3 "$@" -c examples/quickstart/quickstart.cpp \
    -o "$work/quickstart.o"
}

for way in "library -DSHARDOPT_COMPILED" "headers -USHARDOPT_COMPILED"; do
  for level in -O0 -O3; do
    seconds=$(for _ in 1 2 3; do time compile "${way#* }" $level; done 2>&1 | sort -n | sed -n 2p)
    echo "${way% *} $level: $seconds s, $(size "$work/quickstart.o" | awk 'NR == 2 { print int($1 / 1024) }') KiB"
  done
done
