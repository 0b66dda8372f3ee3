#!/usr/bin/env bash
# Usage: installed.sh BUILD_FOLDER WITH_CUDA
# Installs, moves the installation, and trains the quickstart from a project outside the tree.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$1" --prefix "$work/first" >/dev/null
mv "$work/first" "$work/moved"
configure() {
  cmake -S "$here/consumer" -B "$work/build" -G Ninja -DCMAKE_PREFIX_PATH="$work/moved" \
    -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON \
    -DQUICKSTART="$here/../../examples/quickstart/quickstart.cpp" "$@"
}

if configure -DEXTRA_COMPONENT=absent >"$work/log" 2>&1; then
  echo "asking for an absent component did not fail"
  exit 1
fi
grep "without the component 'absent'" "$work/log"

[[ ! -e $1/bin/shardopt ]] || "$work/moved/bin/shardopt" --version
configure "-DEXTRA_COMPONENT=checkpoint;config"
cmake --build "$work/build"
"$work/build/quickstart" | tee "$work/log"
awk 'NR == 1 { first = $NF } END { exit !(NR == 6 && $NF < first / 20) }' "$work/log"

if [[ $2 == TRUE ]]; then
  configure -DEXTRA_COMPONENT=cuda -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=OFF
  cmake --build "$work/build" --target gpu_probe
  LD_LIBRARY_PATH=$1/gpusim "$work/build/gpu_probe"
fi
