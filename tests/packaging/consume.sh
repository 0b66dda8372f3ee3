#!/usr/bin/env bash
# Usage: consume.sh BUILD_FOLDER tarball|deb|subproject|bare|components
# A project outside the checkout gets shardopt in that way, and trains the quickstart.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
build=$(cd "$1" && pwd)
way=$2
work=$(mktemp -d)
exec 3>&1 >"$work/log" 2>&1
trap '(($? == 0)) || { set +x; cat "$work/log"; echo "packaging: $way FAILED"; } >&3; rm -rf "$work"' EXIT
cd "$work"
cp -r "$root/tests/packaging/consumer" "$root/examples/quickstart/quickstart.cpp" .
cp "$root/tests/support/own_rule.hpp" consumer
cp quickstart.cpp consumer
set -x

warnings=(-Wall -Wextra -Wpedantic -Werror)
read -ra eigen < <(pkg-config --cflags eigen3 | sed 's/-I/-isystem/g')
export CUDAARCHS=90-virtual OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
  OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo

[[ -s $build/components.txt ]]
has() { grep -qx "$1" "$build/components.txt"; }
configure() { cmake -S consumer -B out -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "$@"; }
learns() { "$1" | awk -f "$root/tests/packaging/learns.awk"; }
on_simulator() { LD_LIBRARY_PATH=$build/gpusim "$@"; }

# fails_with TEXT COMMAND...
fails_with() {
  if "${@:2}" >refusal 2>&1; then return 1; fi
  tr -s ' \n' ' ' <refusal | grep -F "$1"
}

# hidden PACKAGE...: the flags with which CMake finds none of them.
hidden() { printf -- '-DCMAKE_DISABLE_FIND_PACKAGE_%s=ON\n' "$@"; }

check_subproject() {
  [[ $(ctest --test-dir out -N) == *"Total Tests: 0"* ]]
  grep -x 'CMAKE_BUILD_TYPE:STRING=' out/CMakeCache.txt
  grep -E '"command": "[^ ]+ +-o CMakeFiles/bystander' out/compile_commands.json
  [[ -z $(find out -name shardopt -type f) ]]
}

# With g++, and every component that the build has.
tarball() {
  cpack --config "$build/CPackConfig.cmake" -G TGZ -B made
  mkdir prefix
  tar -xf made/shardopt-*.tar.gz -C prefix --strip-components=1
  rm -r made
  [[ $(prefix/bin/shardopt --version) == "$(PKG_CONFIG_PATH=prefix/lib/pkgconfig pkg-config --modversion shardopt)" ]]
  configure -DCMAKE_PREFIX_PATH="$work/prefix" -DCOMPONENTS="$(paste -sd ';' "$build/components.txt")" \
    -DLibTorch_ROOT="${LIBTORCH:-}"
  cmake --build out -j 1
  learns out/quickstart
  out/use_checkpoint
  out/use_config
  ! has mpi || mpirun --oversubscribe -np 2 out/use_mpi
  ! has nccl || on_simulator out/use_cuda
  ! has libtorch || out/use_libtorch
  if has cuda; then
    configure -DOWN_RULE=CUDA -DCMAKE_CUDA_FLAGS=--no-compress
    cmake --build out -j 1 --target use_own_rule
    on_simulator out/use_own_rule
  fi

  export PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig
  read -ra flags < <(pkg-config --cflags --libs shardopt)
  g++ -std=c++20 "${warnings[@]}" "${eigen[@]}" quickstart.cpp "${flags[@]}" -o from_pc
  learns ./from_pc
  read -ra flags < <(pkg-config --cflags --libs shardopt-checkpoint shardopt-config)
  fails_with built_with_GLIBCXX_DEBUG g++ -std=c++20 -D_GLIBCXX_DEBUG consumer/use_checkpoint.cpp "${flags[@]}"
  g++ -std=c++20 consumer/use_config.cpp "${flags[@]}" -o config_from_pc
  ./config_from_pc
  [[ $(nm -u prefix/lib/libshardopt*.a) != *" _ZN3fmt"* ]] # The trainer may have another version.
  has nccl || return 0
  read -ra flags < <(pkg-config --cflags --libs shardopt-cuda)
  nvcc -std=c++20 -x cu -cudart shared consumer/use_cuda.cpp "${flags[@]}" -o from_nvcc
  on_simulator ./from_nvcc
}

# With clang, on a machine that has neither MPI nor CUDA.
deb() {
  cpack --config "$build/CPackConfig.cmake" -G DEB -B made
  dpkg-deb --field made/shardopt_*.deb Depends | grep 'libfmt-dev, libhwy-dev, .*libc6'
  dpkg-deb --extract made/shardopt_*.deb unpacked
  rm -r made
  mapfile -t flags < <(hidden MPI CUDAToolkit LibTorch)
  CXX=clang++-19 configure -DCMAKE_PREFIX_PATH="$work/unpacked/usr" "${flags[@]}"
  cmake --build out
  learns out/quickstart
  fails_with "built without the component 'absent'" configure -DCOMPONENTS=absent
  ! has mpi || fails_with "shardopt::mpi needs MPI::MPI_CXX, which was not found" configure -DCOMPONENTS=mpi
  ! has cuda || fails_with "shardopt::cuda needs" configure -DCOMPONENTS=cuda
}

