#!/usr/bin/env bash
# Builds the `base` template as OUT/root.tar, from the Debian release and mirrors that this
# machine's apt uses. It needs no root.
#
#   build.sh OUT
# shellcheck disable=SC2016 # apt and mmdebstrap expand what is in single quotes.
set -euo pipefail
umask 022

out=$1
packages=(
  bash ca-certificates curl git iproute2 less netbase nodejs procps sudo
  python3 python-is-python3 python3-pip python3-venv
)

sources=$(apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' \
  'Origin: Debian' 'Identifier: Packages' 'Component: main' | sort -u)
[ -n "$sources" ] || { echo "apt knows of no Debian mirror: run apt-get update as root" >&2; exit 1; }
release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)

# Proxies and the like. They may hold passwords, so they do not stay in the image.
apt-config dump --format '%F "%v";%n' --no-empty Acquire |
  grep -E '^Acquire::(https?::|Check-|Retries)' >"$TMPDIR/apt.conf" || true

# mmdebstrap's third way, a user namespace, needs subordinate ids that not every user has.
if [ "$(id -u)" = 0 ]; then mode=root; else mode=fakechroot; fi

BELLGLASS_RECIPE=$(dirname "$0") mmdebstrap --mode="$mode" --variant=apt --format=tar --verbose \
  --skip=chroot/mount --include="${packages[*]}" --aptopt="$TMPDIR/apt.conf" \
  --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
  --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  --customize-hook='bash "$BELLGLASS_RECIPE/customize.sh" "$1"' \
  "$release" "$out/root.tar" - <<<"$sources"
