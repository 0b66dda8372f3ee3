# shellcheck shell=bash
# Sourced by tools/run and tools/lint.

# Installs those of the given Debian packages that are missing, saying so first.
# On other systems it lists them, and carries on in case their equivalents are there.
need_packages() {
  if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. Make sure you have the equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  echo "Installing with apt-get: ${missing[*]}"
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "That needs root, and there is no sudo. Install them as root, and run this again." >&2
      return 1
    fi
    as_root=(sudo)
  fi
  {
    flock 9 # apt refuses to run twice at once, and two of our commands may.
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "${missing[@]}"
  } 9<tools/packages.sh
}

# Makes build/venv-NAME with the given PyPI packages, and puts it first on PATH.
need_python_packages() {
  local folder=$PWD/build/venv-$1
  shift
  if [[ $(cat "$folder/installed" 2>/dev/null) != "$*" ]]; then
    need_packages python3-venv
    echo "Installing with pip, into $folder: $*"
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --no-compile --disable-pip-version-check "$@"
    echo "$*" >"$folder/installed"
  fi
  PATH=$folder/bin:$PATH
  # pip compiled nothing, so Python must keep what it compiles, or each import takes seconds more.
  unset PYTHONDONTWRITEBYTECODE
  export PYTHONPYCACHEPREFIX=$PWD/build/pycache
}

# need_conda_package FOLDER PACKAGE FILE
# Installs the package from conda-forge into the folder, unless the folder has that file.
need_conda_package() {
  [[ ! -e $1/$3 ]] || return 0
  local conda
  if [[ -e $1 ]]; then
    echo "$1 has no $3. Remove the folder, and run this again." >&2
    return 1
  fi
  for conda in micromamba mamba conda; do
    command -v $conda >/dev/null || continue
    echo "Installing with $conda, into $1: $2"
    $conda create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "$2"
    return
  done
  echo "Installing $2 needs micromamba, mamba or conda on PATH." >&2
  return 1
}
