"""Turns what an earlier format version wrote into the newest form. No other code knows a version.

Version 2 added lanes, sequence numbers, runs, stacks and the step cap. Version 3 added catalogs and
time limits, and version 4 compression, shards and parts that describe themselves. Version 5 added
marks, checksums of chunks, kept epochs, `dtypes`, named writers, more of a task's state, names
for a learner's leaves, patches, and packs in place of catalogs.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rltask.checkpoint.format.tables import FLAGS, PIECE, RUN
from rltask.store import Columns, Loaded
from rltask.values.fields import MARKS, Array

Plain = dict[str, Any]
ReadLines = Callable[[str, int, np.dtype[Any]], Array]  # Takes a name, a count and a record.

_STORE: Plain = {"catalogs": [], "amendments": b"", "priorities": None, "annotations": None}
_STORE |= {"writers": None, "packs": [], "history": None}
_SETTINGS: Plain = {"max_replay_steps": None, "stack": None, "kept_epochs": [], "dtypes": None}
_SETTINGS["compression"] = None
_ENTRY = {"compression": None, "chunks": None, "frames": None, "first_stamp": 0, "steps": 0}
TASK = dict.fromkeys(["time_limit", "info_keys", "spaces", "statistics"]) | {"guessed_below": 0}
_REGISTERED_ID = re.compile(r"(?:[\w.]+:)?([\w./-]+-v\d+)")


def manifest(old: Plain) -> Plain:
    new = {"writer": None} | _store(old)
    if "shards" in old:
        new["shards"] = [_store(own) for own in old["shards"]]
    if task := old["task"]:
        registered = _REGISTERED_ID.fullmatch(str(task["env_name"]))
        new["task"] = TASK | {"env_id": registered and registered[1]} | task
    return new


def _store(old: Plain) -> Plain:
    new = _STORE | old | {"settings": _SETTINGS | old["settings"], "epochs": epochs(old["epochs"])}
    new["packs"] = [_ENTRY | entry for entry in new["packs"]]
    for name in ("priorities", "annotations"):
        if new[name] and "files" not in new[name]:
            new[name] = {"files": [new[name]], "is_whole": True}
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


def whole_values(name: str, value: Any) -> Loaded:
    """Upgrades the priorities or the annotations, of which one file had a tuple of arrays."""
    if name == "priorities":
        pages, values, _, clock = value
        rows = len(values) // len(pages) if len(pages) else 32
        described = {"pages": len(pages), "page_rows": rows, "clock": clock}
        columns = [(np.array([[0, len(own)]]), own) for own in (pages, values)]
    else:
        names, ranges, copies = value
        if ranges.shape[1:] != (2,) or (np.diff(ranges.ravel(), prepend=0) < 0).any():
            raise ValueError("the rows of its annotations are not in order")
        described, columns = {"overwritten": names}, [(ranges, own) for own in copies.values()]

    def read(examples: Sequence[Array], take: Callable[[int, Array, Array], Any]) -> None:
        for at, (like, (ranges, own)) in enumerate(zip(examples, columns, strict=True)):
            if (own.dtype, own.shape) != (like.dtype, (np.diff(ranges).sum(), *like.shape[1:])):
                raise ValueError(f"its {name} do not fit its rows")
            take(at, ranges, own)

    return Loaded(described, read)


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
