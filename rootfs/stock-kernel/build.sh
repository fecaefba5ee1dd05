#!/usr/bin/env bash
# Takes what the emulated host and the tests need from Debian's kernel packages. It needs no root.
#
#   build.sh BUSYBOX OUT PACKAGE...
#
# The packages are one kernel's image, headers and kbuild: each the path of a .deb, or a name to
# download. OUT receives:
#
#   bzImage, vmlinux    the kernel as shipped, and uncompressed: unpacking is slow when emulated
#   modules/NAME.ko     each module below, those that it depends on, and our own
#   modules/NAME.order  the files to load for NAME, in order; empty if it is built in
#   busybox, applets    BusyBox and the names that it answers to
set -euo pipefail
umask 022

modules=(
  kvm-amd virtio_pci virtio_console virtio_blk crc32c_generic ext4 # the emulated host
  9pnet_virtio 9p overlay tun veth loop                            # its shares, and tests of devices
  virtio_mmio virtio_net virtio-rng vmw_vsock_virtio_transport erofs # tests that boot it as a guest
)

busybox=$1
out=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for package in "$@"; do
  if [[ $package != /* ]]; then
    (cd "$work" && apt-get download "$package") ||
      { echo "apt's lists may be out of date: run apt-get update as root" >&2; exit 1; }
    package=$(find "$work" -name "${package}_*.deb")
  fi
  echo "Unpacking $package"
  data=$(ar t "$package" | grep '^data\.tar')
  ar p "$package" "$data" >"$work/$data"
  tar -C "$work" -xf "$work/$data"
done

image=$(find "$work" -type f -name 'vmlinuz*' -print -quit)
[ -n "$image" ] || { echo "no package holds a kernel: add the linux-image-*-amd64 one" >&2; exit 1; }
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

echo "Building inject_once"
headers=("$work"/usr/src/linux-headers-*-{amd64,common})
if [ ! -d "${headers[0]}" ] || [ ! -d "${headers[1]}/scripts" ]; then
  echo "the kernel's two linux-headers packages and its linux-kbuild are needed too" >&2
  exit 1
fi
cp -r "$(dirname "$0")/inject-once" "$work"
make -C "${headers[1]}" O="${headers[0]}" M="$work/inject-once" CC=gcc CONFIG_DEBUG_INFO_BTF_MODULES= modules
objcopy --strip-debug "$work/inject-once/inject_once.ko" "$out/modules/inject_once.ko"
printf '%s\n' "$(unpack_module kvm)" inject_once.ko >"$out/modules/inject_once.order"

install -m 755 "$busybox" "$out/busybox"
"$busybox" --list | grep -vx busybox >"$out/applets"
