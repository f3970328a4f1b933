"""Measures resident memory. Linux only."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a new process, which has no freed memory to use again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def status(name: str) -> int:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def watch() -> Callable[[], int]:
    """Returns a function that gives the most bytes by which the process has grown since now."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    return lambda: status("VmHWM") - before


def peak_growth(call: Callable[[], Any]) -> int:
    growth, _ = watch(), call()
    return growth()
