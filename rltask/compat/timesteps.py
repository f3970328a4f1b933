"""TimeStepBatch, and how one is made of the store's fields."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes import stacks, trax_masks
from rltask.episodes.trajectory import OPEN, Record, Trajectory
from rltask.errors import InvalidData
from rltask.values import checks, joining, nest
from rltask.values.fields import Array, Field

# An extra that only converted steps have: whether `timestep_to_np` has changed their `done`.
DONE_CHANGED = "done_changed"
MASK_BYTES = 24  # For each position's masks and `done`, with what it takes to make them.
FIELDS = ("observations", "actions", "dist_inputs", "rewards", "returns", "extras")


class EnvInfo(NamedTuple):
    """Whether the action mattered, and whether what follows the step is discounted."""

    control_mask: Any = 1
    discount_mask: Any = 1


class TimeStepBatch(NamedTuple):
    """One step, a slice of shape [L, ...], or a batch of slices of shape [B, L, ...].

    `done` marks an episode's last step, be it terminated or truncated, and a margin.
    """

    observation: Any
    action: Any
    reward: Any
    done: Any
    mask: Any
    dist_inputs: Any
    env_info: Any = EnvInfo()
    return_: Any = None


def step_at(trajectory: Trajectory, t: int) -> TimeStepBatch:
    observation, action, reward, dist_inputs, return_ = trajectory[t]
    step = trajectory[t : t + 1]
    extras, done = step.extras or {}, step.terminated or step.truncated
    mask, *masks = (1 - extras[n][0].item() if n in extras else 1 for n in trax_masks.NAMES)
    env_info = EnvInfo(*masks)
    return TimeStepBatch(observation, action, reward, done, mask, dist_inputs, env_info, return_)


def extras_of(step: TimeStepBatch) -> dict[str, Any] | None:
    if not isinstance(step.env_info, tuple) or len(step.env_info) != 2:
        raise InvalidData(f"env_info is {checks.brief(step.env_info)}, but it must be an EnvInfo.")
    return trax_masks.as_extras(step.mask, *step.env_info)


def assembled(members: Sequence[Any], is_step: Array, done: Array) -> TimeStepBatch:
    """Takes the padded FIELDS in their order, and a float32 that is 1 on steps."""
    observations, actions, dist_inputs, rewards, returns, extras = members
    extras = extras if isinstance(extras, Mapping) else {}
    mask, control, discount = (
        (is_step - extras[name]).astype(np.float32) if name in extras else is_step.copy()
        for name in trax_masks.NAMES
    )
    if DONE_CHANGED in extras:
        done ^= extras[DONE_CHANGED]
    env_info = EnvInfo(control, discount)
    return TimeStepBatch(observations, actions, rewards, done, mask, dist_inputs, env_info, returns)


def done_of(steps: Array, widths: Array, has_ended: Array, width: int) -> Array:
    """Returns bool[B, width], for slices of so many steps, and so many positions in all."""
    done = np.zeros((len(steps), width), bool)
    if len(rows := np.flatnonzero(has_ended | (steps < widths))):
        t = np.arange(width)
        done[rows] = (t >= (steps - has_ended)[rows, None]) & (t < widths[rows, None])
    return done


def joined(slices: Sequence[Record], widths: Sequence[int], width: int) -> TimeStepBatch:
    """Returns slices that are not in a store as one batch, as the gather would.

    Each has so many positions. Those past its last observation are a blank margin.
    """
    steps = np.array([piece.steps for piece in slices])
    members = []
    for name in FIELDS:
        parts = [_rows(piece, name, n) for piece, n in zip(slices, widths, strict=True)]
        members.append(_padded(name, parts, width))
    has_ended = np.array([piece.ending != OPEN for piece in slices])
    is_step = (np.arange(width) < steps[:, None]).astype(np.float32)
    return assembled(members, is_step, done_of(steps, np.array(widths), has_ended, width))


def _rows(piece: Record, name: str, n: int) -> Field | None:
    field = piece.fields.get(name)
    if field and name == "observations" and piece.stack:
        frames = joining.concatenated(name, [piece.earlier, field]) if piece.earlier else field
        field = stacks.stacked(piece.stack, frames, len(field.columns[0]))
    return field and field.rows(0, n)


def _padded(name: str, parts: Sequence[Field | None], width: int) -> Any:
    if not (given := [part for part in parts if part]):
        return None
    rows = given[0] if len(given) == 1 else joining.concatenated(name, given)
    counts = np.array([len(part.columns[0]) if part else 0 for part in parts])
    is_held = np.arange(width) < counts[:, None]
    columns = [np.zeros((*is_held.shape, *c.shape[1:]), c.dtype) for c in rows.columns]
    for target, column in zip(columns, rows.columns, strict=True):
        target[is_held] = column
    return Field(rows.structure, tuple(columns)).as_nest()


def first_of(batch: TimeStepBatch) -> TimeStepBatch:
    """Returns a batch's first slice."""

    def first(member: Any) -> Any:
        if isinstance(member, np.ndarray):
            return member[0]
        structure, leaves = nest.flatten(member, "a slice")
        return structure.build(leaf[0] for leaf in leaves)

    return TimeStepBatch._make(map(first, batch))
