"""Declares the C extension. Everything else is in setup.cfg."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "rltask.store._native",
            sources=["rltask/store/_native.c"],
            py_limited_api=True,
            optional=True,  # Without a compiler the NumPy twin takes over.
        )
    ]
)
