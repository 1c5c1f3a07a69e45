# shellcheck shell=bash
# Sourced by scripts/bundle: finds whose code a bundle holds, and copies their licences from what is
# installed.

# These are compiled into the program, so no file in lib/ stands for them.
header_libraries=(cli11 cutlass indicators libboost-headers nlohmann_json)
cuda_libraries=('cuda-cudart-static_*' 'cuda-cccl_*')

# recorded RECORD KEY: a string of a package's record in conda-meta.
recorded() {
  sed -n "s/^ *\"$2\": \"\(.*\)\",\{0,1\}$/\1/p" "$1" | head -n 1
}

# records_of NAME...
records_of() {
  local name
  for name in "$@"; do
    find "$WAYBILL_PREFIX/conda-meta" -name "$name-[0-9]*.json"
  done
}

# Most packages leave their texts in the installer's cache, which may have been emptied since.
cached_texts() {
  echo "$(recorded "$1" extracted_package_dir)/info/licenses"
}

# list_license FOLDER NAME LICENCE ADDRESS: enters FOLDER/NAME in the index, with or without a text.
list_license() {
  local entry="$2: $3"
  if [[ -z $(ls -A "$1/$2") ]]; then
    rmdir "$1/$2"
    entry+=". Its text was not on the host that made this bundle; see $4"
    echo "waybill: the bundle lacks a licence, which you must add before you pass it on: $entry" >&2
  fi
  echo "$entry" >>"$1/index.txt"
}

# add_package FOLDER RECORD
add_package() {
  local package texts
  package=$(basename "$2" .json)
  mkdir -p "$1/$package"
  texts=$(cached_texts "$2")
  if [[ -d $texts ]]; then cp -RL "$texts/." "$1/$package"; fi
  sed -n 's|^ *"\(share/licenses/[^"]*\)",\{0,1\}$|\1|p' "$2" |
    while read -r texts; do cp -L "$WAYBILL_PREFIX/$texts" "$1/$package"; done
  list_license "$1" "$package" "$(recorded "$2" license)" \
    "https://anaconda.org/conda-forge/${package%-*-*}"
}

# add_first FOLDER NAME LICENCE ADDRESS FILE...: takes the first of the files that exists.
add_first() {
  local file
  mkdir -p "$1/$2"
  for file in "${@:5}"; do
    if [[ -f $file ]]; then cp -L "$file" "$1/$2" && break; fi
  done
  list_license "${@:1:4}"
}

# GCC's libraries come with their exception to the GPL, but not with the GPL. The linker has it.
add_gpl() {
  local record texts=()
  while read -r record; do
    texts+=("$(cached_texts "$record")/COPYING3")
  done < <(records_of 'ld_impl_*' 'binutils_impl_*')
  add_first "$1" gpl-3.0 "the licence to which GCC-exception-3.1 is an exception" \
    https://www.gnu.org/licenses/gpl-3.0.txt "${texts[@]}"
}

# add_toolkit FOLDER NVCC: as NVIDIA's installer, archives, Debian packages or wheels laid it out.
add_toolkit() {
  local toolkit
  toolkit=$(dirname "$(realpath "$2")")/..
  add_first "$1" cuda-toolkit "NVIDIA's licence, for the CUDA runtime and headers in the programs" \
    https://docs.nvidia.com/cuda/eula/ "$toolkit"/{EULA.txt,LICENSE} \
    "$toolkit"/../../share/doc/cuda-cudart-13*/copyright \
    "$toolkit"/{../..,*}/nvidia_cuda_runtime-*.dist-info/licenses/License.txt
}

# add_licenses BUNDLE NVCC: makes share/licenses/NAME for each part, and an index beside them. NVCC
# is empty for a build without the GPU back end.
add_licenses() {
  local folder=$1/share/licenses nvcc=$2 compiled_in=("${header_libraries[@]}") record
  if [[ $nvcc == "$WAYBILL_PREFIX"/* ]]; then
    compiled_in+=("${cuda_libraries[@]}")
  elif [[ -n $nvcc ]]; then
    add_toolkit "$folder" "$nvcc"
  fi
  add_gpl "$folder"
  {
    find "$1/lib" ! -type d -printf '"lib/%P"\n' | grep -lFf - "$WAYBILL_PREFIX"/conda-meta/*.json
    records_of "${compiled_in[@]}"
  } | sort -u | while read -r record; do add_package "$folder" "$record"; done
}
