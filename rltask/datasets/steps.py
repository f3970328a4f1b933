"""From a table with one row for each step to a store."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltask.datasets import jumps, marks, runs, sizes, tables
from rltask.datasets.cutting import add_steps, check_steps, check_values
from rltask.errors import InvalidData
from rltask.replay import ReplayStore
from rltask.values import checks, fields
from rltask.values.fields import Array, Field, Fields

Names = str | Sequence[str] | Mapping[str, str]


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
        check_values("episodes", ids, np.ones(n, bool))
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
        lost = np.count_nonzero(ends & np.roll(ends, 1) & ~terminals)
        if not following and lost > n // 2:
            raise InvalidData(
                f"By episodes={checks.brief(episodes)}, {lost:,} of the {n:,} rows are episodes of "
                "one step, which would be lost. Give terminated or next_observations."
            )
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
