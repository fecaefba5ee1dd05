#!/usr/bin/env bash
# Builds the `minimal` template as OUT/image.erofs. It needs no root.
#
#   build.sh BUSYBOX OUT
set -euo pipefail
umask 022

busybox=$1
out=$2
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

mkdir -p "$root"/{dev,etc,home,mnt,opt,proc,run,sys,usr/{bin,local/bin},var/log}
chmod 755 "$root"
mkdir -m 700 "$root/root"
# Every file in the image belongs to root, so `user` writes to its home as it does to /tmp.
mkdir -m 1777 "$root"/{tmp,var/tmp,home/user}
ln -s usr/bin "$root/bin"
ln -s usr/bin "$root/sbin"
ln -s bin "$root/usr/sbin"
ln -s ../run "$root/var/run"

install -m 755 "$busybox" "$root/usr/bin/busybox"
"$busybox" --list | grep -vx busybox | while read -r applet; do
  ln -s busybox "$root/usr/bin/$applet"
done

install -m 644 "$(dirname "$0")"/etc/* "$root/etc"
ln -s ../proc/self/mounts "$root/etc/mtab"

# No extended attributes: the builder's SELinux labels mean nothing in a guest.
mkfs.erofs --quiet --all-root -T0 -x-1 "$out/image.erofs" "$root"
