#!/bin/bash
# Builds and tests the kernel for other machines, from Linux on x86-64. Their Pythons come from
# conda-forge, so it needs micromamba. It keeps them in VENV, which has the extra `cross`.
# Usage, from the repository's root: bash tools/machines.sh VENV JOB [PYTEST_ARGUMENTS]
#   cross               compiles and links for each machine that has a wheel
#   test-arm            runs tests on aarch64 Linux; needs qemu-aarch64-static
#   test-windows        runs tests on Windows's Python; needs wine
#   test-free-threaded  builds the package on free-threaded Python, and runs tests; needs gcc
set -euo pipefail
venv=$(cd "$1" && pwd) job=$2
shift 2
copy=$venv/copy-$job
rm -rf "$copy" && mkdir "$copy"
cp -Rp rltask tests tools gin_configs setup.py setup.cfg pyproject.toml README.md "$copy"
cd "$copy"
rm -f rltask/kernel/*.so
PATH=$venv/bin:$PATH

# Installs a Python with the package's dependencies. Takes conda's platform, uv's, and packages.
install() {
    home=$venv/$1 conda=$1 wheels=$2
    shift 2
    [ -d "$home" ] || CONDA_OVERRIDE_GLIBC=2.28 CONDA_OVERRIDE_OSX=14 \
        micromamba create -qy -p "$home" --platform "$conda" -c conda-forge python=3.11 "$@"
    needs=numpy
    [ "$job" = cross ] || needs="fsspec hypothesis pytest $(sed -n '/^install_requires/,/^$/s/^ //p' setup.cfg)"
    uv pip install -q --python-version 3.11 --python-platform "$wheels" --only-binary :all: \
        --target "$home/packages" $needs
}

# Takes zig's target, the file to make, and the linker's arguments. Beyond C11 it allows nothing,
# and no frame that would not fit on a thread's small stack.
build() {
    target=$1 made=$2
    shift 2
    python -m ziglang cc -target "$target" -shared -O1 -g0 -ffp-contract=off -fvisibility=hidden \
        -std=c11 -pedantic -Wall -Wextra -Wvla -Wframe-larger-than=100000 -Werror \
        -Wno-bitwise-instead-of-logical \
        -isystem "$(dirname "$(find "$home/include" -name Python.h)")" \
        -isystem "$home/packages/numpy/_core/include" rltask/kernel/native/*.c -o "$made" "$@"
    echo "Built for $target."
}

arm() {
    install linux-aarch64 aarch64-manylinux_2_28 libstdcxx sysroot_linux-aarch64=2.28
    build aarch64-linux-gnu.2.28 rltask/kernel/_native.abi3.so
}

windows() {
    install win-64 x86_64-pc-windows-msvc
    build x86_64-windows-gnu rltask/kernel/_native.pyd "$home/libs/python3.lib"
}

# A skipped test fails, so the extension cannot be missing.
export CI=true
case $job in
cross)
    for system in linux macos windows; do
        cibuildwheel --platform $system --print-build-identifiers
    done
    arm
    windows
    install osx-arm64 aarch64-apple-darwin
    build aarch64-macos arm64.so -undefined dynamic_lookup
    install osx-64 x86_64-apple-darwin
    build x86_64-macos x86_64.so -undefined dynamic_lookup
    # MSVC runs only on Windows. It must at least see none of the other compilers' own words.
    if sed '/^#include/d; /^#pragma once/d' rltask/kernel/native/*.[hc] |
        cpp -w -undef -D_WIN32 -D_MSC_VER=1940 -P |
        grep -E '(^|[^"_[:alnum:]])(__[a-z]|typeof\b|asm\b|_Atomic)'; then
        echo "MSVC would refuse these lines." >&2
        exit 1
    fi
    ;;
test-arm)
    arm
    # Tests start `sys.executable`, so that has to be this script.
    printf '#!/bin/sh\nexec qemu-aarch64-static -L "%s" -0 "$0" "%s" "$@"\n' \
        "$home/aarch64-conda-linux-gnu/sysroot" "$home/bin/python3.11" >"$home/bin/emulated"
    chmod +x "$home/bin/emulated"
    PYTHONPATH=$home/packages "$home/bin/emulated" -m pytest -q "${@:-tests/kernel}"
    ;;
test-windows)
    windows
    export WINEPREFIX=$home/wine WINEDEBUG=-all PYTHONPATH=Z:$home/packages
    # Microsoft's own C and C++ libraries, which come with that Python, and none of Wine's add-ons.
    export WINEDLLOVERRIDES="ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml="
    wine winecfg -v win10
    # Python under Wine starts with pipes, but not with every other kind of stream.
    run() { : | wine "$home/python.exe" -m "$@" 2>&1 | cat; }
    [ $# != 0 ] || set -- tests/kernel tests/checkpoint/test_files.py tests/views/test_queue.py
    run pytest -q "$@"
    cp -R gin_configs rltask  # As an install has it.
    for n in 1 2; do
        run rltask train cartpole_awr --output-dir "my run" --gin train.n_epochs=$n \
            --gin AWR.steps_per_epoch=10 --gin AWR.updates_per_epoch=1
    done
    [ "$(wc -l <"my run/metrics.csv")" = 3 ]
    ;;
test-free-threaded)
    home=$venv/free-threaded
    [ -d "$home" ] || micromamba create -qy -p "$home" -c conda-forge python=3.14 python-freethreading
    uv pip install -q --python "$home/bin/python" --editable . hypothesis pytest
    "$home/bin/python" -c 'import sys, rltask.kernel._native; assert sys._is_gil_enabled()'
    [ $# != 0 ] || set -- tests/kernel tests/views/test_queue.py tests/store/test_batch.py \
        tests/test_replay.py::test_threads_add_draw_and_save_at_once \
        tests/store/test_writer.py::test_threads_write_while_others_draw_and_save
    "$home/bin/python" -m pytest -q "$@"
    ;;
esac
