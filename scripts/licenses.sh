# shellcheck shell=bash
# Sourced by scripts/bundle: finds the conda packages whose code a bundle holds, and their licences.

# These are compiled into the program, so no file in lib/ stands for them.
header_libraries=(cli11 cutlass indicators libboost-headers nlohmann_json)

# recorded RECORD KEY: a string of a package's record in conda-meta.
recorded() {
  sed -n "s/^ *\"$2\": \"\(.*\)\",\{0,1\}$/\1/p" "$1" | head -n 1
}

# bundled_records FOLDER
bundled_records() {
  local name
  find "$1/lib" ! -type d -printf '"lib/%P"\n' | grep -lFf - "$WAYBILL_PREFIX"/conda-meta/*.json
  for name in "${header_libraries[@]}"; do
    compgen -G "$WAYBILL_PREFIX/conda-meta/$name-[0-9]*.json" || true
  done
}

# add_licenses FOLDER: makes share/licenses/PACKAGE for each package, and an index beside them.
add_licenses() {
  local folder=$1/share/licenses record package texts
  bundled_records "$1" | sort -u | while read -r record; do
    package=$(basename "$record" .json)
    mkdir -p "$folder/$package"
    # Most packages leave their texts in the installer's cache. A few install them.
    texts=$(recorded "$record" extracted_package_dir)/info/licenses
    if [[ -d $texts ]]; then cp -RL "$texts/." "$folder/$package"; fi
    sed -n 's|^ *"\(share/licenses/[^"]*\)",\{0,1\}$|\1|p' "$record" |
      while read -r texts; do cp -L "$WAYBILL_PREFIX/$texts" "$folder/$package"; done
    if [[ -z $(ls -A "$folder/$package") ]]; then
      echo "waybill: the bundle lacks the licence of $package, which conda's cache no longer has;" \
        "make the environment again before you pass the bundle on" >&2
    fi
    echo "$package: $(recorded "$record" license)" >>"$folder/index.txt"
  done
}
