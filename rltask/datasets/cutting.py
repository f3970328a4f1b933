"""Checking N rows of steps, and cutting them into a store's episodes where their ends are known."""

import itertools
import re
from typing import Any

import numpy as np

from rltask.datasets import sizes
from rltask.episodes import trajectory
from rltask.episodes.trajectory import TERMINATED, TRUNCATED, Record
from rltask.errors import InvalidData
from rltask.replay import ReplayStore
from rltask.values import cells, checks, fields, joining
from rltask.values.fields import Array, Field, Fields

_BYTES_AT_ONCE, _EPISODES_AT_ONCE = 1 << 20, 1024
_SPELT_NUMBERS = re.compile(r"[\[(][-+.,e\d\s\[\]]*\d[.\s\]]*[\])]|-?\d+\.\d+(e[-+]?\d+)?")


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
    """Adds the episodes of fields that have passed `check_steps`, a few at a time.

    Args:
        stops: int64[E], the row after each episode's last.
        terminated: bool[E]. The others are truncated.
    """
    rest = fields.marked(_with_sound_values(steps, stops, terminated))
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


def _with_sound_values(steps: Fields, stops: Array, terminated: Array) -> Fields:
    """Returns the steps with float32 rewards, or refuses values that no step should have.

    A row that gives only a final observation may have any action and reward.
    """
    is_step = np.ones(len(steps["observations"].columns[0]), bool)
    is_step[stops - 1] = terminated | ("next_observations" in steps)
    given = steps.get("rewards")
    rewards = fields.as_array(given.as_nest(), "rewards") if given else np.zeros(len(is_step))
    if rewards.size != len(is_step):
        raise InvalidData(f"rewards has shape {rewards.shape}, but it must be one to a row.")
    rewards = fields.as_float32("rewards", np.where(is_step, rewards.ravel(), 0))
    for name in ("observations", "next_observations", "actions"):
        if name in steps:
            check_values(name, steps[name], is_step | (name != "actions"))
    return steps | {"rewards": fields.plain(rewards)}


def _is_finite(column: Array, axis: tuple[int, ...] | None) -> Any:
    return np.isfinite(column.min(axis, initial=0)) & np.isfinite(column.max(axis, initial=0))


def check_values(name: str, field: Field, is_used: Array) -> None:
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
