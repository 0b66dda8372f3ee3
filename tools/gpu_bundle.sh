#!/usr/bin/env bash
# Usage: gpu_bundle.sh BUILD_FOLDER BUNDLE_FOLDER
# Gathers the GPU programs with all that they load, but for the C and C++ runtimes, the driver and NCCL.
set -euo pipefail
build=$1
bundle=$2
root=$(dirname "$0")/..

if [[ ! -x $build/bin/gpu_tests ]]; then
  echo "There are no GPU programs in $build. Put nvcc 12 or later on PATH." >&2
  exit 1
fi
rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib,gpusim}
for program in gpu_probe gpu_tests bench_cuda nccl_tests bench_nccl; do
  [[ ! -x $build/bin/$program ]] || install -s "$build/bin/$program" "$bundle/bin"
done
ldd "$bundle"/bin/* | awk '/lib(fmt|hwy|benchmark|cudart)\./ { print $3 }' | sort -u | xargs cp -L -t "$bundle/lib"
cp -L "$build"/gpusim/*.so.* "$bundle/gpusim"
cp "$root/bench/peers/torch_adamw.py" "$bundle"
cp "$root/tools/gpu_report.sh" "$bundle/run"

megabytes=$(du -sm "$bundle" | cut -f 1)
echo "$bundle: $megabytes MB"
((megabytes < 50))
