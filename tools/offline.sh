#!/bin/sh
# Runs a command where it can reach nothing but loopback, if the system allows that, and tells
# TensorFlow not to ask for cloud metadata.
export NO_GCE_CHECK=true TF_CPP_MIN_LOG_LEVEL=2
for flags in -n -rn; do
    if unshare $flags true 2>/dev/null; then
        exec unshare $flags sh -c 'ip link set lo up 2>/dev/null; exec "$@"' sh "$@"
    fi
done
echo "No network namespace can be made here, so this runs on the machine's own network." >&2
exec "$@"
