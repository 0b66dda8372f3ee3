#!/usr/bin/env bash
# Fails on an include that points up or sideways between the folders of detail/, also by way of a
# public header, and on a header in no known folder. It first shows that it finds planted ones.
set -euo pipefail
cd "$(dirname "$0")/../../include"

# From the lowest to the highest. Folders that are joined by a comma do not know each other.
layers='base io ops layout device device/cpu,device/cuda comm comm/threads,comm/processes,comm/nccl comm/mpi state engine checkpoint,config,libtorch'

# shellcheck disable=SC2016 # The dollars are awk's.
check() {
  find shardopt -name '*.hpp' -print0 | xargs -0 awk -v layers="$layers" '
    function folder(file) {
      if (!sub(/^shardopt\/detail\//, "", file)) return "public"
      return sub(/\/[^\/]*$/, "", file) ? file : "detail"
    }
    function follow(start, file, by,    count, targets, i, to) {
      count = split(includes[file], targets, " ")
      for (i = 1; i <= count; ++i) {
        if (seen[start, targets[i]]++) continue
        to = folder(targets[i])
        if (to == "public") {
          follow(start, targets[i], " by way of " targets[i])
        } else if (to != folder(start) && height[to] >= height[folder(start)]) {
          print start " includes " targets[i] by
          failed = 1
        }
      }
    }
    BEGIN {
      for (level = split(layers, levels, " "); level > 0; --level)
        for (i = split(levels[level], names, ","); i > 0; --i) height[names[i]] = level
    }
    FNR == 1 { includes[FILENAME] = "" }
    match($0, /^#include ["<]shardopt\/[^">]*/) { includes[FILENAME] = includes[FILENAME] " " substr($0, 11, RLENGTH - 10) }
    END {
      for (file in includes) {
        if (folder(file) == "public") continue
        if (!height[folder(file)]) { print file " is in no layer"; failed = 1 } else follow(file, file, "")
      }
      exit failed
    }'
}

# finds FILE INCLUDE TEXT
finds() (
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cp -r shardopt "$work" && cd "$work"
  echo "#include \"shardopt/$2\"" >>"shardopt/detail/$1"
  if check >found; then exit 1; fi
  grep -qF "$3" found
)

finds ops/jobs.hpp detail/layout/layout.hpp 'jobs.hpp includes shardopt/detail/layout/layout.hpp'
finds comm/processes/tree.hpp detail/comm/threads/thread_transport.hpp 'tree.hpp includes'
finds layout/layout.hpp group.hpp 'by way of shardopt/group.hpp'
finds loose.hpp error.hpp 'loose.hpp is in no layer'
check
echo "layers: clean"
