"""Turns what an earlier format version wrote into the newest form. No other code knows a version.

Version 2 added lanes, stamps, runs, stacks and the step cap. Version 3 added catalogs and time
limits, and version 4 compression, shards and parts that describe themselves. Version 5 added
checksums of chunks, kept epochs, more of a task's state, and names for a learner's leaves.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rltask.kernel.layout import ROW, STEPS
from rltask.values.fields import Array

Plain = dict[str, Any]
ReadLines = Callable[[str, int, int], Array]  # Takes a name, the number of lines, and their width.

_STORE: Plain = {"catalogs": [], "amendments": b"", "priorities": None, "annotations": None}
_SETTINGS: Plain = {"max_replay_steps": None, "stack": None, "kept_epochs": []}
_ENTRY = {"compression": None, "chunks": None}
_TASK = dict.fromkeys(["time_limit", "info_keys", "spaces", "statistics"]) | {"guessed_below": 0}
_REGISTERED_ID = re.compile(r"(?:[\w.]+:)?([\w./-]+-v\d+)")


def manifest(old: Plain) -> Plain:
    new = {"writer": None} | _store(old)
    if "shards" in old:
        new["shards"] = [_store(own) for own in old["shards"]]
    if task := old["task"]:
        registered = _REGISTERED_ID.fullmatch(str(task["env_name"]))
        new["task"] = _TASK | {"env_id": registered and registered[1]} | task
    return new


def _store(old: Plain) -> Plain:
    new = _STORE | old | {"settings": _SETTINGS | old["settings"], "epochs": epochs(old["epochs"])}
    if old.get("version") == 1:  # One lane of whole trajectories, whose rows can serve as stamps.
        end = old["next_row"]
        new |= {"lanes": [end], "next_id": end, "stamps": (0, end)}
        for epoch in new["epochs"]:
            lacking = {"stamps": (0, end), "layout": None, "runs": None}
            epoch["parts"] = [entry | lacking for entry in epoch["parts"]]
    return new


def epochs(old: list[Plain]) -> list[Plain]:
    """For the list in a manifest or in a catalog."""
    return [epoch | {"parts": [_ENTRY | entry for entry in epoch["parts"]]} for epoch in old]


def about(old: Plain) -> Plain:
    """For what a part says of itself."""
    return old | {"settings": _SETTINGS | old["settings"], "entry": _ENTRY | old["entry"]}


def tables(entry: Plain, read: ReadLines) -> tuple[Array, Array]:
    """Returns a part's table and its runs."""
    if entry["runs"] is not None:
        return read("table", entry["trajectories"], 8), read("runs", entry["n_runs"], 4)
    table = read("table", entry["trajectories"], 4)
    rows = table[:, ROW]
    return np.column_stack([table, rows, rows, 0 * rows, rows]), table[:, [ROW, ROW, STEPS, ROW]]


def run(old: Plain, names: list[tuple[str, ...]], config: Callable[[], str]) -> Plain:
    """For a run's record in the metadata, which listed its learner's leaves in order.

    Args:
        names: Those of the leaves that the learner has now.
        config: Returns the run's operative_config.gin, which was all that told of its bindings.
    """
    if isinstance(old["learner"], dict):
        return old
    leaves = old["learner"]
    names = names if len(names) == len(leaves) else [(str(i),) for i in range(len(leaves))]
    learner = {name: {"kind": None, "value": x} for name, x in zip(names, leaves, strict=True)}
    return old | {"learner": learner, "configs": [(1, config())]}
