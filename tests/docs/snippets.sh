#!/usr/bin/env bash
# Every C++ block of the docs must stand in a file that a test runs, comments and spacing aside. The
# README's first must be the whole quickstart.
set -euo pipefail
cd "$(dirname "$0")/../.."

awk '/^```cpp/ { inside = 1; next } inside && /^```/ { exit } inside' README.md |
  diff - examples/quickstart/quickstart.cpp

awk '
  function code(line) { sub(/\/\/.*/, "", line); gsub(/[ \t]/, "", line); return line }
  FILENAME !~ /\.md$/ { compiled = compiled code($0); next }
  /^```cpp/ { start = FNR; block = ""; next }
  start && /^```/ {
    ++blocks
    if (!index(compiled, block)) { print FILENAME ":" start ": this block is in no tested file"; ++lost }
    start = 0
  }
  start { block = block code($0) }
  END { print blocks " blocks"; exit lost || !blocks }
' tests/docs/*.cpp tests/checkpoint/own_rule_test.cpp tests/libtorch/training_test.cpp \
  examples/{quickstart,tensor_parallel}/*.cpp README.md docs/*.md
