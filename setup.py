"""Declares the C extension. Everything else is in setup.cfg."""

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
            py_limited_api=True,
            optional=True,  # Without a compiler the NumPy fallback takes over.
        )
    ]
)
