#!/usr/bin/env bash
# Installs the interpreter's service in ROOT, and takes out the largest libraries' own tests.
#
#   customize.sh ROOT
set -euo pipefail

root=$1
package=/usr/lib/python3/dist-packages/bellglass_interpreter

install -D -m 644 -t "$root$package" "$(dirname "$0")"/bellglass_interpreter/*.py
chroot "$root" python3 -m compileall -q "$package"
find "$root"/usr/lib/python3/dist-packages/{numpy,pandas,scipy} -name tests -prune -exec rm -r {} +
