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

conda_tool() { type -P micromamba || type -P mamba || type -P conda || echo "${MAMBA_EXE:-${CONDA_EXE:-}}"; }

# create_with_conda PREFIX PACKAGE...
create_with_conda() {
  # The override lets a login node, which has no driver, install the CUDA build.
  CONDA_OVERRIDE_CUDA=12.9 MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$cache/mamba} \
    "$(conda_tool)" create --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# create_with_pip PREFIX PACKAGE...
create_with_pip() { python3 -m venv "$1" && "$1/bin/python" -m pip install --no-input "${@:2}"; }

# ensure_env NAME SPEC...: prints the prefix of an environment with the packages in scripts/env/SPEC.txt. The one
# named pypi is a virtual environment, and all others are conda's.
ensure_env() {
  local name=$1 spec packages=() prefix create=create_with_conda
  shift
  for spec; do
    mapfile -t -O "${#packages[@]}" packages < <(grep -v '^#' "$root/scripts/env/$spec.txt")
  done
  prefix=$cache/envs/$name-$(printf '%s\n' "${packages[@]}" | short_hash)
  if [[ ! -e $prefix/.ready ]]; then
    if [[ $name == pypi ]]; then
      create=create_with_pip
      require_system_packages
    else
      [[ $(uname -sm) == "Linux x86_64" ]] || die 3 "the conda environments are for x86-64 Linux; set ISOGRAD_SOURCE=pypi"
      [[ -n $(conda_tool) ]] || die 3 "the $name environment needs one of micromamba, mamba and conda"
    fi
    mkdir -p "$cache/envs" || die 3 "cannot write to $cache; set ISOGRAD_CACHE to a folder of your own"
    (
      flock 9
      [[ ! -e $prefix/.ready ]] || exit 0
      say "creating the $name environment in $prefix"
      rm -rf "$prefix"
      if ! "$create" "$prefix" "${packages[@]}" >"$prefix.log" 2>&1; then
        tail -n 30 "$prefix.log" >&2
        die 3 "could not create the $name environment; the whole output is in $prefix.log"
      fi
      touch "$prefix/.ready"
    ) 9>"$prefix.lock" || exit
  fi
  echo "$prefix"
}

# Before gigabytes are downloaded. CMake checks again, with versions.
require_system_packages() {
  local missing=() compiler=${CXX:-c++} pair
  python3 -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || missing+=(python3-venv)
  type -P "$compiler" >/dev/null || missing+=(g++)
  type -P mpicxx >/dev/null || missing+=(libopenmpi-dev)
  for pair in nlohmann/json.hpp:nlohmann-json3-dev CLI/CLI.hpp:libcli11-dev fmt/format.h:libfmt-dev \
    zlib.h:zlib1g-dev; do
    [[ -n ${CMAKE_PREFIX_PATH:-} || -e /usr/include/${pair%:*} ]] ||
      "$compiler" -M -x c++ -include "${pair%:*}" /dev/null >/dev/null 2>&1 || missing+=("${pair#*:}")
  done
  ((${#missing[@]} == 0)) ||
    die 3 "without conda, isograd needs Python 3.10 or later and these system packages, by Debian's names: ${missing[*]}
Install them or load their modules. Or install micromamba, which needs no root, and brings them all."
}

# Prints conda or pypi. Environments that exist serve even where no conda tool is on PATH, as in a cron job.
choose_source() {
  case ${ISOGRAD_SOURCE:-auto} in
    conda | pypi) echo "$ISOGRAD_SOURCE" ;;
    auto)
      if [[ -n $(conda_tool) && $(uname -m) == x86_64 ]] || compgen -G "$cache/envs/$1-*/.ready" >/dev/null; then
        echo conda
      else
        echo pypi
      fi
      ;;
    *) die 2 "ISOGRAD_SOURCE=$ISOGRAD_SOURCE is not a source of packages; use auto, conda or pypi" ;;
  esac
}

