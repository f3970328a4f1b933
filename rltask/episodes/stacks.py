"""Stack: which frames go with each step. The gather stacks batches; this module, single steps."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from rltask.values import checks, fields, joining
from rltask.values.fields import Array, Field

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
    if not hasattr(stack, "__int__"):
        raise checks.refuse("stack", stack, "it must be a number of frames or a rltask.Stack.")
    return Stack(checks.integer("stack", stack, most=MAX_FRAMES))


def covering(stack: Stack | None, field: str) -> Stack | None:
    """Returns the stack if it stacks this field, and otherwise None."""
    return stack if stack and field in stack.fields else None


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


class FrameStacker:
    """What a batched policy sees: the environments' observations, or each one's stack of them."""

    def __init__(self, stack: Stack | None) -> None:
        self._stack, self._k = stack, stack.k if stack else 1
        self._frames: list[Field] = []  # Oldest first.
        self._latest: Any = None

    def shown(self) -> Any:
        if self._stack is None:
            return self._latest
        leaves = zip(*(frame.columns for frame in self._frames), strict=True)
        return Field(
            self._frames[0].structure, tuple(np.stack(x, self._stack.axis or 1) for x in leaves)
        ).as_nest()

    def push(self, observations: Any) -> None:
        if self._stack is None and type(observations) is np.ndarray:
            self._latest = observations
        else:
            frame = self._frame(observations)
            self._frames, self._latest = [*self._frames[1:], frame], frame.as_nest()

    def restart(self, observations: Any, chosen: Array) -> None:
        """Starts the chosen environments' episodes. The others' observations are as they were."""
        if self._stack is None:
            self.push(observations)
        else:
            before = new = self._frame(observations)
            if self._stack.fill == "zeros":
                before = Field(
                    new.structure, tuple(np.zeros(c.shape, c.dtype) for c in new.columns)
                )
            fresh = [*[before] * (self._k - 1), new]
            pairs = zip(fresh, self._frames, strict=False)
            self._frames = [fields.where(chosen, *pair) for pair in pairs] or fresh

    def _frame(self, observations: Any) -> Field:
        """Returns a copy. If a part is absent from it or from the earlier frames, fills that in."""
        frame = fields.required("observations", observations).copy()
        if self._frames and frame.structure != self._frames[0].structure:
            frame = joining.completed(frame, self._frames[0])
            self._frames = [joining.completed(old, frame) for old in self._frames]
        return frame
