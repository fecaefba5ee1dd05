#!/usr/bin/env bash
# Makes OUT/disk.ext4, the empty file system of which every sandbox gets a copy.
#
#   build.sh OUT [SIZE]
set -euo pipefail

# The disk is deleted with its sandbox, so it needs no journal, backup superblocks or checksums.
# With those gone and the block groups left uninitialised, only a few blocks hold anything.
# A guest's first write sets up eight flexible groups, so those are as small as can be.
# Listing every feature keeps the host's mke2fs.conf out of the result.
features=none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file
features+=,large_file,sparse_super,sparse_super2,uninit_bg

truncate -s "${2:-8G}" "$1/disk.ext4"
mke2fs -q -F -t ext4 -b 4096 -I 256 -i 16384 -m 0 -G 1 -O "$features" \
  -E num_backup_sb=0,root_owner=0:0,lazy_itable_init=1 "$1/disk.ext4"
