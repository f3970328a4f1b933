"""From a table with one row for each step to a store."""

import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltask.datasets import jumps, marks, runs, sizes, tables
from rltask.episodes import trajectory
from rltask.episodes.trajectory import TERMINATED, TRUNCATED, Record
from rltask.errors import InvalidData
from rltask.replay import ReplayStore
from rltask.values import cells, checks, fields, joining
from rltask.values.fields import Array, Field, Fields

Names = str | Sequence[str] | Mapping[str, str]

_BYTES_AT_ONCE, _EPISODES_AT_ONCE = 1 << 20, 1024
_SPELT_NUMBERS = re.compile(r"[\[(][-+.,e\d\s\[\]]*\d[.\s\]]*[\])]|-?\d+\.\d+(e[-+]?\d+)?")


def from_steps(
    columns: Any,
    *,
    episodes: Names,
    observations: Names,
    actions: Names,
    rewards: str | None = None,
    terminated: str | bool | None = None,
    next_observations: Names | None = None,
    gamma: float = 0.99,
    **settings: Any,
) -> ReplayStore:
    """Returns a store with the episodes of a table that has one row for each step, in epoch 0.

    Arguments name columns. A list of names makes a dict, and so does {key: name}. The other
    columns become extras.

    Args:
        columns: A dict of columns, a pandas DataFrame or an Arrow table.
        episodes: An episode is a run of rows with one value here.
        rewards: They are 0 without it.
        terminated: Says on an episode's last row whether it terminates. True: all of them do.
        next_observations: Without them an episode lacks its final observation. After a terminal
            step the one before stands in. Otherwise the last step is dropped, and its observation
            is the final one.
        settings: The store's other arguments, such as `stack` and `seed`.
    """
    known = inspect.signature(ReplayStore).parameters
    for name in settings.keys() - known.keys():
        hint = checks.did_you_mean(name, [*known, *inspect.signature(from_steps).parameters])
        remedy = "An episode that does not terminate is truncated, and other columns are extras."
        problem = f"from_steps has no such argument.{hint}"
        raise checks.refuse(name, settings[name], f"{problem} {remedy}")
    store = ReplayStore(gamma=gamma, **settings)
    given = {"episodes": episodes, "observations": observations, "actions": actions}
    optional = {"rewards": rewards, "next_observations": next_observations}
    given |= {name: own for name, own in optional.items() if own is not None}
    if not isinstance(terminated, bool | np.bool_ | None):
        given["terminated"] = terminated
    with sizes.fitting("The table"):
        table, index = tables.opened(columns)
        steps = _fields(table, given, getattr(getattr(columns, "index", None), "names", ()))
        n = len(np.atleast_1d(steps["episodes"].columns[0]))
        check_steps(steps, n, "episode ids")
        ids, flags = steps.pop("episodes"), steps.pop("terminated", None)
        _check_values("episodes", ids, np.ones(n, bool))
        lasts, others = runs.ends_of(ids), _scalars(steps.get("extras"))
        terminals = lasts & bool(terminated)
        if flags:
            terminals = marks.flags(str(terminated), flags.as_nest(), n)
            runs.check_ending(str(terminated), terminals, lasts)
            for path, values in others.items():
                if marks.kind_of(path) is marks.Kind.NOT_TERMINAL:
                    terminals &= ~marks.flags(path, values, n)
        following, terminals = steps.get("next_observations"), terminals & lasts
        ends = lasts | jumps.find(steps["observations"], following) if following else lasts
        if 2 * (cuts := np.count_nonzero(ends & ~lasts)) > (pairs := np.count_nonzero(~lasts)):
            raise checks.refuse(
                "next_observations",
                next_observations,
                f"in {cuts:,} of {pairs:,} rows it is not the observation of the episode's next "
                "row. Name the columns in the order of the observations, and sort the rows by "
                "episode and step. If they are lone transitions, give each an id of its own.",
            )
        runs.check(ids, others, index, lasts, ends)
        is_step = ~ends | terminals | bool(following)
        if (lost := np.count_nonzero(~is_step & np.roll(ends, 1))) > n // 2:
            raise InvalidData(
                f"By episodes={checks.brief(episodes)}, {lost:,} of the {n:,} rows are episodes of "
                "one step, which would be lost. Give terminated or next_observations."
            )
        steps["rewards"] = _rewards(steps.get("rewards"), is_step)
        for name in ("observations", "next_observations", "actions"):
            if name in steps:
                _check_values(name, steps[name], is_step | (name != "actions"))
        add_steps(store, steps, np.flatnonzero(ends) + 1, terminals[ends])
    return store