# By FetchContent, first with no package but the core's and Eigen. What it then installs lacks the rest.
subproject() {
  configure -DSOURCE_FOLDER="$root"
  check_subproject
  [[ $(ninja -C out -n -v) != *libshardopt_cuda.a* ]]
  rm -r out

  mkdir repository
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null -T - -c | tar -x -C repository
  git -C repository init -q -b main
  git -C repository add .
  git -C repository -c user.name=test -c user.email=test@localhost commit -qm "The working tree"
  mapfile -t flags < <(hidden MPI CUDAToolkit LibTorch doctest benchmark CLI11 nlohmann_json yaml-cpp)
  configure -DGIT_URL="file://$work/repository" -DSHARDOPT_INSTALL=ON "${flags[@]}"
  cmake --build out -j 1
  learns out/quickstart
  check_subproject
  cmake --install out --prefix prefix
  configure -DOWN_RULE=ON
  cmake --build out -j 1 --target use_own_rule
  out/use_own_rule
  configure -DOWN_RULE=OFF
  fails_with "SHARDOPT_NCCL needs CUDA" configure -DSHARDOPT_NCCL=ON
  fails_with "SHARDOPT_CUDA needs nvcc" configure -DSHARDOPT_CUDA=ON
  fails_with "find_package for module MPI called with REQUIRED" configure -DSHARDOPT_NCCL=OFF -DSHARDOPT_CUDA=OFF -DSHARDOPT_MPI=ON

  # The same build, with MPI, and CUDA without NCCL.
  configure -U 'CMAKE_DISABLE_FIND_PACKAGE_*' -DSHARDOPT_{MPI,CUDA}=AUTO -DSHARDOPT_INSTALL=OFF \
    -DCOMPONENTS="$(grep -xE 'cuda|mpi' "$build/components.txt" | paste -sd ';')"
  cmake --build out -j 1
  ! has mpi || mpirun --oversubscribe -np 2 out/use_mpi
  for text in "peer reads work" "need NCCL, and shardopt was built without it"; do
    ! has cuda || fails_with "$text" on_simulator out/use_cuda
  done

  rm -r out
  for component in mpi cuda nccl; do
    fails_with "built without the component '$component'. It has: shardopt, eigen" \
      configure -DCMAKE_PREFIX_PATH="$work/prefix" -DCOMPONENTS=$component
  done
}

# A second file exposes a missing `inline`. The test flags.same_bits compiles the headers with g++.
bare() {
  echo '#include <shardopt/shardopt.hpp>' >second.cpp
  clang++-19 -std=c++20 "${warnings[@]}" -I "$root/include" "${eigen[@]}" quickstart.cpp second.cpp -lfmt
  learns ./a.out
}

# The components from their headers, over the linked core and kernels, as with pkg-config's `shardopt`.
# They are one program here, which compiles their shared headers once.
components() {
  local names=(checkpoint config) libraries=("$build/src/libshardopt.a" -lhwy -lfmt -lyaml-cpp) flags=() name
  if has mpi; then
    names+=(mpi)
    # The value says that the library is for another MPI, which must bring in the headers too.
    read -ra flags < <(pkg-config --cflags --libs mpi-c | sed 's/-I/-isystem/g')
    flags+=(-DOMPI_SKIP_MPICXX -DSHARDOPT_COMPILED_MPI=2)
  fi
  if has nccl; then
    names+=(cuda)
    local cuda
    cuda=$(dirname "$(realpath "$(command -v nvcc)")")/..
    flags+=(-DSHARDOPT_WITH_NCCL -isystem "$cuda/include" -L "$cuda/lib64")
    libraries=("$build/kernels/cuda/libshardopt_cuda.a" "${libraries[@]}" -lcudart -lnccl)
  fi
  for name in "${names[@]}"; do
    echo "#include <shardopt/$name.hpp>" >>second.cpp
    sed "s/int main()/static int use_$name()/" "consumer/use_$name.cpp" >>all.cpp
  done
  echo "int main() { return 0 $(printf '+ use_%s() ' "${names[@]}"); }" >>all.cpp
  clang++-19 -std=c++20 "${warnings[@]}" -DSHARDOPT_COMPILED -I "$root/include" -I consumer all.cpp second.cpp \
    "${libraries[@]}" "${flags[@]}"
  if has mpi; then on_simulator mpirun -np 1 ./a.out; else on_simulator ./a.out; fi
}

case $way in
  tarball) tarball ;;
  deb) deb ;;
  subproject) subproject ;;
  bare) bare ;;
  components) components ;;
  *) false ;;
esac
echo "packaging: $way passed" >&3
