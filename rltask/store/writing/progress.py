"""How far a writer has come, what a save keeps of that, and how it goes on after a load.

A load first truncates every open episode. `reopened` undoes that for one writer's.
"""

import weakref
from typing import Any

import numpy as np

from rltask.episodes.stacks import MAX_FRAMES
from rltask.episodes.trajectory import TERMINATED
from rltask.kernel import layout
from rltask.kernel.layout import LANE_END, LANE_ROWS, LANE_SPENT, LANE_STATE, Owned, State
from rltask.store.columns import extents
from rltask.store.columns.blocks import Block
from rltask.store.columns.columns import Columns
from rltask.store.storage import Storage
from rltask.store.tables.lanes import MAX_LANES, Lanes
from rltask.system.atomic import at_once, putting, setting
from rltask.values import checks, fields, plain_fields
from rltask.values.fields import Array, Field
from rltask.values.pickling import Plain

# The first columns of a lane's line, by their names in a save.
_LINE = "end", "state", "origin", "floor", "episode", "entry"


class Progress:
    """A writer's lanes. A store keeps a named writer's, so that it outlasts the writer."""

    __slots__ = ("first", "holder", "lanes", "n_envs", "own")

    def __init__(self, n_envs: int | None) -> None:
        self.n_envs = n_envs
        self.lanes: Lanes | None = None  # In which it has claimed its own. A load replaces them.
        self.own = Owned(np.zeros(0, np.int64), np.zeros(n_envs or 1), n_envs is not None)
        self.first: Field | None = None  # From a reset that came before the store's first step.
        self.holder: weakref.ref[Any] | None = None  # Who writes under its name.

    def are_open(self, lanes: Lanes) -> Array:
        """Says of each environment whether it has an episode to go on with."""
        if self.lanes is lanes:
            is_open: Array = lanes.array[self.own.lanes, LANE_STATE] != State.CLOSED
            return is_open | (self.first is not None)
        return np.full(self.n_envs or 1, self.first is not None)


def saved(progress: Progress, storage: Storage, columns: Columns) -> Plain:
    """Returns a copy in plain values, with the last rows, which no trajectory need hold."""
    lanes = progress.own.lanes[: None if progress.lanes is storage.lanes else 0]
    lines = storage.lanes.array[lanes]
    line = dict(zip(_LINE, lines.T, strict=False))
    firsts = np.maximum(line["floor"], line["end"] - 1 - storage.history)
    held = columns.held_of(np.stack([firsts, line["end"]], 1)[line["state"] > 0])
    return line | {
        "n_envs": progress.n_envs,
        "lanes": lanes.copy(),
        "totals": progress.own.totals.copy(),
        "firsts": firsts,
        "rows": {c.name: held.whole(i) for i, c in enumerate(columns.schema.columns)},
        "first": None if held.n_rows else plain_fields.to_plain(progress.first),
    }


def all_saved(storage: Storage, columns: Columns) -> dict[str, Plain]:
    writers = storage.lanes.writers.items()
    return {name: saved(own, storage, columns) for name, own in writers if own.lanes or own.first}


def reopen_all(storage: Storage, writers: dict[str, Plain] | None) -> None:
    storage.lanes.writers = {
        str(name): reopened(storage, own) for name, own in (writers or {}).items()
    }


def reopened(storage: Storage, plain: Plain) -> Progress:
    """The inverse of `saved`. It raises ValueError, and changes nothing, unless the two fit."""
    n_envs = plain["n_envs"] and checks.integer("n_envs", plain["n_envs"], most=MAX_LANES)
    progress, lanes, table = Progress(n_envs), storage.lanes, storage.table
    progress.first = plain_fields.from_plain(plain["first"])
    if not len(plain["lanes"]):
        return progress
    given = np.array([plain[name] for name in ("lanes", "firsts", *_LINE)], np.int64)
    own, firsts, end, state, origin, floor, episode, entry = given.reshape(8, n_envs or 1)
    at = np.where(state >= State.OPEN, table.find_all(entry), -1)
    last, is_open, is_held = table.array[at], state > 0, at >= 0
    floor = np.maximum(floor, np.where(is_held, last[:, layout.FLOOR], firsts))
    goes_on = (last[:, layout.ROW] + last[:, layout.STEPS] + 1 == end) & (last[:, layout.NEXT] == 0)
    goes_on &= last[:, layout.FLAGS] & (TERMINATED | layout.LAZY) == layout.LAZY
    is_sound = (np.maximum(origin, own * LANE_ROWS + 1) <= floor) & (floor < end)
    is_sound &= (end - MAX_FRAMES <= firsts) & (firsts < end) & (goes_on | ~is_held)
    if not (
        np.isin(state, list(State)).all()
        and (np.diff(own, prepend=-1) > 0).all()
        and lanes.are_free(own)
        and (lanes.array[own, LANE_END] == end - (state == State.READY)).all()
        and (np.maximum(episode, entry) < storage.next_id).all()
        and is_sound[is_open].all()
    ):
        raise ValueError("a writer's episodes do not fit its steps")

    # The next step goes on the last row, so that may not stay in a file or a compressed chunk.
    starts = np.where(is_held, end - 1, floor)[is_open]
    counts = (end - firsts)[is_open]
    is_new = fields.expand(firsts[is_open], counts) >= starts.repeat(counts)
    rows = {name: values[is_new] for name, values in plain["rows"].items() if len(starts)}
    columns = _overlaid(storage.columns, np.stack([starts, end[is_open]], 1), rows)

    lines = lanes.array[own]
    lines[:, : len(_LINE)] = np.stack([end, state, origin, floor, episode, entry], 1)
    lines[is_open, LANE_SPENT] = np.minimum(lines[:, LANE_SPENT], floor)[is_open]
    last[:, layout.FLAGS] = last[:, layout.FLAGS] & ~layout.ENDING | layout.LIVE
    progress.own.totals[:] = plain["totals"]
    progress.own, progress.lanes = progress.own._replace(lanes=lanes.take(own)), lanes
    storage.left_open = np.setdiff1d(storage.left_open, entry[is_held])
    table.touch(at[is_held])
    calls = setting(storage, columns=columns, has_lazy_returns=True, version=storage.version + 1)
    at_once(
        [*calls, putting(lanes.array, own, lines), putting(table.array, at[is_held], last[is_held])]
    )
    return progress


def _overlaid(columns: Columns, ranges: Array, rows: dict[str, Array]) -> Columns:
    """Returns columns in which some ranges lie in a new block, of these values by column."""
    if not len(ranges):
        return columns
    schema, counts = columns.schema, np.diff(ranges).ravel()
    wanted = {(c.name, c.dtype, (counts.sum(), *c.shape)) for c in schema.columns}
    if wanted - {(name, values.dtype, values.shape) for name, values in rows.items()}:
        raise ValueError("a writer's last rows do not fit its columns")
    new = extents.lines(ranges[:, 0], counts, len(columns.blocks), counts.cumsum() - counts)
    lines = extents.in_order(extents.outside(columns.extents, ranges), new)
    block = Block([rows[column.name] for column in schema.columns])
    return columns.over([*columns.blocks, block], lines)
