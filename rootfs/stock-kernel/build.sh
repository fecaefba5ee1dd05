#!/usr/bin/env bash
# Takes what the emulated host and the tests need from a Debian kernel package. It needs no root.
#
#   build.sh PACKAGE BUSYBOX OUT
#
# PACKAGE is the path of a .deb, or a name to download. OUT receives:
#
#   bzImage, vmlinux    the kernel as shipped, and uncompressed: unpacking is slow when emulated
#   modules/NAME.ko     each module below, and those that it depends on
#   modules/NAME.order  the files to load for NAME, in order; empty if it is built in
#   busybox, applets    BusyBox and the names that it answers to
set -euo pipefail
umask 022

modules=(
  kvm-amd virtio_pci virtio_console virtio_blk crc32c_generic ext4 # the emulated host
  9pnet_virtio 9p overlay tun veth loop                            # its shares, and tests of devices
  virtio_mmio virtio_net virtio-rng vmw_vsock_virtio_transport erofs # tests that boot it as a guest
)

package=$1
busybox=$2
out=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [[ $package != /* ]]; then
  (cd "$work" && apt-get download "$package") ||
    { echo "apt's lists may be out of date: run apt-get update as root" >&2; exit 1; }
  package=$(find "$work" -name '*.deb')
fi
echo "Unpacking $package"
data=$(ar t "$package" | grep '^data\.tar')
ar p "$package" "$data" >"$work/$data"
tar -C "$work" -xf "$work/$data"

image=$(find "$work" -type f -name 'vmlinuz*' -print -quit)
[ -n "$image" ] || { echo "the package holds no kernel: it must be a linux-image-*-amd64 one" >&2; exit 1; }
install -m 644 "$image" "$out/bzImage"

# The boot header locates the compressed ELF, which four bytes of length follow.
field() { od -An -j "$1" -N "$2" -t "u$2" "$image" | tr -d ' '; }
start=$((($(field $((0x1f1)) 1) + 1) * 512 + $(field $((0x248)) 4)))
dd if="$image" of="$work/payload" bs=1M iflag=skip_bytes,count_bytes status=none \
  skip="$start" count=$(($(field $((0x24c)) 4) - 4))
if zstd -qt "$work/payload" 2>/dev/null; then unpack=zstd; else unpack=xz; fi
"$unpack" -dc <"$work/payload" >"$out/vmlinux"

builtin=$(find "$work" -name modules.builtin)

# Prints the files to load for a module, dependencies first, and unpacks them.
unpack_module() {
  local pattern=${1//[-_]/[-_]} name=${1//-/_} file dependency
  if grep -q "/$pattern\.ko$" "$builtin"; then return; fi
  file=$(find "$work" -name "$pattern.ko*" -print -quit)
  [ -n "$file" ] || { echo "the package has no $1 module; a cloud kernel will not do" >&2; exit 1; }
  # Checking type information and signatures costs an emulated CPU more than loading the code.
  xz -dcf "$file" >"$work/module"
  objcopy --remove-section .BTF "$work/module" "$out/modules/$name.ko"
  objcopy -O binary --only-section .modinfo "$work/module" "$work/modinfo"
  for dependency in $(tr '\0' '\n' <"$work/modinfo" | sed -n 's/^depends=//p' | tr , ' '); do
    unpack_module "$dependency"
  done
  echo "$name.ko"
}

mkdir "$out/modules"
for module in "${modules[@]}"; do
  echo "Extracting $module"
  unpack_module "$module" >"$out/modules/${module//-/_}.order"
done

install -m 755 "$busybox" "$out/busybox"
"$busybox" --list | grep -vx busybox >"$out/applets"
