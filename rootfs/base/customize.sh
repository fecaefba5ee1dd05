#!/usr/bin/env bash
# Finishes the Debian system in ROOT, and takes out of it what belongs to the machine that built it.
#
#   customize.sh ROOT
set -euo pipefail

root=$1

chroot "$root" useradd --create-home --uid 1000 --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/user"
chmod 440 "$root/etc/sudoers.d/user"

install -m 644 "$(dirname "$0")"/etc/* "$root/etc"
rm -f "$root"/etc/{resolv.conf,apt/apt.conf.d/99mmdebstrap}
sed -i 's|://[^/]*@|://|' "$root/etc/apt/sources.list"