# Sets $prefix and $build, puts the environment on PATH, and configures the build if it is new.
configure() {
  local variant source mpi cuda=OFF options=()
  variant=$(choose_variant) || exit
  source=$(choose_source "$variant") || exit
  [[ $variant == cpu ]] || cuda=ON
  if [[ $source == conda ]]; then
    prefix=$(ensure_env "$variant" base "$variant") || exit
    options=(-DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CXX_COMPILER="$prefix/bin/x86_64-conda-linux-gnu-g++"
      -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DISOGRAD_TESTS=ON)
  else
    prefix=$(ensure_env pypi pypi) || exit
    options=(-DPython3_EXECUTABLE="$prefix/bin/python" -DISOGRAD_TORCH_OF_PYTHON=ON)
  fi
  case ${ISOGRAD_MPI:-openmpi} in
    openmpi) ;;
    mpich)
      mpi=$(ensure_env mpich mpich) || exit
      # With no wrapper to ask, CMake would ask pkg-config, and get the system's MPI.
      options+=(-DMPI_CXX_HEADER_DIR="$mpi/include" -DMPI_CXX_LIB_NAMES=mpi -DMPI_mpi_LIBRARY="$mpi/lib/libmpi.so"
        -DMPI_SKIP_COMPILER_WRAPPER=ON -DCMAKE_DISABLE_FIND_PACKAGE_PkgConfig=ON -DMPIEXEC_EXECUTABLE="$mpi/bin/mpiexec")
      ;;
    *) die 2 "ISOGRAD_MPI=$ISOGRAD_MPI is not an MPI of the scripts; use openmpi or mpich" ;;
  esac
  work=$cache/builds/$variant-$(echo "$root $prefix${mpi:-}" | short_hash)
  build=$work/build
  export PATH=$prefix/bin:$PATH
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 CCACHE_PCH_EXTSUM=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  [[ ! -e $work/.configured ]] || return 0
  mkdir -p "$work"
  # Through this link every checkout has the same paths relative to its build.
  ln -sfn "$root" "$work/source"
  run_cmake -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DISOGRAD_CUDA=$cuda "${options[@]}"
  touch "$work/.configured"
}

run_cmake() {
  flock "$work/lock" env -u CXXFLAGS -u LDFLAGS cmake -S "$work/source" -B "$build" "$@" >"$work/configure.log" 2>&1 && return
  tail -n 30 "$work/configure.log" >&2
  die 3 "CMake failed; the whole output is in $work/configure.log"
}

# A conda environment has what the tests need from the start. A virtual one gets it only now.
enable_tests() {
  configure
  [[ -e $prefix/pyvenv.cfg && ! -e $work/.tests ]] || return 0
  python -m pip install --quiet --no-input --requirement "$root/scripts/env/pypi-tests.txt" >&2 ||
    die 3 "could not install what the tests need"
  run_cmake -DISOGRAD_TESTS=ON
  touch "$work/.tests"
}

# framework_packages NAME: those of scripts/env/NAME.txt. NAME may also list them, as in deepspeed==0.19.2,numpy.
framework_packages() {
  if [[ $1 == *==* ]]; then tr , '\n' <<<"$1"; else cat "$root/scripts/env/$1.txt"; fi
}

# framework_env NAME: prints where they go. Call configure first.
framework_env() { echo "$cache/envs/${1%%==*}-$(cat <(framework_packages "$1") <(echo "$prefix") | short_hash)"; }

# ensure_framework NAME: prints a virtual environment with those packages, which sees all of $prefix's too.
ensure_framework() {
  local venv site='import sysconfig; print(sysconfig.get_path("purelib"))'
  venv=$(framework_env "$1")
  (
    flock 9
    [[ ! -e $venv/.ready ]] || exit 0
    say "installing $1 in $venv"
    # --system-site-packages would not see a $prefix that is a virtual environment itself.
    if ! { "$prefix/bin/python" -m venv --clear "$venv" &&
      echo "import site; site.addsitedir('$("$prefix/bin/python" -c "$site")')" >"$("$venv/bin/python" -c "$site")/isograd.pth" &&
      framework_packages "$1" >"$venv/requirements.txt" &&
      "$venv/bin/pip" install --no-input --no-build-isolation --requirement "$venv/requirements.txt"; } >"$venv.log" 2>&1; then
      tail -n 30 "$venv.log" >&2
      die 3 "could not install $1; the whole output is in $venv.log"
    fi
    # $prefix's own torchrun would start the ranks with $prefix's Python.
    printf '#!%s\nfrom torch.distributed.run import main\nmain()\n' "$venv/bin/python" >"$venv/bin/torchrun"
    chmod +x "$venv/bin/torchrun"
    touch "$venv/.ready"
  ) 9>"$venv.lock" || exit
  echo "$venv"
}

# build TARGET: silent when there is nothing to do.
build() {
  configure
  flock "$work/lock" ninja -C "$build" -j "${ISOGRAD_JOBS:-$(nproc)}" "$1" |
    sed -u -e '/^ninja: \(Entering\|no work\)/d' -e '/Re-checking globbed/d' >&2 || die 3 "the build failed"
}
