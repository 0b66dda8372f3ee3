#!/usr/bin/env bash
# Usage, as root: fresh_debian.sh [SUITE]
# Runs the README's two commands on the last commit in a minimal Debian, to find undeclared dependencies.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tools/packages.sh
need_packages debootstrap

mkdir -p build
system=$(mktemp -d "$PWD/build/debian.XXXXXX")
trap 'rm -rf --one-file-system "$system"' EXIT
chmod 755 "$system"
debootstrap --variant=minbase "${1:-bookworm}" "$system" >/dev/null
cp /etc/hosts "$system/etc"
mkdir "$system/shardopt"
git archive HEAD | tar -x -C "$system/shardopt"

# The mounts end with their namespace.
# shellcheck disable=SC2016
unshare --mount sh -ec '
  mount -t proc proc "$0/proc"
  mount -t sysfs -o ro sysfs "$0/sys"
  mount -t tmpfs tmpfs "$0/dev/shm"
  exec chroot "$0" env -i HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin \
    sh -ec "cd /shardopt && tools/run demo && tools/run test"
' "$system"
echo "fresh Debian: both commands passed"
