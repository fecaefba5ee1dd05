#!/usr/bin/env bash
# Builds the guest kernel as BUILD/vmlinux. A second run in the same BUILD is incremental.
#
#   build.sh SOURCE BUILD [TARGET]
#
# SOURCE is an unpacked Linux 6.12 tree, which gets the patches. TARGET is vmlinux or bzImage.
set -euo pipefail

[ $# -ge 2 ] || { sed -n '2,6s/^# \?//p' "$0" >&2; exit 2; }
source=$(realpath "$1")
mkdir -p "$2"
build=$(realpath "$2")
target=${3:-vmlinux}
recipe=$(dirname "$0")
wanted=$(sed -e 's/[[:space:]]*#.*//' -e '/^$/d' "$recipe/config")

# Fixed stamps make the image depend on its inputs alone.
export KBUILD_BUILD_USER=bellglass KBUILD_BUILD_HOST=bellglass KBUILD_BUILD_VERSION=1
export KBUILD_BUILD_TIMESTAMP='1970-01-01 00:00:00 UTC'
kmake() { make --no-print-directory -C "$source" O="$build" ARCH=x86 "$@"; }

series=$(kmake -s kernelversion)
if [[ $series != 6.12.* ]]; then
  echo "the source is Linux $series, but the guest kernel is configured for 6.12" >&2
  exit 1
fi

apply() { patch -d "$source" -p1 --force --silent --fuzz=0 "${@:2}" <"$1"; }
for change in "$recipe"/patches/*.patch "$recipe"/patches/speed/*.patch; do
  if apply "$change" --dry-run --reverse >/dev/null; then
    continue
  elif [[ $change == */speed/* ]] && ! apply "$change" --dry-run >/dev/null; then
    # A stable release may change these lines at any time, and must still give a kernel.
    echo "Warning: ${change##*/} does not fit Linux $series, so guests will be slower"
  else
    apply "$change"
  fi
done

kmake -s tinyconfig >/dev/null
grep -vwFf <(cut -d= -f1 <<<"$wanted") "$build/.config" >"$build/.config.base"
cat "$build/.config.base" - <<<"$wanted" >"$build/.config"
kmake -s olddefconfig 2>/dev/null

# Kconfig silently drops an option whose dependencies are unmet.
missed=0
while IFS='=' read -r option value; do
  actual=$(sed -n "s/^$option=//p" "$build/.config")
  if [ "${actual:-n}" != "$value" ]; then
    echo "$option is ${actual:-n}, but guest-kernel/config asks for $value" >&2
    missed=1
  fi
done <<<"$wanted"
[ "$missed" = 0 ] || exit 1

kmake -j"$(nproc)" "$target"
