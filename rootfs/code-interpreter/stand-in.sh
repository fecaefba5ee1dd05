#!/usr/bin/env bash
# Debian's matplotlib and ipykernel depend on much that a cell never uses, such as a C++ compiler
# and a debugger. This installs in ROOT an empty package that stands in for those.
#
#   stand-in.sh ROOT
set -euo pipefail

root=$1
package=$root/tmp/stand-in

mkdir -p "$package/DEBIAN"
printf '%s\n' 'Package: bellglass-stand-in' 'Version: 1' 'Architecture: all' \
  'Provides: python3-debugpy, python3-pythran, python3-sympy, unicode-data (= 99)' \
  'Maintainer: bellglass' 'Description: Stands in for packages that are not needed' \
  >"$package/DEBIAN/control"
dpkg-deb --root-owner-group --build "$package" "$package.deb"
chroot "$root" dpkg --install /tmp/stand-in.deb
rm -r "$package" "$package.deb"
