# shellcheck shell=bash
# Sourced by the other scripts: makes the environments and the build, each only when out of date.
# Progress goes to standard error, so that standard output is waybill's alone.

root=$(cd -P "$(dirname "${BASH_SOURCE[0]}")/.." && pwd) # -P: `scripts` may be reached by a link.
environments=${WAYBILL_ENV_DIR:-$root/.env}
preset=${WAYBILL_PRESET:-release}
build_dir=$root/build/$preset
cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc) # It would report those instead.
jobs=${WAYBILL_JOBS:-$cores}

fail() {
  printf 'waybill: %s\n' "$1" >&2
  exit 1
}

# locked DIRECTORY COMMAND...: scripts that start together take turns, and the later find no work.
locked() {
  mkdir -p "$1"
  (
    flock 9
    "${@:2}" 9>&-
  ) 9>"$1/.lock"
}

find_installer() {
  local name
  for name in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    if type -P "$name"; then return; fi
  done
  fail "set-up needs micromamba, mamba or conda, and none is on PATH. To get micromamba, run
  \"\${SHELL}\" <(curl -L micro.mamba.pm/install.sh)
then open a new shell and try again."
}

# install_environment NAME FILE [PACKAGE...]
install_environment() {
  local prefix=$environments/$1 file=$2 wanted installer packages requirements
  [[ -r $file ]] || fail "$file cannot be read; run this from a whole clone"
  # The three installers agree on package arguments, but not on how they read a file.
  mapfile -t packages < <(sed -n 's/^  - \([^ :]*\)\( *#.*\)\{0,1\}$/\1/p' "$file")
  mapfile -t requirements < <(sed -n 's/^      - \([^ ]*\).*/\1/p' "$file")
  wanted="$prefix ${packages[*]} ${*:3} ${requirements[*]}"
  if [[ -f $prefix/.packages && $(<"$prefix/.packages") == "$wanted" ]]; then return; fi
  installer=$(find_installer)
  echo "waybill: installing the $1 environment in $prefix" >&2
  rm -rf "$prefix"
  "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "${packages[@]}" "${@:3}" >&2
  if ((${#requirements[@]} > 0)); then
    "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore "${requirements[@]}" >&2
  fi
  echo "$wanted" >"$prefix/.packages"
}

installed_nvcc() {
  local path
  for path in "${CUDACXX:-}" "${CUDA_HOME:-}/bin/nvcc" nvcc /usr/local/cuda/bin/nvcc; do
    if type -P "$path"; then return; fi
  done
}

has_nvidia_driver() {
  [[ -e /dev/nvidiactl ]]
}

use_build_environment() {
  local nvcc toolkit=()
  nvcc=$(installed_nvcc)
  # gcc 15 needs nvcc 13. A machine with a driver but no such toolkit gets conda-forge's.
  if [[ -n $nvcc && $("$nvcc" --version) =~ release\ ([0-9]+) ]] && ((BASH_REMATCH[1] < 13)); then
    nvcc=
  fi
  if [[ -n ${WAYBILL_TOOLCHAIN:-} ]]; then # The caller's own conda environment, as it is.
    export WAYBILL_PREFIX=$WAYBILL_TOOLCHAIN WAYBILL_NVCC=$nvcc
    return
  fi
  if has_nvidia_driver; then
    toolkit=(cuda-version=13.0 nccl) # Loaded at run time, from the program's library path.
    if [[ -z $nvcc ]]; then
      toolkit+=(cuda-nvcc cuda-cudart-dev cuda-cudart-static cuda-cccl cuda-driver-dev)
      nvcc=$environments/build/bin/nvcc
    fi
  fi
  locked "$environments" install_environment build "$root/environment.yml" "${toolkit[@]}"
  export WAYBILL_PREFIX=$environments/build WAYBILL_NVCC=$nvcc
}

use_test_environment() {
  locked "$environments" install_environment test "$root/tests/environment.yml"
  export PATH=$environments/test/bin:$PATH
}

# Runs a build tool with the environment's compilers, whatever the caller's shell has set.
with_toolchain() {
  env -u CFLAGS -u CXXFLAGS -u LDFLAGS -u CPATH -u LD_LIBRARY_PATH \
    PATH="$WAYBILL_PREFIX/bin:$PATH" CCACHE_BASEDIR="$root" "$@"
}

# Clang must see the libraries that the build uses, the standard one included.
clang_flags() {
  local target
  target=$(with_toolchain g++ -dumpmachine)
  printf '%s\n' "--gcc-toolchain=$WAYBILL_PREFIX" "--target=$target" \
    "--sysroot=$WAYBILL_PREFIX/$target/sysroot" "-isystem$WAYBILL_PREFIX/include"
}

# The preset `asan` compiles with the linter's Clang, as only Clang has libFuzzer.
use_preset() {
  use_build_environment
  if [[ $preset != asan ]]; then return; fi
  use_test_environment
  WAYBILL_CLANG_FLAGS=$(clang_flags | sed 's/.*/"&"/' | paste -sd ' ')
  export WAYBILL_CLANG_FLAGS
  # That Clang comes without a symbolizer, so reports get their names and lines from binutils.
  local addr2line
  addr2line=$WAYBILL_PREFIX/$(with_toolchain g++ -dumpmachine)/bin/addr2line
  export ASAN_SYMBOLIZER_PATH=${ASAN_SYMBOLIZER_PATH:-$addr2line}
  export UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}
}

run_build() {
  local packages=$WAYBILL_PREFIX/.packages
  [[ -f $packages ]] || packages=$WAYBILL_PREFIX/conda-meta/history
  # Changed packages keep their old file times, so a new environment needs a new configuration.
  if ! cmp -s "$packages" "$build_dir/.configured"; then
    echo "waybill: building in $build_dir; the first time takes some minutes" >&2
    with_toolchain cmake -S "$root" --preset "$preset" --fresh --log-level=NOTICE >&2
    cp "$packages" "$build_dir/.configured"
  fi
  with_toolchain ninja -C "$build_dir" -j "$jobs" "$@" |
    sed -u -e '/^ninja: \(no work to do\|Entering directory\)/d' -e '/Re-checking globbed/d' >&2
}

# build TARGET...
build() {
  use_preset
  locked "$build_dir" run_build "$@"
}

# Builds everything while the test environment installs, which is mostly waiting.
prepare_tests() {
  local installing
  use_preset
  use_test_environment &
  installing=$!
  locked "$build_dir" run_build all
  wait "$installing"
  use_test_environment
}

# Brings the build folder's description up to date, and compiles nothing.
configure() {
  build build.ninja
}

# cached NAME: the value of that variable in CMake's cache.
cached() {
  sed -n "s/^$1:[A-Z]*=//p" "$build_dir/CMakeCache.txt"
}
