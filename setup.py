"""Declares the C extension. Everything else is in setup.cfg."""

import sys
from glob import glob

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "rltask.kernel._native",
            sources=sorted(glob("rltask/kernel/native/*.c")),
            depends=sorted(glob("rltask/kernel/native/*.h")),
            include_dirs=[numpy.get_include()],
            # The functions that its files share must not meet the C library's of the same name.
            # Debugging information would make the build half as long again.
            extra_compile_args=[] if sys.platform == "win32" else ["-fvisibility=hidden", "-g0"],
            py_limited_api=True,
            optional=True,  # Without a compiler the NumPy fallback takes over.
        )
    ]
)