def _fields(table: dict[Any, Any], given: Mapping[str, Any], in_index: Sequence[Any]) -> Fields:
    """Returns the field that each argument names, and the rest as extras."""
    unused, nests = dict(table), dict[str, Any]()

    def read(argument: str, name: Any) -> Any:
        if not isinstance(name, str | int) or name not in table:
            hint = checks.did_you_mean(name, map(str, table))
            if isinstance(name, str) and name in in_index:
                hint = " That is in the frame's index, so call reset_index() first."
            known = f"there is no column {checks.brief(name)}.{hint}"
            raise checks.refuse(argument, given[argument], f"{known} It has {list(table)[:40]}.")
        unused.pop(name, None)
        column = tables.read(table[name], str(name))
        if not (leaves := fields.from_leaves(argument, column).columns):
            raise InvalidData(f"{checks.brief(name)} has only nulls. Name another as {argument}.")
        if leaves[0].shape[:1] == (0,):
            raise InvalidData(f"{checks.brief(name)} has no rows. Did a filter match nothing?")
        return column

    for argument, names in given.items():
        if argument in ("rewards", "terminated") and isinstance(names, list | tuple | Mapping):
            raise checks.refuse(argument, names, "it must be the name of one column.")
        if isinstance(names, list | tuple) and all(isinstance(n, str | int) for n in names):
            keys = given["observations"] if argument == "next_observations" else names
            is_paired = isinstance(keys, list | tuple | Mapping) and len(keys) == len(names)
            names = dict(zip(keys if is_paired else names, names, strict=True))
        if isinstance(names, Mapping) and names:
            nests[argument] = {key: read(argument, name) for key, name in names.items()}
        else:
            nests[argument] = read(argument, names)
    nests["extras"] = {name: tables.read(column, str(name)) for name, column in unused.items()}
    found = {name: _without_nulls(name, own) for name, own in nests.items()}
    return {name: field for name, field in found.items() if field.columns}


def _without_nulls(name: str, nested: Any) -> Field:
    field = fields.from_leaves(name, nested)
    return Field(field.structure.only(itertools.repeat(True)), field.columns)


def _scalars(extras: Field | None) -> dict[str, Array]:
    """Returns by their paths the columns that have one value in each row."""
    pairs = zip(extras.structure.paths(""), extras.columns, strict=True) if extras else ()
    return {path[1:]: column.ravel() for path, column in pairs if column.size == len(column)}


def _rewards(given: Field | None, is_step: Array) -> Field:
    """A row that gives only a final observation may have any reward."""
    rewards = fields.as_array(given.as_nest(), "rewards") if given else np.zeros(len(is_step))
    if rewards.size != len(is_step):
        raise InvalidData(f"rewards has shape {rewards.shape}, but it must be one to a row.")
    return fields.plain(fields.as_float32("rewards", np.where(is_step, rewards.ravel(), 0)))


def _is_finite(column: Array, axis: tuple[int, ...] | None) -> Any:
    return np.isfinite(column.min(axis, initial=0)) & np.isfinite(column.max(axis, initial=0))


