# shellcheck shell=bash
# Sourced by the other scripts: makes the pinned environment and the build, both outside the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
cache=${ISOGRAD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/isograd}
[[ $cache == /* ]] || cache=$PWD/$cache

say() { printf 'isograd: %s\n' "$*" >&2; }

# die STATUS MESSAGE, with isograd's own statuses: 2 for bad usage, 3 for a broken environment.
die() {
  say "$2"
  exit "$1"
}

short_hash() { sha256sum | cut -c1-12; }

# Prints cpu or cuda.
choose_variant() {
  local driver oldest=525
  case ${ISOGRAD_VARIANT:-auto} in
    cpu | cuda) echo "$ISOGRAD_VARIANT" ;;
    auto)
      # The kernel module answers at once; nvidia-smi can take seconds, but is all that WSL has.
      driver=$(grep -soE '[0-9]{3,}\.[0-9]+' /proc/driver/nvidia/version ||
        nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null || true)
      driver=${driver%%.*}
      if [[ ! $driver =~ ^[0-9]+$ ]]; then
        echo cpu
      elif ((driver >= oldest)); then
        echo cuda
      else
        die 3 "NVIDIA driver $driver cannot run CUDA 12, which needs $oldest or later; update it, or set ISOGRAD_VARIANT=cpu"
      fi
      ;;
    *) die 2 "ISOGRAD_VARIANT=$ISOGRAD_VARIANT is not a variant; use auto, cpu or cuda" ;;
  esac
}

# ensure_env NAME SPEC...: prints the prefix of an environment with the packages in scripts/env/SPEC.txt.
ensure_env() {
  local name=$1 spec packages=() prefix tool
  shift
  for spec; do
    mapfile -t -O "${#packages[@]}" packages < <(grep -v '^#' "$root/scripts/env/$spec.txt")
  done
  prefix=$cache/envs/$name-$(printf '%s\n' "${packages[@]}" | short_hash)
  if [[ ! -e $prefix/.ready ]]; then
    [[ $(uname -sm) == "Linux x86_64" ]] || die 3 "the pinned environments are for x86-64 Linux; build with plain CMake (docs/setup.md)"
    tool=$(type -P micromamba || type -P mamba || type -P conda || echo "${MAMBA_EXE:-${CONDA_EXE:-}}")
    [[ -n $tool ]] || die 3 "found none of micromamba, mamba and conda; install one, or build with plain CMake (docs/setup.md)"
    mkdir -p "$cache/envs" || die 3 "cannot write to $cache; set ISOGRAD_CACHE to a folder of your own"
    (
      flock 9
      [[ ! -e $prefix/.ready ]] || exit 0
      say "creating the $name environment in $prefix"
      rm -rf "$prefix"
      # The override lets a login node, which has no driver, install the CUDA build.
      if ! CONDA_OVERRIDE_CUDA=12.9 MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$cache/mamba} \
        "$tool" create --yes --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}" \
        >"$prefix.log" 2>&1; then
        tail -n 30 "$prefix.log" >&2
        die 3 "could not create the $name environment; the whole output is in $prefix.log"
      fi
      touch "$prefix/.ready"
    ) 9>"$prefix.lock" || exit
  fi
  echo "$prefix"
}

# Sets $prefix and $build, puts the environment on PATH, and configures the build if it is new.
configure() {
  local variant cuda=OFF
  variant=$(choose_variant) || exit
  prefix=$(ensure_env "$variant" base "$variant") || exit
  [[ $variant == cpu ]] || cuda=ON
  work=$cache/builds/$variant-$(echo "$root $prefix" | short_hash)
  build=$work/build
  export PATH=$prefix/bin:$PATH
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  [[ ! -e $work/.configured ]] || return 0
  mkdir -p "$work"
  # Through this link every checkout has the same paths relative to its build.
  ln -sfn "$root" "$work/source"
  if ! flock "$work/lock" env -u CXXFLAGS -u LDFLAGS cmake -S "$work/source" -B "$build" -G Ninja \
    -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CXX_COMPILER="$prefix/bin/x86_64-conda-linux-gnu-g++" \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DCMAKE_COMPILE_WARNING_AS_ERROR=ON \
    -DISOGRAD_CUDA=$cuda -DISOGRAD_TESTS=ON >"$work/configure.log" 2>&1; then
    tail -n 30 "$work/configure.log" >&2
    die 3 "CMake failed; the whole output is in $work/configure.log"
  fi
  touch "$work/.configured"
}

# build TARGET: silent when there is nothing to do.
build() {
  configure
  flock "$work/lock" ninja -C "$build" -j "${ISOGRAD_JOBS:-$(nproc)}" "$1" |
    sed -u -e '/^ninja: \(Entering\|no work\)/d' -e '/Re-checking globbed/d' >&2 || die 3 "the build failed"
}
