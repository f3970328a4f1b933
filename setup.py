"""Declares the C extension. Everything else is in setup.cfg."""

import os
import sys
import sysconfig
from glob import glob

import numpy
from setuptools import Extension, setup

# Free-threaded Python has no stable ABI, so there the extension is built for one version.
IS_STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")
FLAGS = [
    "-ffp-contract=off",  # A fused multiply-add would round otherwise than the fallback does.
    "-fvisibility=hidden",  # Its functions must not meet the C library's of the same name.
    "-g0",  # Debugging information would make the build half as long again.
]

kernel = Extension(
    "rltask.kernel._native",
    sources=sorted(glob("rltask/kernel/native/*.c")),
    depends=sorted(glob("rltask/kernel/native/*.h")),
    include_dirs=[numpy.get_include()],
    define_macros=[] if IS_STABLE else [("Py_GIL_DISABLED", "1")],
    extra_compile_args=["/std:c11"] if sys.platform == "win32" else FLAGS,
    py_limited_api=IS_STABLE,
    # Without a compiler the NumPy fallback takes over, but not in a wheel for others.
    optional=os.environ.get("CIBUILDWHEEL") != "1",
)

setup(
    # The Makefile sets this for an editable install into a clone whose extension is up to date.
    ext_modules=[] if os.environ.get("RLTASK_BUILT") else [kernel],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {},
)
