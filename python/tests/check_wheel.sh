#!/usr/bin/env bash
# Usage: check_wheel.sh PACKAGE_FOLDER
# The installed package may load its own libraries and the C and C++ runtimes, and nothing else.
# With CUDA, it must also be able to call NCCL.
set -euo pipefail
ldd "$1"/_native*.so "$1"/shardopt | awk -v own="$(realpath "$1")/" '
  $2 == "=>" && index($3, own) != 1 && $1 !~ /^lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so/ { print "the wheel lacks " $1; bad = 1 }
  END { exit bad || NR == 0 }'
! grep -aq cudaMalloc "$1"/_native*.so || grep -aq ncclCommInitRankConfig "$1"/_native*.so
