"""The benchmarks' Markdown tables."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path


def line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(*cells: str) -> str:
    return f"{line(cells)}\n{'|---' * len(cells)}|"


def begin(*cells: str) -> None:
    """Prints the head of a table, after an empty line."""
    print("\n" + head(*cells))


def row(*cells: object) -> None:
    print(line(cells), flush=True)


def is_chosen(name: str, words: Sequence[str]) -> bool:
    return not words or any(word.lower() in name.lower() for word in words)


def machine() -> str:
    path = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(.*?)\s*: (.*)", path.read_text() if path.exists() else ""))
    cpu = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:
        cpu += f" (family {facts['cpu family']}, model {facts['model']})"
    versions = platform.python_version(), *map(metadata.version, ("numpy", "jax"))
    cells = cpu, os.cpu_count(), platform.system(), *versions
    return f"{head('CPU', 'Cores', 'System', 'Python', 'NumPy', 'JAX')}\n{line(cells)}"
