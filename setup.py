"""Declares the C extension. Everything else is in setup.cfg."""

from glob import glob

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "rltask.store._native",
            sources=sorted(glob("rltask/store/native/*.c")),
            depends=sorted(glob("rltask/store/native/*.h")),
            include_dirs=[numpy.get_include()],
            py_limited_api=True,
            optional=True,  # Without a compiler the NumPy twin takes over.
        )
    ]
)
