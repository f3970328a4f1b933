"""The floor: floor.c, compiled for each batch's sizes, on the table's own memory."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import timing
from workloads import Arrays, aligned

from sides import SLICE, Case, Draws

NAME = "Floor"
_COLUMNS = (*SLICE, "next_observations")
_PREFETCHING = ((0, 1), (2, 1), (6, 1), (16, 1), (2, 0), (6, 0), (16, 0), (48, 0))  # See floor.c.


def _compiled(**sizes: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "floor.so"), Path(__file__).with_suffix(".c")
        options = ["-O3", "-shared", "-fPIC", *(f"-D{name}={n}" for name, n in sizes.items())]
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, *options, source, "-o", library], check=True)
        return ctypes.PyDLL(str(library))


def _case(function: str, table: Arrays, size: int, length: int = 1) -> Case:
    steps, lead = len(table["rewards"]), (size, length) if function == "slices" else (size,)
    widths = {"OBSERVATION": table["observations"][0].nbytes, "ACTION": table["actions"][0].nbytes}
    library = _compiled(STEPS=steps, BATCH=size, LENGTH=length, **widths)
    batch = {name: aligned(lead + table[name].shape[1:]) for name in _COLUMNS}
    batch["terminated"], tree = np.zeros(size, bool), np.zeros(2 * steps, np.float32)
    for symbol, arrays in (("store", table), ("batch", batch)):
        pointers = (ctypes.c_void_p * len(_COLUMNS)).in_dll(library, symbol)
        pointers[:] = [arrays[name].ctypes.data for name in _COLUMNS]
    ctypes.c_void_p.in_dll(library, "tree").value = tree.ctypes.data
    call = getattr(library, function)
    ahead, is_near = (ctypes.c_int.in_dll(library, name) for name in ("ahead", "is_near"))
    call.restype, call.memory = None, (table, batch, tree)

    def with_prefetching(way: tuple[int, int]) -> None:
        ahead.value, is_near.value = way
        call()

    trials = {way: functools.partial(with_prefetching, way) for way in _PREFETCHING}
    times = timing.medians(trials, 3, 0.0015)
    with_prefetching(min(times, key=times.__getitem__))
    return Case(call, lambda _: batch)


def slices(table: Arrays) -> Draws:
    return functools.partial(_case, "slices", table)


def transitions(table: Arrays) -> Draws:
    return functools.partial(_case, "transitions", table)


def prioritized(table: Arrays) -> Draws:
    return functools.partial(_case, "prioritized", table)
