#!/usr/bin/env bash
# Usage: gpu_bundle.sh BUILD_FOLDER BUNDLE_FOLDER [WHEEL]
# Gathers the GPU programs with all that they load, but for the C and C++ runtimes, the driver, cuBLAS
# and NCCL. They are linked anew, with shardopt's kernels in a library that `run` can rebuild.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
bundle=$(realpath -m "$2")
wheel=${3:+$(realpath "$3")}
cd "$1"

cached() { sed -n "s/^$1:[A-Z]*=//p" CMakeCache.txt; }
ninja() { "$(cached CMAKE_MAKE_PROGRAM)" "$@"; } # Another version would discard the build's log.
# The last command that Ninja runs for a target.
command_of() { ninja -t commands "$1" | tail -n 1; }

rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib,gpusim,source/kernels,source/generated}
mapfile -t kernels < <(command_of shardopt_cuda | grep -oE '[^ ]+\.cu\.o')
"$(cached CMAKE_CXX_COMPILER)" -shared -s "${kernels[@]}" -o "$bundle/lib/libkernels.so" -Wl,-soname,libkernels.so
# shellcheck disable=SC2016 # For eval.
with_kernels='-Wl,--push-state,--no-as-needed "$bundle/lib/libkernels.so" -Wl,--pop-state'
for program in gpu_probe gpu_tests scenarios_tests bench_cuda nccl_tests nccl_pair bench_nccl train_gpt; do
  [[ -x bin/$program ]] || continue
  # Ahead of the static libraries, it leaves no symbol to take from their copy of the kernels.
  link=$(command_of $program)
  eval "${link/ -o bin\/$program / -o \"\$bundle/bin/$program\" -s $with_kernels }"
  if grep -aq '\.entry _ZN8shardopt.*\(Adam\|reduce_kernel\)' "$bundle/bin/$program"; then
    echo "$program has its own copy of the kernels, which --rebuild would not replace." >&2
    exit 1
  fi
done
ldd "$bundle"/bin/* | awk '$3 ~ /^\// { print $3 }' | sort -u |
  grep -vE '/lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|cuda|cublas|cublasLt|nccl)\.so' | xargs cp -L -t "$bundle/lib"
cp -L gpusim/*.so.* "$bundle/gpusim"

cp -r "$root/include" "$bundle/source"
cp -r "$root/kernels/cuda" "$bundle/source/kernels"
fmt=$(ninja -t deps "${kernels[@]}" | grep -m 1 -oE '[^ ]+/fmt/' || true)
cp -rL rules/* ${fmt:+"$fmt"} "$bundle/source/generated"
command_of "${kernels[0]}" | grep -oE ' -(D|O|std=|-ftz|-prec|-fmad|-expt)[^ ]*' >"$bundle/source/nvcc_flags"

cp "$root"/bench/peers/{torch_adamw,sharded_step,gpt2_on_gpus}.py "$root/tests/examples/train_gpt_cuda.sh" "$bundle"
if [[ -n $wheel ]]; then
  python3 -m zipfile --extract "$wheel" "$bundle/python"
  tar -C "$root" --exclude=__pycache__ --exclude=.hypothesis -c python/tests | tar -C "$bundle" -x
fi
cp "$root/tools/gpu_report.sh" "$bundle/run"

megabytes=$(du -sm "$bundle" | cut -f 1)
echo "$bundle: $megabytes MB"
((megabytes < 60))
