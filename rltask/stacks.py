"""Stack: which frames go with each step. The gather stacks batches; this module, single steps."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from rltask import checks, fields
from rltask.fields import Array, Field

MAX_FRAMES = 256
_STACKABLE = ("observations", "actions", "dist_inputs", "rewards", "extras")


@dataclasses.dataclass(frozen=True)
class Stack:
    """Adds an axis of the k latest frames, oldest first.

    Args:
        fill: What stands before the episode's start: its "first" frame, or "zeros".
        axis: 0 puts the new axis before a frame's own axes, and -1 after them.
        fields: Which fields are stacked. With none, this turns a store's own stack off.
    """

    k: int
    fill: str = "first"
    axis: int = 0
    fields: tuple[str, ...] = ("observations",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", checks.integer("k", self.k, most=MAX_FRAMES))
        object.__setattr__(self, "axis", checks.integer("axis", self.axis, least=None))
        object.__setattr__(self, "fill", str(checks.choice("fill", self.fill, ("first", "zeros"))))
        if self.axis not in (0, -1):
            raise checks.refuse("axis", self.axis, "it must be 0 (first) or -1 (last).")
        if isinstance(self.fields, str) or not isinstance(self.fields, Iterable):
            raise checks.refuse("fields", self.fields, "it must be a tuple, like ('actions',).")
        names = tuple(str(checks.choice("fields", name, _STACKABLE)) for name in self.fields)
        object.__setattr__(self, "fields", names)


def checked(stack: object) -> Stack | None:
    """Returns what a `stack` argument stands for."""
    if stack is None or isinstance(stack, Stack):
        return stack
    if not hasattr(stack, "__index__"):
        raise checks.refuse("stack", stack, "it must be a number of frames or a rltask.Stack.")
    return Stack(checks.integer("stack", stack, most=MAX_FRAMES))


def history(stack: Stack | None) -> int:
    """Returns how many frames before a step its stack reaches."""
    return stack.k - 1 if stack and stack.fields else 0


def stacked(stack: Stack, frames: Field, n: int) -> Field:
    """Returns a stack for each of the last n frames, filling in what lies before the first."""

    def of(column: Array) -> Array:
        rows = np.arange(len(column) - n, len(column))[:, None] + np.arange(1 - stack.k, 1)
        stacks = column[np.maximum(rows, 0)]
        if stack.fill == "zeros":
            stacks[rows < 0] = 0
        return np.ascontiguousarray(np.moveaxis(stacks, 1, -1)) if stack.axis else stacks

    return Field(frames.structure, tuple(map(of, frames.columns)))


def repeated(stack: Stack, frames: Field) -> Field:
    """Returns the stack, on a last axis, with which each of these frames starts an episode."""
    return Field(
        frames.structure, tuple(np.repeat(c[..., None], stack.k, -1) for c in frames.columns)
    )


def pushed(stacks: Field, frames: Field) -> Field:
    """Returns stacks on a last axis, each with its oldest frame replaced by a newest."""
    if frames.structure != stacks.structure:  # A part is absent: complete each of the frames.
        k = stacks.columns[0].shape[-1]
        each = [Field(stacks.structure, tuple(c[..., i] for c in stacks.columns)) for i in range(k)]
        frames = fields.completed(frames, each[0])
        leaves = zip(*(fields.completed(frame, frames).columns for frame in each), strict=True)
        stacks = Field(frames.structure, tuple(np.stack(leaf, axis=-1) for leaf in leaves))
    pairs = zip(stacks.columns, frames.columns, strict=True)
    return Field(
        frames.structure, tuple(np.concatenate([a[..., 1:], b[..., None]], -1) for a, b in pairs)
    )
