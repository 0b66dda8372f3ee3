#!/usr/bin/env bash
# The README's first C++ block must be the quickstart, which is built and run.
set -euo pipefail
cd "$(dirname "$0")/../.."
awk '/^```cpp/ { inside = 1; next } inside && /^```/ { exit } inside' README.md |
  diff - examples/quickstart/quickstart.cpp
