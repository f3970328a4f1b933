"""Where the episodes of a table of steps end, and how. It knows no file and no store."""

from collections.abc import Sequence

import numpy as np

from rltask.datasets.marks import Kind, Mark
from rltask.errors import InvalidData
from rltask.values import checks
from rltask.values.fields import Array

LONGEST_UNMARKED = 1000  # D4RL's time limit. A longer run with no end is likely several episodes.

_TIMEOUTS = (Kind.TIMEOUT, Kind.NOT_TERMINAL)
_LISTINGS = (Kind.DONE, Kind.END, Kind.START, Kind.EPISODE, Kind.LENGTHS)
_REMEDY = "Make terminals and timeouts say where the episodes end, and drop or rename that entry."


def find(
    terminals: Array, marks: Sequence[Mark], jumps: Array | None, max_episode_steps: int | None
) -> tuple[Array, Array]:
    """Returns the row after each episode's last, and whether the episode is terminated.

    No episode runs on across a mark: each one ends episodes, or agrees with those that do, or
    is refused.

    Args:
        terminals: bool[N].
        jumps: bool[N], where the next observation is not the following row's, if that is known.
    """
    ends = _stated(terminals, marks, jumps)
    if max_episode_steps:
        rows = np.arange(len(ends))
        firsts = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
        ends |= (rows - firsts + 1) % max_episode_steps == 0
    stops = np.flatnonzero(ends) + 1
    lengths = np.diff(stops, prepend=0)
    for mark in marks:
        _check(mark, terminals, ends, lengths)
    shows_timeouts = jumps is not None or max_episode_steps or _tell_timeouts(marks, terminals)
    if not shows_timeouts and (longest := lengths.max(initial=0)) > LONGEST_UNMARKED:
        raise InvalidData(
            f"The {longest:,} steps from row {stops[lengths.argmax()] - longest:,} have no end, "
            "and the data has neither timeouts nor next_observations to show one. Add timeouts, "
            "or give the environment's time limit as max_episode_steps (--max-episode-steps), "
            "which is 1000 for D4RL's MuJoCo tasks."
        )
    terminated = (terminals & ~_union(marks, [Kind.NOT_TERMINAL], len(ends)))[stops - 1]
    lost = np.count_nonzero((lengths == 1) & ~terminated) * (jumps is None)
    if lost > max(len(ends) // 2, 1):
        raise InvalidData(
            f"By {[mark.name for mark in marks] or 'max_episode_steps'}, {lost:,} of the "
            f"{len(ends):,} rows are episodes of one step, which without next_observations would "
            "be lost. Add those, or drop or rename the entry that marks no episodes."
        )
    return stops, terminated


def _union(marks: Sequence[Mark], kinds: Sequence[Kind], n: int) -> Array:
    ends = np.zeros(n, bool)
    for mark in marks:
        if mark.kind in kinds:
            ends |= mark.ends
    return ends


def _stated(terminals: Array, marks: Sequence[Mark], jumps: Array | None) -> Array:
    """Returns bool[N]: the rows with which the data says that an episode ends."""
    n = len(terminals)
    ends = np.zeros(n, bool) if jumps is None else jumps.copy()
    ends[-1:] = True
    if any(mark.kind is Kind.LISTED for mark in marks):
        return ends | _union(marks, [Kind.LISTED], n)
    ends |= terminals | _union(marks, _TIMEOUTS, n)
    for mark in marks:
        if mark.kind in _LISTINGS:
            if jumps is not None and any(other.name == "timeouts" for other in marks):
                problem = "ends an episode at row {}, where timeouts and next_observations go on"
                _refuse_any(mark, mark.ends & ~ends, problem)
            # One that misses terminals may be a row off, or they may be set twice at each end.
            missed = (terminals & ~mark.ends)[:-1]
            if (mark.ends & ~ends).any() or (missed & (terminals & mark.ends)[1:]).any():
                _refuse_any(mark, missed, "ends no episode at row {}, where terminals is set")
        if mark.kind is Kind.EPISODE and jumps is None:
            lasts = np.flatnonzero(mark.ends)
            finals = np.unique(mark.values[lasts][::-1].astype(str), return_index=True)[1]
            resumed = mark.ends & ~ends
            resumed[lasts[::-1][finals]] = False
            if resumed.any():
                raise InvalidData(
                    f"By {checks.brief(mark.name)}, the episode of row {resumed.argmax()} goes on "
                    "after rows of another. Sort the rows by episode and step."
                )
    return ends | _union(marks, _LISTINGS, n)


def _tell_timeouts(marks: Sequence[Mark], terminals: Array) -> bool:
    """Says whether some entry would show an episode that ended without a terminal."""
    return any(
        mark.kind in (*_TIMEOUTS, Kind.LISTED, *_LISTINGS)
        and (mark.kind is not Kind.DONE or (mark.ends & ~terminals)[:-1].any())
        for mark in marks
    )


def _check(mark: Mark, terminals: Array, ends: Array, lengths: Array) -> None:
    """Refuses a mark that disagrees with the episodes."""
    kind, values = mark.kind, mark.values
    if kind is Kind.TERMINAL:
        _refuse_any(mark, mark.ends != terminals, "differs from terminals at row {}")
    elif kind is Kind.VALID:
        _refuse_any(mark, mark.ends, "says that row {} is no step")
    elif kind is not Kind.EITHER or (mark.ends & ~np.roll(ends, 1)).any():  # It may mark starts.
        _refuse_any(mark, mark.ends & ~ends, "marks a boundary at row {}, where the data goes on")
    if mark.name == "masks":  # OGBench's are 0 at terminals, and its `terminals` are timeouts.
        _refuse_any(mark, terminals & ~mark.ends, "says that row {} is no terminal, yet it is set")
    if kind is Kind.LIMIT and 0 < values.max(initial=0) < lengths.max(initial=0):
        raise InvalidData(
            f"{checks.brief(mark.name)} is at most {values.max()}, but an episode has "
            f"{lengths.max():,} steps. Give timeouts or max_episode_steps, or rename that entry."
        )
    if kind is Kind.COUNT and len(lengths) < (count := values.max(initial=0)):
        raise InvalidData(
            f"{checks.brief(mark.name)} counts {count} episodes, but the data marks "
            f"{len(lengths):,}. {_REMEDY}"
        )


def _refuse_any(mark: Mark, rows: Array, problem: str) -> None:
    if rows.any():
        raise InvalidData(f"{checks.brief(mark.name)} {problem.format(rows.argmax())}. {_REMEDY}")
