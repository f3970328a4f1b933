#!/bin/sh
# Runs the tests that reach the C code under AddressSanitizer and UBSan, on a copy of the package.
# Usage, from the repository's root: sh tools/sanitize.sh PYTHON [PYTEST_OPTIONS]
set -eu
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
shift
cc=${CC:-gcc}
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
tar -c --exclude=__pycache__ rltask tests pyproject.toml | tar -xC "$copy"
cd "$copy"
rm -f rltask/kernel/*.so
"$cc" -std=c11 -Wall -Wextra -Werror -O1 -g -fno-omit-frame-pointer -shared -fPIC \
    -fsanitize=address,undefined -fno-sanitize-recover=all \
    -I"$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
    -isystem "$("$python" -c 'import numpy; print(numpy.get_include())')" \
    rltask/kernel/native/*.c -o rltask/kernel/_native.abi3.so

# Python's own allocator would hide small overruns, and Python does not free everything at exit.
# ASan must find the C++ library at the start, or an exception within JAX ends the process.
# Noting where each block was allocated is slow: ASAN_OPTIONS=malloc_context_size=30 turns it on.
options=detect_leaks=0:malloc_context_size=0:${ASAN_OPTIONS:-}
preload="$("$cc" -print-file-name=libasan.so) libstdc++.so.6"
sanitized() {
    LD_PRELOAD="$preload" PYTHONMALLOC=malloc ASAN_OPTIONS=$options "$python" "$@"
}
sanitized -c 'import os, rltask.kernel._native as n; assert n.__file__.startswith(os.getcwd()), n'
sanitized -m pytest --capture=sys -q --numprocesses auto --maxprocesses 4 --dist worksteal \
    -k "not (fallback and not test_native) and not nothing_grows and not test_workers" tests/kernel tests/store tests/samplers tests/test_replay_model.py \
    tests/episodes/test_stacks.py tests/views/test_streams.py tests/views/test_transitions.py tests/episodes/test_cuts.py \
    tests/compat/test_streams.py tests/checkpoint/test_mapping.py tests/views/test_reads.py tests/views/test_sequences.py tests/test_discounts.py "$@"
