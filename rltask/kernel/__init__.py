"""Chooses between the C extension and its NumPy fallback."""

import functools
import importlib
import os
import warnings
from types import ModuleType

from rltask.kernel import fallback


def select() -> ModuleType:
    """Returns the module whose functions a new store will use."""
    return fallback if os.environ.get("RLTASK_NATIVE") == "0" else _native_or_fallback()


def threads() -> int:
    """Returns how many threads may copy one batch."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 1 if os.environ.get("RLTASK_THREADS") == "1" else min(cores or 1, 2)


def name() -> str:
    return "NumPy" if select() is fallback else "native"


@functools.cache
def _native_or_fallback() -> ModuleType:
    try:
        return importlib.import_module("rltask.kernel._native")
    except ImportError as error:
        warnings.warn(
            f"rltask's C extension is not available ({error}), so batches come from its slower "
            "NumPy fallback. Reinstall with a C compiler, or set RLTASK_NATIVE=0 to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
        return fallback
