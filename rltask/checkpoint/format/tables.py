"""The tables on disk: their records, cut from a snapshot for parts and put together on loading.

A piece is the steps of one trajectory that one save found new. Its floor is the first row that the
part holds for it. A run is steps of one trajectory that arrived one after another.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rltask.episodes import stacks
from rltask.store import Runs, Snapshot, TrajectoryTable, merged_ranges
from rltask.values.fields import Array

DTYPE = np.dtype("<i8")
_NUMBERS = "row", "steps", "epoch", "flags", "id", "episode", "start", "floor"
PIECE = np.dtype([(name, DTYPE) for name in _NUMBERS])
RUN = np.dtype([(name, DTYPE) for name in ("id", "row", "steps", "seq")])
AMENDMENT = np.dtype([(name, DTYPE) for name in ("id", "flags", "floor")])
FLAGS = {
    "terminated": 1,
    "truncated": 2,
    "lacks_dist_inputs": 4,
    "is_lazy": 8,
    "is_open": 16,
    "is_headless": 32,
}
LANE_ROWS, MAX_LANES = 2**40, 2**16


def _records(table: TrajectoryTable | Runs, at: Any, dtype: np.dtype[Any]) -> Array:
    """Returns some of a snapshot's trajectories or runs as they are on disk."""
    records = np.empty(len(table.id[at]), dtype)
    for name in dtype.names or ():
        if name == "flags":
            records[name] = sum(getattr(table, flag)[at] * bit for flag, bit in FLAGS.items())
        else:
            records[name] = getattr(table, name)[at]
    return records


