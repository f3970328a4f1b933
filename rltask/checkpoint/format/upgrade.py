"""Turns what an earlier format version wrote into the newest form. No other code knows a version.

Version 2 added lanes, sequence numbers, runs, stacks and the step cap. Version 3 added catalogs and
time limits, and version 4 compression, shards and parts that describe themselves. Version 5 added
marks, checksums of chunks, kept epochs, `dtypes`, named writers, more of a task's state, and names
for a learner's leaves.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rltask.checkpoint.format.tables import FLAGS, PIECE, RUN
from rltask.store import Columns
from rltask.values.fields import MARKS, Array

Plain = dict[str, Any]
ReadLines = Callable[[str, int, np.dtype[Any]], Array]  # Takes a name, a count and a record.

_STORE: Plain = {"catalogs": [], "amendments": b"", "priorities": None, "annotations": None}
_STORE["writers"] = None
_SETTINGS: Plain = {"max_replay_steps": None, "stack": None, "kept_epochs": [], "dtypes": None}
_SETTINGS["compression"] = None
_ENTRY = {"compression": None, "chunks": None, "frames": None}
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
    if old.get("version") == 1:  # One lane of whole trajectories, whose rows give their order.
        end = old["next_row"]
        new |= {"lanes": [end], "next_id": end, "stamps": (0, end)}
        for epoch in new["epochs"]:
            lacking = {"stamps": (0, end), "layout": None, "runs": None}
            epoch["parts"] = [entry | lacking for entry in epoch["parts"]]
    return new


def epochs(old: list[Plain]) -> list[Plain]:
    """Upgrades the list of epochs in a manifest or in a catalog."""
    return [epoch | {"parts": [_ENTRY | entry for entry in epoch["parts"]]} for epoch in old]


def about(old: Plain) -> Plain:
    """Upgrades what a part says of itself."""
    return old | {"settings": _SETTINGS | old["settings"], "entry": _ENTRY | old["entry"]}


def tables(entry: Plain, read: ReadLines) -> tuple[Array, Array]:
    """Returns a part's table and its runs."""
    if entry["runs"] is not None:
        return read("table", entry["trajectories"], PIECE), read("runs", entry["n_runs"], RUN)
    old = read("table", entry["trajectories"], np.dtype(PIECE.descr[:4]))
    row, steps, epoch, flags = (old[name] for name in ("row", "steps", "epoch", "flags"))
    pieces = np.column_stack([row, steps, epoch, flags, row, row, 0 * row, row])
    return pieces.view(PIECE).ravel(), np.column_stack([row, row, steps, row]).view(RUN).ravel()


def add_marks(columns: Columns, entry: Plain, pieces: Array) -> None:
    """Notes which of a loaded part's steps have dist_inputs and extras, if it did not say.

    A flag told of a whole trajectory without dist_inputs. Nothing told of missing extras.
    """
    held = {field for field, *_ in entry["columns"]}
    for name, mark in MARKS.items():
        if name in held and mark not in held:
            own = pieces[(pieces["flags"] & FLAGS["lacks_dist_inputs"] == 0) | (name == "extras")]
            for floor, row, steps in own[["floor", "row", "steps"]].tolist():
                for rows in columns.pieces(columns.schema.spans[mark][0], floor, row + steps):
                    rows[:] = True


def run(old: Plain, names: list[tuple[str, ...]], config: Callable[[], str]) -> Plain:
    """Upgrades a run's record in the metadata, which listed its learner's leaves in order.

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
