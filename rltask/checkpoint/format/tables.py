"""The table and the arrivals on disk: cut into pieces for parts, and put together on loading.

A piece is the steps of one trajectory that one save found new. It has an entry's first eight
columns, with FLOOR as the first row that the part holds for it.
"""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from rltask.episodes import stacks
from rltask.kernel.layout import (
    ENDING,
    ENTRY_SIZE,
    EPISODE,
    EPOCH,
    FLAGS,
    FLOOR,
    GONE,
    HEADLESS,
    ID,
    LANE_ROWS,
    LAZY,
    LIVE,
    NEXT,
    ROW,
    RUN_COUNT,
    RUN_ID,
    RUN_ROW,
    RUN_SEQ,
    START,
    STEPS,
)
from rltask.store import Snapshot
from rltask.store.tables import insertions
from rltask.store.tables.table import ranges_of
from rltask.values.fields import Array

PIECE_SIZE = 8
DTYPE = np.dtype("<i8")


def runs_by_epoch(snapshot: Snapshot, since: int) -> Iterator[tuple[int, Array]]:
    """Yields each epoch that has steps from a stamp on, with their runs."""
    entries, first = snapshot.entries, np.searchsorted(snapshot.runs[:, RUN_SEQ], since, "right")
    runs = insertions.clipped(snapshot.runs[max(first - 1, 0) :], since, snapshot.clock)
    epochs = entries[np.searchsorted(entries[:, ID], runs[:, RUN_ID]), EPOCH]
    order = np.argsort(epochs, kind="stable")
    ids, starts = np.unique(epochs[order], return_index=True)
    return zip(ids.tolist(), (runs[own] for own in np.split(order, starts[1:])), strict=False)


def pieces_of(snapshot: Snapshot, runs: Array) -> Array:
    """Returns a piece for each trajectory of which these runs are the last."""
    ids, firsts = np.unique(runs[:, RUN_ID], return_index=True)
    known = snapshot.entries[:, ID]
    start, stop = bisect.bisect_left(known, ids[0]), bisect.bisect_right(known, ids[-1])
    pieces = snapshot.entries[start + np.searchsorted(known[start:stop], ids), :PIECE_SIZE]
    _skip_to(pieces, runs[firsts, RUN_ROW])
    # The frames that the store's stack needs must outlive the part of the epoch before a cut.
    pieces[:, FLOOR] = np.maximum(pieces[:, FLOOR], pieces[:, ROW] - stacks.history(snapshot.stack))
    return pieces


def _skip_to(entries: Array, rows: Array) -> None:
    skipped = rows - entries[:, ROW]
    entries[:, ROW] = rows
    entries[:, STEPS] -= skipped
    entries[:, START] += skipped


def amendments(entries: Array) -> bytes:
    """Returns (ID, FLAGS, FLOOR) for the few entries whose pieces may no longer tell all."""
    flags = entries[:, FLAGS]
    is_cut = flags & (LAZY | LIVE | ENDING) == LAZY
    is_amended = is_cut | (flags & HEADLESS > 0) | (entries[:, FLOOR] != entries[:, ROW])
    return np.asarray(entries[is_amended][:, [ID, FLAGS, FLOOR]], DTYPE).tobytes()


def check(table: Array) -> None:
    """Refuses pieces or entries that no store has."""
    flags, lead = table[:, FLAGS], table[:, ROW] - table[:, FLOOR]
    if len(table) and not (
        0 <= table.min() <= table[:, [ROW, STEPS, ID, START]].max() < 2**56
        and ((flags < GONE) & (flags & ENDING != ENDING)).all()
        and ((flags & LIVE == 0) | (flags & ENDING == 0)).all()
        and ((lead >= 0) & (lead <= np.minimum(table[:, START], stacks.MAX_FRAMES))).all()
        and (table[:, FLOOR] > 0).all()
    ):
        raise ValueError("its table is not valid")


def assembled(
    pieces: Array, runs: Array, amended: bytes, oldest: int, clock: int
) -> tuple[Array, Array]:
    """Returns the entries and runs that are held: those with stamps from `oldest` on."""
    check(pieces)
    if len(runs) and not 0 <= runs.min() <= runs.max() < 2**61:
        raise ValueError("its runs are not valid")
    runs = insertions.clipped(runs[np.argsort(runs[:, RUN_SEQ], kind="stable")], oldest, clock)
    by_entry = runs[np.argsort(runs[:, RUN_ID], kind="stable")]
    ids, firsts = np.unique(by_entry[:, RUN_ID], return_index=True)
    pieces = pieces[np.lexsort((pieces[:, ROW], pieces[:, ID]))]
    entries = np.zeros((len(ids), ENTRY_SIZE), np.int64)
    entries[:, :PIECE_SIZE] = pieces[np.searchsorted(pieces[:, ID], ids, side="right") - 1]
    _skip_to(entries, by_entry[firsts, RUN_ROW])  # Back to its first step that is held.
    entries[:, FLOOR] = entries[:, ROW]

    ends = by_entry[:, RUN_ROW] + by_entry[:, RUN_COUNT]
    following = np.roll(by_entry[:, RUN_ROW], -1)
    following[np.roll(firsts, -1) - 1] = entries[:, ROW] + entries[:, STEPS]
    is_in_order = (insertions.ends_of(runs[:-1]) <= runs[1:, RUN_SEQ]).all()
    if not (is_in_order and (entries[:, ID] == ids).all() and (ends == following).all()):
        raise ValueError("its runs do not match its trajectories")

    changes = np.frombuffer(amended, DTYPE).reshape(-1, 3)
    at = np.searchsorted(ids, changes[:, 0])
    entries[at, FLAGS], entries[at, FLOOR] = changes[:, 1], changes[:, 2]
    check(entries)
    if len(entries):
        _keep_to_saved_rows(entries, np.array(ranges_of(pieces)))
    _link(entries)
    return entries, runs


def _keep_to_saved_rows(entries: Array, saved: Array) -> None:
    """No entry may read a row that no part holds, which would pass for a frame of zeros."""
    starts, stops = saved[np.searchsorted(saved[:, 0], entries[:, ROW], side="right") - 1].T
    if ((entries[:, ROW] < starts) | (entries[:, ROW] + entries[:, STEPS] >= stops)).any():
        raise ValueError("a trajectory's rows are missing")
    entries[:, FLOOR] = np.maximum(entries[:, FLOOR], starts)


def _link(entries: Array) -> None:
    """Joins each entry to the one after its cut, with which alone it may share a row."""
    order = np.argsort(entries[:, ROW], kind="stable")
    before, after = entries[order[:-1]], entries[order[1:]]
    gaps = after[:, ROW] - before[:, ROW] - before[:, STEPS]
    is_cut = (gaps == 0) & (before[:, EPISODE] == after[:, EPISODE])
    if ((gaps < 1) & ~is_cut).any() or (after[is_cut, ID] <= before[is_cut, ID]).any():
        raise ValueError("its trajectories overlap")
    entries[order[:-1][is_cut], NEXT] = after[is_cut, ID]


def check_counters(entries: Array, lane_ends: Sequence[int], next_id: int) -> None:
    ends = np.array(lane_ends, np.int64)
    is_valid = (ends // LANE_ROWS == np.arange(len(ends))).all() and (
        entries[:, ID] < next_id
    ).all()
    if (
        not is_valid
        or (entries[:, ROW] + entries[:, STEPS] >= ends[entries[:, ROW] // LANE_ROWS]).any()
    ):
        raise ValueError("its trajectories lie beyond its counters")