def joined(tables: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    return np.frombuffer(b"".join(table.data for table in tables), dtype)


def ranges_of(table: Array) -> Array:
    """Returns the rows that some pieces hold, as sorted ranges: int64[n, 2]."""
    return merged_ranges(table["floor"], table["row"] + table["steps"] + 1)


def ends_of(runs: Array) -> Array:
    """Returns the sequence number after each run. One of no steps uses up a number."""
    return np.asarray(runs["seq"] + np.maximum(runs["steps"], 1))


def clipped(runs: Array, start: int, stop: int) -> Array:
    """Returns a copy of what these runs have in a range of sequence numbers."""
    runs = runs.compress((ends_of(runs) > start) & (runs["seq"] < stop) & (start < stop))
    late = np.maximum(start - runs["seq"], 0)
    runs["row"] += late
    runs["seq"] += late
    runs["steps"] = np.minimum(runs["steps"] - late, stop - runs["seq"])
    return runs


def runs_by_epoch(snapshot: Snapshot, since: int) -> Iterator[tuple[int, Array]]:
    """Yields each epoch that has steps from a sequence number on, with their runs."""
    table, first = snapshot.trajectories, max(bisect.bisect_right(snapshot.runs.seq, since) - 1, 0)
    runs = clipped(_records(snapshot.runs, slice(first, None), RUN), since, snapshot.clock)
    epochs = table.epoch[np.searchsorted(table.id, runs["id"])]
    order = np.argsort(epochs, kind="stable")
    ids, starts = np.unique(epochs[order], return_index=True)
    return zip(ids.tolist(), map(runs.take, np.split(order, starts[1:])), strict=False)


def pieces_of(snapshot: Snapshot, runs: Array) -> Array:
    """Returns a piece for each trajectory of which these runs are the last."""
    ids, firsts = np.unique(runs["id"], return_index=True)
    known = snapshot.trajectories.id
    start, stop = bisect.bisect_left(known, ids[0]), bisect.bisect_right(known, ids[-1])
    pieces = _records(snapshot.trajectories, start + np.searchsorted(known[start:stop], ids), PIECE)
    _skip_to(pieces, runs["row"][firsts])
    # The frames that the store's stack needs must outlive the part of the epoch before a cut.
    pieces["floor"] = np.maximum(pieces["floor"], pieces["row"] - stacks.history(snapshot.stack))
    return pieces


def _skip_to(pieces: Array, rows: Array) -> None:
    skipped = rows - pieces["row"]
    pieces["row"] = rows
    pieces["steps"] -= skipped
    pieces["start"] += skipped


def amendments(table: TrajectoryTable, history: int) -> bytes:
    """Returns the flags and floors of the few trajectories for which a load cannot tell them."""
    is_cut = table.is_lazy & ~(table.is_open | table.terminated | table.truncated)
    at = np.flatnonzero(is_cut | table.is_headless | (table.start > 0) | (table.next > 0))
    following = _ids_after_cuts(whole := _records(table, at, PIECE))
    is_amended = whole["floor"] != _usual_floors(whole, following, history)
    is_amended |= table.is_headless[at] | is_cut[at] & (following == 0)
    return _records(table, at[is_amended], AMENDMENT).tobytes()


def _usual_floors(whole: Array, following: Array, history: int) -> Array:
    """Returns floors that reach back over cuts, to `history` rows before the held steps."""
    order, floors = np.argsort(whole["row"], kind="stable"), np.empty(len(whole), np.int64)
    is_first = np.roll(following[order], 1) == 0
    firsts = order[np.maximum.accumulate(np.arange(len(order)) * is_first)]
    floors[order] = whole["row"][firsts] - np.minimum(whole["start"][firsts], history)
    return np.asarray(np.maximum(floors, whole["row"] - (stacks.MAX_FRAMES - 1)))


def check(pieces: Array) -> None:
    """Refuses pieces that no store has."""
    numbers, lead = pieces.view(DTYPE), pieces["row"] - pieces["floor"]
    states = pieces["flags"] & (FLAGS["terminated"] | FLAGS["truncated"] | FLAGS["is_open"])
    if len(pieces) and not (
        numbers.min() >= 0
        and all(pieces[name].max() < 2**56 for name in ("row", "steps", "id", "start"))
        and pieces["flags"].max() <= sum(FLAGS.values())
        and not (states & (states - 1)).any()  # They exclude each other.
        and ((lead >= 0) & (lead <= np.minimum(pieces["start"], stacks.MAX_FRAMES))).all()
        and pieces["floor"].min() > 0
    ):
        raise ValueError("its table is not valid")


def assembled(
    pieces: Array, runs: Array, amended: bytes, history: int | None, oldest: int, clock: int
) -> tuple[TrajectoryTable, Runs]:
    """Returns a snapshot's tables: the steps with sequence numbers from `oldest` on.

    Without a `history`, the floor of a trajectory that is not amended is its first row.
    """
    check(pieces)
    if len(runs) and not 0 <= runs.view(DTYPE).min() <= runs.view(DTYPE).max() < 2**61:
        raise ValueError("its runs are not valid")
    runs = clipped(runs.take(np.argsort(runs["seq"], kind="stable")), oldest, clock)
    by_id = runs.take(np.argsort(runs["id"], kind="stable"))
    ids, firsts = np.unique(by_id["id"], return_index=True)
    pieces = pieces.take(np.lexsort((pieces["row"], pieces["id"])))
    whole = pieces.take(np.searchsorted(pieces["id"], ids, side="right") - 1)
    _skip_to(whole, by_id["row"][firsts])  # Back to its first step that is held.
    whole["floor"] = whole["row"]

    ends, following = by_id["row"] + by_id["steps"], np.roll(by_id["row"], -1)
    following[np.roll(firsts, -1) - 1] = whole["row"] + whole["steps"]
    is_in_order = (ends_of(runs[:-1]) <= runs["seq"][1:]).all()
    if not (is_in_order and (whole["id"] == ids).all() and (ends == following).all()):
        raise ValueError("its runs do not match its trajectories")

    following = _ids_after_cuts(whole)
    whole["flags"][following > 0] &= ~FLAGS["is_open"]  # It was cut after its last piece.
    if history is not None:
        whole["floor"] = _usual_floors(whole, following, history)
    changes = np.frombuffer(amended, AMENDMENT)
    at = np.searchsorted(ids, changes["id"])
    whole["flags"][at], whole["floor"][at] = changes["flags"], changes["floor"]
    check(whole)
    if len(whole):
        _keep_to_saved_rows(whole, ranges_of(pieces))
    named = {name: whole[name] for name in _NUMBERS}
    flags = named.pop("flags").astype(np.uint8)
    named |= {name: flags & bit > 0 for name, bit in FLAGS.items()}
    table = TrajectoryTable(**named, next=following)
    return table, Runs(**{name: runs[name] for name in Runs._fields})


def _keep_to_saved_rows(whole: Array, saved: Array) -> None:
    """Raises floors to rows that a part holds. Any other would pass for a frame of zeros."""
    starts, stops = saved[np.searchsorted(saved[:, 0], whole["row"], side="right") - 1].T
    if ((whole["row"] < starts) | (whole["row"] + whole["steps"] >= stops)).any():
        raise ValueError("a trajectory's rows are missing")
    whole["floor"] = np.maximum(whole["floor"], starts)


def _ids_after_cuts(whole: Array) -> Array:
    """Returns the id that goes on from each trajectory, or 0. No others may share a row."""
    order, following = np.argsort(whole["row"], kind="stable"), np.zeros(len(whole), np.int64)
    before, after = whole.take(order[:-1]), whole.take(order[1:])
    gaps = after["row"] - before["row"] - before["steps"]
    is_cut = (gaps == 0) & (before["episode"] == after["episode"])
    if ((gaps < 1) & ~is_cut).any() or (after["id"] <= before["id"])[is_cut].any():
        raise ValueError("its trajectories overlap")
    following[order[:-1][is_cut]] = after["id"][is_cut]
    return following


def check_counters(table: TrajectoryTable, lane_ends: Sequence[int], next_id: int) -> None:
    ends = np.array(lane_ends, np.int64)
    if not (
        (ends // LANE_ROWS == np.arange(len(ends))).all()
        and (table.id < next_id).all()
        and (table.row + table.steps < ends[table.row // LANE_ROWS]).all()
    ):
        raise ValueError("its trajectories lie beyond its counters")
