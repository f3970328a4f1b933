"""Prints the benchmarks' tables."""

import platform
import re
from collections.abc import Iterable
from pathlib import Path


def line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(*cells: str) -> str:
    return f"{line(cells)}\n{'|---' * len(cells)}|"


def cpu() -> str:
    path = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(.*?)\s*: (.*)", path.read_text() if path.exists() else ""))
    name = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return name
