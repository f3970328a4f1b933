"""A write's values, when the kernel cannot take them as they are: checked, and fitted to a schema.

A `lead` is the shape that every value begins with: (), (times,), (n_envs,) or (times, n_envs).
"""

import math
from typing import Any

import numpy as np

from rltask.episodes import trajectory
from rltask.errors import InvalidData
from rltask.kernel import layout
from rltask.kernel.layout import Step
from rltask.store.columns.columns import Columns
from rltask.store.storage import Storage
from rltask.values import checks, fields
from rltask.values.fields import Array, Field, Fields

Lead = tuple[int, ...]
_ONE_NUMBER = fields.plain(np.zeros(1, np.float32))


def _axes(lead: Lead, is_rollout: bool) -> str:
    return " and ".join(["time"] * is_rollout + ["environment"] * (len(lead) - is_rollout))


def as_rows(given: dict[str, Field | None], lead: Lead, is_rollout: bool = False) -> Fields:
    """Returns fields with one row axis in place of their lead."""
    rows, n = {}, math.prod(lead)
    for name, field in ((name, field) for name, field in given.items() if field):
        for leaf, column in enumerate(field.columns):
            if column.shape[: len(lead)] != lead:
                wanted = f"first axes of {lead}" if lead[1:] else f"a first axis of {lead[0]}"
                raise InvalidData(
                    f"{field.structure.paths(name)[leaf]} has shape {column.shape}, but it needs "
                    f"{wanted}: one row for each {_axes(lead, is_rollout)}."
                    + " A tuple is a nest: give a list or an array."
                    * (field.structure.kind == "tuple")
                )
        columns = (column.reshape(n, *column.shape[len(lead) :]) for column in field.columns)
        rows[name] = Field(field.structure, tuple(columns))
    return rows


def each(name: str, value: Any, lead: Lead, is_rollout: bool = False) -> Array:
    """Returns one real number for each step, in the shape of the lead."""
    array = fields.as_array(value, name)
    if (array.shape != lead if lead else array.size != 1) or array.dtype.kind == "c":
        wanted = f"have shape {lead}: one value for each {_axes(lead, is_rollout)}"
        raise InvalidData(
            f"{name} is {checks.brief(value)}{f', of shape {array.shape}' * bool(array.ndim)}, "
            f"but it must {wanted if lead else 'be one number'}."
        )
    return array.reshape(lead)


def flags(name: str, value: Any, lead: Lead, is_rollout: bool = False, read: Any = True) -> Array:
    """Returns booleans in the shape of the lead, which are false where they are not `read`."""
    if np.isscalar(value) and value == 0:
        return np.zeros(lead, bool)
    given = each(name, value, lead, is_rollout)
    given = given if read is True else np.where(read, given, False)
    return given if given.dtype.kind == "b" else fields.as_flags(name, given)


def checked_signals(
    lead: Lead,
    reward: Any,
    terminated: Any,
    truncated: Any,
    is_rollout: bool = False,
    read: Any = True,
) -> tuple[Array, Array, Array]:
    """Returns the rewards and the two flags as arrays, or says what is wrong."""
    if not lead and read:
        reward, read = fields.as_scalar("reward", reward), True
        terminated = fields.as_flag("terminated", terminated)
        truncated = fields.as_flag("truncated", truncated)
    if (reward := each("reward", reward, lead, is_rollout)).dtype.char not in "fd":
        reward = reward.astype(np.float64)
    return (
        reward if read is True else np.where(read, reward, 0),
        flags("terminated", terminated, lead, is_rollout, read),
        flags("truncated", truncated, lead, is_rollout, read),
    )


def checked(step: Step, lead: Lead) -> Step:
    """Returns it with arrays for its rewards and flags, which are zero where the mask is."""
    is_rollout = step.times is not None
    mask = None if step.mask is None else flags("mask", step.mask, lead, is_rollout)
    signals = step.reward, step.terminated, step.truncated
    reward, ended, cut = checked_signals(lead, *signals, is_rollout, True if mask is None else mask)
    return step._replace(reward=reward, terminated=ended, truncated=cut, mask=mask)


def observations(
    value: Any, lead: Lead, name: str = "observations", is_rollout: bool = False
) -> Fields:
    return {"observations": as_rows({name: fields.required(name, value)}, lead, is_rollout)[name]}


def rows_of(step: Step, lead: Lead) -> list[Fields]:
    """Returns a `checked` step's fields, after those of its resets if it makes any."""
    is_rollout = step.times is not None
    own = as_rows(trajectory.split_step(*step[: len(layout.STEP_FIELDS)]), lead, is_rollout)
    own = fields.marked(only(own, step.mask)) | {"rewards": _ONE_NUMBER, "returns": _ONE_NUMBER}
    if step.reset_observations is None:
        return [own]
    resets = observations(step.reset_observations, lead, "reset_observation", is_rollout)
    ends = step.terminated | step.truncated
    return [only(resets, ends), own] if ends.any() else [own]


def only(rows: Fields, is_read: Array | None) -> Fields:
    """Replaces the rows that are not read by one that is, so that they cannot widen a column."""
    if is_read is None or is_read.all():
        return rows
    at = np.where(is_read.ravel(), np.arange(is_read.size), is_read.argmax())
    return {n: Field(f.structure, tuple(c[at] for c in f.columns)) for n, f in rows.items()}


def admitted(
    storage: Storage, incoming: list[Fields], leads: list[Lead]
) -> tuple[Columns, list[dict[str, Any]]]:
    """Returns columns whose schema takes some rows, and those in its form, with their leads."""
    columns, completed = storage.columns.admitting(incoming, storage.ranges, storage.narrowed)

    def nested(name: str, field: Field | None, lead: Lead) -> Any:
        rows = columns.schema.cast(name, field) if field else []
        leaves = (leaf.reshape(lead + leaf.shape[1:]) for leaf in rows)
        return field and columns.schema.fields[name].structure.build(leaves)

    return columns, [
        {name: nested(name, own.get(name), lead) for name in layout.STEP_FIELDS}
        for own, lead in zip(completed, leads, strict=True)
    ]
