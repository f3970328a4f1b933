"""The mean, deviation and range of a store's values, read a little at a time."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rltask.datasets.derived import store_of
from rltask.episodes import trajectory
from rltask.errors import InvalidData, NotEnoughData
from rltask.replay import ReplayStore, core_of
from rltask.store import WholeEpisodes, merged_ranges
from rltask.task import RLTask
from rltask.values import checks, fields, nest, selection
from rltask.values.fields import Array

_MEMBERS = ("observations", "actions", "dist_inputs", "rewards", "returns", "extras")
_AT_ONCE = 1 << 16  # Values, which then stay in the cache.


class Statistics(NamedTuple):
    """What `statistics` returns. All but the count are float64, shaped as one step's value."""

    mean: Any
    std: Any  # Of the population: sqrt(mean((x - mean) ** 2)).
    min: Any
    max: Any
    count: int  # type: ignore[assignment]  # The steps that have a value.


def statistics(store: ReplayStore | RLTask, path: str = "observations") -> Statistics:
    """Returns the statistics of a field, or of a part such as "observations/state", over steps.

    Final observations are not steps, and frames are single. Text, bytes and lists are left out,
    and so are the zeros of steps that lack their extras, `dist_inputs` or an absent part.
    """
    [path] = selection.checked([path], _MEMBERS, "path") or ()
    member, episodes = path.partition("/")[0], WholeEpisodes(core_of(store_of(store)))
    held, snapshot = episodes.trajectories, episodes.snapshot
    schema, table = snapshot.columns.schema, snapshot.trajectories
    steps = snapshot.columns.held_of(merged_ranges(table.row, table.row + table.steps))
    names = [n for n in (member, "annotations" * (member == "extras")) if n in schema.fields]
    if not (steps.n_rows and names):
        raise NotEnoughData(f"The store has no step with {member}. Add some first.")
    numbered = [schema.fields[name].structure.build(iter(schema.spans[name])) for name in names]
    part, indexes = nest.flatten(numbered[0] | numbered[1] if names[1:] else numbered[0], path)
    leaves = dict(zip(part.addresses(), indexes, strict=True))
    [top] = selection.addresses_of([path], member, leaves, "path", path)
    for key in top:
        part = part.children[part.keys.index(key)]

    def of_leaf(address: nest.Address) -> Statistics | None:
        if (column := schema.columns[leaves[address]]).dtype.hasobject:
            return None
        if column.dtype.kind == "c":
            raise InvalidData(f"{column.path} is complex. Ask for the paths of real numbers.")
        flags = [*schema.spans.get(fields.MARKS.get(column.field, ""), ())]
        for depth, key in enumerate(address if member == "observations" else ()):
            flag = leaves.get((*address[:depth], f"{key}_present"))
            if flag is not None and (own := schema.columns[flag]).dtype == bool and not own.shape:
                flags.append(flag)
        has = np.logical_and.reduce([np.ones(steps.n_rows, bool), *map(steps.whole, flags)])
        if member == "returns":  # A writer's are calculated when they are read.
            returns = [trajectory.record_of(each).fields[member].columns[0] for each in held]
            return _of_rows([np.concatenate(returns)], has, ())
        return _of_rows(steps.read(leaves[address]), has, column.shape)

    each = [of_leaf(top + address) for address in part.addresses()]
    if not any(each):
        raise checks.refuse("path", path, "that has only text, bytes or lists. Name numbers.")
    *members, counts = zip(*filter(None, each), strict=True)
    if not max(counts):
        raise NotEnoughData(f"The store has no step with {path}. Add some first.")
    numeric = part.only(map(bool, each))
    return Statistics._make([*(numeric.build(iter(own)) for own in members), max(counts)])


def _of_rows(pieces: Iterable[Array], has: Array, shape: tuple[int, ...]) -> Statistics:
    """Merges the mean and the squared deviations of each run of rows into those so far.

    Values are taken less the first, so a large offset costs no digits and a constant has std 0.
    """
    size = math.prod(shape)
    rows = max(_AT_ONCE // max(size, 1), 8)
    origin, mean, squares = np.zeros((3, *shape))
    low, high, count = np.full(shape, np.inf), np.full(shape, -np.inf), 0
    with np.errstate(all="ignore"):  # NaN and inf among the values show in the results.
        for run in (piece[at : at + rows] for piece in pieces for at in range(0, len(piece), rows)):
            own, has = has[: len(run)], has[len(run) :]
            values = np.array(
                run if own.all() else run[own], float, order="F" if size < 64 else "C"
            )
            if n := len(values):
                low, high = np.minimum(low, values.min(0)), np.maximum(high, values.max(0))
                origin = origin if count else np.nan_to_num(values[0], posinf=0, neginf=0)
                values -= origin
                values -= (middle := values.mean(0))
                gap, count = middle - mean, count + n
                mean += gap * (n / count)
                squares += np.square(values, out=values).sum(0) + gap**2 * (n - n * n / count)
        return Statistics(origin + mean, np.sqrt(squares / count), low[()], high[()], count)
