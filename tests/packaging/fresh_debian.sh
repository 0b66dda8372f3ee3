#!/usr/bin/env bash
# Usage, as root: fresh_debian.sh [SUITE [readme|deb|pip...]]
# Follows the docs on the last commit in a minimal Debian, to find undeclared dependencies.
# shellcheck disable=SC2016
set -euo pipefail
cd "$(dirname "$0")/../.."
source tools/packages.sh
need_packages debootstrap git ca-certificates
parts=("${@:2}")
((${#parts[@]} > 0)) || parts=(readme deb pip)

mkdir -p build
work=$(mktemp -d "$PWD/build/debian.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
debootstrap --variant=minbase "${1:-bookworm}" "$work/minimal" >/dev/null
cp /etc/hosts /etc/ssl/certs/ca-certificates.crt "$work/minimal/etc"
git clone --quiet . "$work/minimal/shardopt"
mkdir "$work/kept" "$work/minimal/kept"

# Runs the commands in the checkout of a new copy of that system. Only the folder /kept outlasts it.
in_fresh_system() {
  cp -a "$work/minimal" "$work/system"
  # The mounts end with their namespace.
  unshare --mount sh -ec '
    mount -t proc proc "$0/system/proc"
    mount -t sysfs -o ro sysfs "$0/system/sys"
    mount -t tmpfs tmpfs "$0/system/dev/shm"
    mount --bind "$0/kept" "$0/system/kept"
    exec chroot "$0/system" env -i HOME=/root PATH=/kept/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin \
      DEBIAN_FRONTEND=noninteractive PIP_CERT=/etc/ca-certificates.crt \
      bash -o pipefail -ec "cd /shardopt; $1"
  ' "$work" "$1"
  rm -rf --one-file-system "$work/system"
}

learns='awk -f tests/packaging/learns.awk'
install='apt-get update -qq; apt-get install -y -qq'
train="torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/python/quickstart.py | $learns"

for part in "${parts[@]}"; do
  case $part in
    readme)
      in_fresh_system 'tools/run demo; tools/run test; tools/run packaging'
      ;;
    deb)
      in_fresh_system 'tools/run package; cp build/package/*.deb /kept'
      in_fresh_system "$install /kept/*.deb g++ cmake make libeigen3-dev
        shardopt plan tests/shapes/gpt2-small.tsv --ranks 8
        cp examples/quickstart/quickstart.cpp tests/packaging/consumer
        cmake -S tests/packaging/consumer -B out '-DCOMPONENTS=checkpoint;config'
        cmake --build out -j $(nproc)
        out/use_checkpoint; out/use_config; out/quickstart | $learns"
      ;;
    pip)
      in_fresh_system "$install git python3-venv $(sed -n 's/^sudo apt install //p' docs/python.md)
        python3 -m venv /kept/venv
        pip install --quiet git+file:///shardopt
        $train
        pip uninstall --yes shardopt
        pip wheel --quiet --no-deps --wheel-dir /kept ."
      in_fresh_system "$install python3-venv; pip install --quiet /kept/*.whl; $train"
      ;;
    *) echo "There is no part '$part'. The parts are readme, deb and pip." >&2 && exit 2 ;;
  esac
  echo "fresh Debian: $part passed"
done
