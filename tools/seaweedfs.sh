#!/bin/sh
# Installs SeaweedFS from conda-forge into the given folder, unless `weed` is there or on the PATH.
set -eu
if [ -x "$1/bin/weed" ] || command -v weed >/dev/null; then
    exit
fi
for tool in micromamba mamba conda; do
    if command -v $tool >/dev/null; then
        exec $tool create --yes --quiet --prefix "$1" --override-channels -c conda-forge seaweedfs
    fi
done
echo "The S3 tests need SeaweedFS. Install micromamba or conda, or put weed on the PATH." >&2
exit 1