def _check_values(name: str, field: Field, is_used: Array) -> None:
    """Refuses what a table makes of a missing number, and what a CSV file makes of an array."""
    for path, column in zip(field.structure.paths(name), field.columns, strict=True):
        if column.dtype.kind == "f" and not _is_finite(column, None):
            rows = ~_is_finite(column, tuple(range(1, column.ndim))) & is_used
            if rows.any():
                kind = "null or NaN" if np.isnan(column[rows.argmax()]).any() else "infinite"
                problem = f"{path} is {kind} at row {rows.argmax()}."
                raise InvalidData(f"{problem} Replace it, or drop that row's episode.")
        if name != "episodes" and cells.kind_of(column.dtype) == "text":
            texts = cells.contents(column[:100])
            if texts and all(_SPELT_NUMBERS.fullmatch(text[:10_000]) for text in texts):
                problem = f"{path} is text that spells numbers, such as {checks.brief(texts[0])}."
                raise InvalidData(f"{problem} Parse the column into numbers or arrays.")


def check_steps(steps: Fields, n: int, counted: str) -> None:
    """Refuses fields that have not n rows, and next observations that are unlike the others."""
    for name, field in steps.items():
        for path, column in zip(field.structure.paths(name), field.columns, strict=True):
            if column.shape[:1] != (n,):
                raise InvalidData(f"{path} has shape {column.shape}, but there are {n} {counted}.")
    if following := steps.get("next_observations"):
        seen = steps["observations"]
        shapes = [(f.structure, [c.shape for c in f.columns]) for f in (following, seen)]
        if shapes[0] != shapes[1]:
            raise InvalidData(
                f"next_observations has shapes {shapes[0][1]} and observations {shapes[1][1]}, "
                "but both must have the same structure and shapes."
            )
        joining.check_layout("next_observations", seen, following)
        # This refuses pixels beside floats on another scale.
        if any(column.dtype == np.uint8 for column in (*seen.columns, *following.columns)):
            joining.joint_dtypes("observations", seen, [following], lambda i: [seen.columns[i]], ())


def add_steps(store: ReplayStore, steps: Fields, stops: Array, terminated: Array) -> None:
    """Adds the episodes of checked fields, a few at a time. Each ends before its row of `stops`."""
    rest = fields.marked(steps)
    seen, following = rest.pop("observations"), rest.pop("next_observations", None)
    finals, lengths = following or seen, np.diff(stops, prepend=0)
    pairs = zip(seen.columns, finals.columns, strict=True)
    width = sum(max(a[:1].nbytes, b[:1].nbytes) for a, b in pairs)
    width += sum(column[:1].nbytes for field in rest.values() for column in field.columns)
    sizes.check_room(width * (lengths + 1), lengths)
    counts = lengths - (~terminated & (following is None))
    starts, stops, counts, terminated = (
        own[counts > 0] for own in (stops - lengths, stops, counts, terminated)
    )
    # The first goes alone, and sets up the columns for the rest.
    turns = starts * width // _BYTES_AT_ONCE + (np.arange(len(starts)) - 1) // _EPISODES_AT_ONCE
    for a, b in itertools.pairwise([*np.unique(turns, return_index=True)[1], len(turns)]):
        n, first, stop = counts[a:b], starts[a], stops[b - 1]
        lasts = Field(finals.structure, tuple(c[stops[a:b] - 1] for c in finals.columns))
        shown = joining.concatenated("observations", [seen.rows(first, stop), lasts])
        rows, final_rows = fields.expand(starts[a:b] - first, n + 1), (n + 1).cumsum() - 1
        rows[final_rows] = stop - first + np.arange(b - a)
        shown = Field(shown.structure, tuple(column[rows] for column in shown.columns))
        endings, added = np.where(terminated[a:b], TERMINATED, TRUNCATED), []
        for start, count, final, ending in np.stack(
            [starts[a:b], n, final_rows, endings], 1
        ).tolist():
            held = {name: field.rows(start, start + count) for name, field in rest.items()}
            held["observations"] = shown.rows(final - count, final + 1)
            added.append(trajectory.from_record(Record(held, count, ending)))
        store.add(added)
