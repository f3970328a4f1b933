"""The batches that streams give, and what the gather writes to each of their members."""

from typing import Any, NamedTuple

from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.store import Kind, Member, Window
from rltask.values import summaries
from rltask.values.fields import GAPS

Members = dict[str, Member | None]


class SliceBatch(NamedTuple):
    """B slices of width L. Every member is [B, L, ...] but two, which are [B, ...]."""

    observations: Any
    actions: Any
    dist_inputs: Any
    rewards: Any
    returns: Any
    mask: Any
    terminated: Any
    truncated: Any
    extras: Any
    keys: Any
    weights: Any  # [B]
    last_observations: Any  # [B, ...]
    has_dist_inputs: Any = None  # False where zeros stand in. None if no step has any.
    has_extras: Any = None
    step_numbers: Any = None  # int32: each step's number in its episode.
    step_discounts: Any = None  # Each step's own discount. None if no step has been given one.

    __repr__ = summaries.of_batch  # type: ignore[misc]


class PackedBatch(NamedTuple):
    """B rows of width L, each of trajectories end to end. Every member but one is [B, L, ...]."""

    observations: Any
    actions: Any
    dist_inputs: Any
    rewards: Any
    returns: Any
    mask: Any  # 1 on a step. 0 on a final state, and on padding.
    terminated: Any
    truncated: Any
    extras: Any
    keys: Any
    weights: Any  # [B]
    segments: Any  # int32: 1, 2, ... along a row, and 0 on padding.
    first: Any  # True where a segment begins.
    has_dist_inputs: Any = None
    has_extras: Any = None
    step_numbers: Any = None
    step_discounts: Any = None

    __repr__ = summaries.of_batch  # type: ignore[misc]


class TransitionBatch(NamedTuple):
    """B steps, each with what follows it k <= n_step steps later. Every member is [B, ...].

    The n-step target is `rewards + discounts * V(next_observations)`.
    """

    observations: Any
    actions: Any
    dist_inputs: Any
    mask: Any
    extras: Any
    keys: Any
    weights: Any
    rewards: Any  # The discounted sum of the k rewards.
    steps: Any  # k
    next_observations: Any
    terminated: Any
    discounts: Any  # gamma ** k times the steps' own discounts, or 0 if terminated.
    next_actions: Any  # These three are None without `next_step`.
    next_extras: Any
    next_mask: Any  # 1 if a step is taken in the next observation.
    stacked_rewards: Any  # None unless the stack names "rewards".
    has_dist_inputs: Any = None  # False where zeros stand in. None if no step has any.
    has_extras: Any = None
    next_has_extras: Any = None
    step_numbers: Any = None  # int32: the first step's number in its episode.

    __repr__ = summaries.of_batch  # type: ignore[misc]


class PositionBatch(NamedTuple):
    """Single positions, as `ReplayStore.read` gives them. Every member begins with their shape."""

    observations: Any
    actions: Any
    dist_inputs: Any
    rewards: Any
    returns: Any
    extras: Any
    mask: Any  # 1 on a step.
    terminated: Any
    truncated: Any
    keys: Any
    step_numbers: Any
    present: Any  # True on a step, and on a final state.
    steps_left: Any  # int32: to the final state, on which it is 0.
    has_dist_inputs: Any = None
    has_extras: Any = None
    step_discounts: Any = None

    __repr__ = summaries.of_batch  # type: ignore[misc]


def _columns(window: Window, *names: str) -> Members:
    return {name: Member(Kind.COLUMN, window, name) for name in names}


TRAJECTORY_NP: Members = {
    **_columns(Window.POSITIONS, "observations"),
    **_columns(Window.STEPS, "actions", "dist_inputs", "rewards", "returns"),
    "mask": Member(Kind.MASK, Window.STEPS),
}

SLICE: Members = {
    **TRAJECTORY_NP,
    "terminated": Member(Kind.TERMINATED, Window.STEPS),
    "truncated": Member(Kind.TRUNCATED, Window.STEPS),
    **_columns(Window.STEPS, "extras"),
    "keys": Member(Kind.KEYS, Window.STEPS),
    "weights": Member(Kind.WEIGHT, Window.FIRST),
    "last_observations": Member(Kind.COLUMN, Window.AFTER, "observations"),
    **_columns(Window.STEPS, "has_dist_inputs", "has_extras"),
    "step_numbers": Member(Kind.NUMBER, Window.STEPS),
    "step_discounts": Member(Kind.STEP_DISCOUNT, Window.STEPS, GAPS),
}

PACKED: Members = {name: SLICE.get(name) for name in PackedBatch._fields} | {
    "weights": Member(Kind.BLANK, Window.FIRST),
    "segments": Member(Kind.SEGMENT, Window.POSITIONS),
    "first": Member(Kind.BEGINS, Window.POSITIONS),
    "step_numbers": Member(Kind.NUMBER, Window.POSITIONS),
}


def transition(next_step: bool, stack: Stack | None) -> Members:
    following = {
        "next_actions": Member(Kind.COLUMN, Window.NEXT_STEP, "actions"),
        "next_extras": Member(Kind.COLUMN, Window.NEXT_STEP, "extras"),
        "next_mask": Member(Kind.MASK, Window.NEXT_STEP),
    }
    stacks_rewards = stacks.covering(stack, "rewards")
    return {
        **_columns(Window.FIRST, "observations", "actions", "dist_inputs"),
        "mask": Member(Kind.MASK, Window.FIRST),
        **_columns(Window.FIRST, "extras"),
        "keys": Member(Kind.KEYS, Window.FIRST),
        "weights": Member(Kind.WEIGHT, Window.FIRST),
        "rewards": Member(Kind.SUM, Window.FIRST, "rewards"),
        "steps": Member(Kind.COUNT, Window.FIRST),
        "next_observations": Member(Kind.COLUMN, Window.AFTER, "observations"),
        "terminated": Member(Kind.TERMINATED, Window.FIRST),
        "discounts": Member(Kind.DISCOUNT, Window.FIRST),
        **(following if next_step else dict.fromkeys(following)),
        "stacked_rewards": Member(Kind.COLUMN, Window.FIRST, "rewards") if stacks_rewards else None,
        **_columns(Window.FIRST, "has_dist_inputs", "has_extras"),
        "next_has_extras": Member(Kind.COLUMN, Window.NEXT_STEP, "has_extras")
        if next_step
        else None,
        "step_numbers": Member(Kind.NUMBER, Window.FIRST),
    }
