"""Hindsight experience replay (Andrychowicz and others, 2017; arXiv:1707.01495)."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.errors import InvalidData
from rltask.store import (
    Kind,
    Member,
    Placed,
    Recipe,
    Schema,
    Source,
    StepReader,
    Store,
    Window,
    Windows,
    Wrapping,
    check_fits,
)
from rltask.values import absent, cells, checks, dtypes, fields, nest, selection
from rltask.values.fields import Array
from rltask.values.nest import Address
from rltask.views.batches import TransitionBatch
from rltask.views.states import Facts
from rltask.views.streams import Stream

Judge = Callable[[Any, Any, Any], Any]

_LARGEST = np.float32(fields.FLOAT32_MAX)
_IN_ROBOTICS = " In its place, say where compute_reward has its value for success, or leave it out."
_SCRATCH_BYTES = 128  # For each step of a window, while it is judged.
_AFTER = {"observations": Member(Kind.COLUMN, Window.AFTER, "observations")}
_OF_STEPS = {
    "extras": Member(Kind.COLUMN, Window.FIRST, "extras"),
    "step_discounts": Member(Kind.STEP_DISCOUNT, Window.STEPS, fields.GAPS),
}


@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Gives a share of a batch's transitions a goal that their own trajectory achieved.

    Args:
        reward: `reward(achieved, desired, extras)` takes n steps at once, and returns their n
            rewards. `achieved` is from the observation after each. `extras` may be None.
        strategy: The goal is one that was achieved after the row's step ("future"), at the
            trajectory's end ("final"), or after any of its steps ("episode").
        terminated: Like `reward`, and says which of the steps end the episode under the new goal.
            By default the stored endings stay.
        achieved, desired: The two goals' paths within the observations.
    """

    reward: Judge
    _: dataclasses.KW_ONLY
    share: float = 0.8
    strategy: str = "future"
    terminated: Judge | None = None
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"

    def __post_init__(self) -> None:
        signature = "(achieved, desired, extras) -> one value for each row"
        checks.function("reward", self.reward, signature)
        if self.terminated is not None:
            checks.function("terminated", self.terminated, signature)
        object.__setattr__(self, "share", checks.fraction("share", self.share))
        checks.choice("strategy", self.strategy, ("future", "final", "episode"))
        for name in ("achieved", "desired"):
            if not isinstance(path := getattr(self, name), str):
                raise checks.refuse(name, path, "it must be a path within the observations.")
        if len({path.removeprefix("observations/") for path in (self.achieved, self.desired)}) == 1:
            remedy = "desired has that path too. Name the part that says what a step has reached."
            raise checks.refuse("achieved", self.achieved, remedy)


class _Goal(NamedTuple):
    """Where one of the two goals lies in the observations."""

    path: str
    structure: nest.Structure
    leaves: list[Address]
    examples: list[Array]

    @classmethod
    def of(cls, schema: Schema, name: str, given: str) -> "_Goal":
        structure, columns = schema.fields["observations"]
        path = f"observations/{given.removeprefix('observations/')}"
        [address] = selection.addresses_of(
            [path], "observations", structure.addresses(), name, given
        )
        whole = structure.build(iter(columns))
        own, examples = nest.flatten(_part(whole, address), name)
        if address[-1] in absent.flags_of(nest.flatten(_part(whole, address[:-1]), name)[0]):
            raise checks.refuse(name, given, "some steps lack it. Give it in every observation.")
        if any(cells.kind_of(leaf.dtype) in cells.ITEMS for leaf in examples):
            raise checks.refuse(name, given, "a Ragged cannot be a goal. Pad it to an array.")
        return cls(path, own, [address + leaf for leaf in own.addresses()], examples)

    def form(self) -> str:
        """Describes all but its name and its dtypes."""
        return " and ".join(
            f"{cells.kind_of(x.dtype) or 'numbers'}{at and f' at {at}'} {list(x.shape[1:])}"
            for at, x in zip(self.structure.paths(""), self.examples, strict=True)
        )


def _part(value: Any, address: Address) -> Any:
    """Returns a part of a nest, or None if `fields` has left it out."""
    for key in address:
        if isinstance(value, dict):
            value = value.get(key)
        elif value is not None:
            value = value[key] if isinstance(key, int) else getattr(value, key)
    return value


class Relabelling(Wrapping):
    """Chooses new goals for some windows that another source has drawn, and shortens those."""

    _windows: Windows | None  # Those of the last draw, if it has relabelled any.

    def __init__(self, store: Store, source: Source, goals: Hindsight, stack: Stack | None) -> None:
        super().__init__(source)
        self._store, self.goals, self._schema = store, goals, None
        self._stack = stacks.covering(stack, "observations")
        self._reward_stack = stacks.covering(stack, "rewards")
        self._others = StepReader(store, Recipe(_OF_STEPS))
        if store.schema.fields:
            self._find_goals(store.schema)

    def _find_goals(self, schema: Any) -> None:
        achieved = _Goal.of(schema, "achieved", self.goals.achieved)
        desired = _Goal.of(schema, "desired", self.goals.desired)
        if achieved.form() != desired.form():
            remedy = f"it holds {desired.form()}, and {achieved.path} holds {achieved.form()}."
            raise checks.refuse("desired", self.goals.desired, f"{remedy} They must be alike.")
        self._after = StepReader(self._store, Recipe(_AFTER, fields=(achieved.path,)))
        self._has_others = bool({"extras", "annotations", fields.GAPS} & schema.fields.keys())
        self._achieved, self._desired, self._schema = achieved, desired, schema

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        if not (placed := super().place(table, generator, positions)):
            return None
        n, share, self._windows = len(positions), self.goals.share, None
        uniforms = generator.random(1 + math.ceil(n * share))
        try:
            if self._schema is not self._store.schema:
                self._find_goals(self._store.schema)
            # Evenly spaced from a random start: all rows have the same odds, and the share holds.
            if (start := uniforms.item(0)) < n * share:
                at = np.arange(start / share, n, 1 / share).astype(np.int64)
                if m := len((windows := Windows(positions, at, not placed[0])).at):
                    self._relabel(windows, self._chosen(windows, table, uniforms[-m:]), placed[1])
        except BaseException:
            self.undo(generator, n)
            raise
        return placed

    def undo(self, generator: np.random.Generator, n: int) -> None:
        Source.undo(self, generator, 1 + math.ceil(n * self.goals.share))
        super().undo(generator, n)

    def _chosen(self, windows: Windows, table: Array, uniforms: Array) -> Any:
        """Returns for each window the row of the step after which its new goal was achieved."""
        first, count = windows.rows, windows.left
        if self.goals.strategy == "final":
            return first + count - 1
        if self.goals.strategy == "episode":
            first = windows.firsts(table)
            count = count + windows.rows - first
        return first + (uniforms * count).astype(np.int64)

    def _relabel(self, windows: Windows, chosen: Array, longest: int) -> None:
        """Judges the steps of m windows by their new goals. Shapes: [k * m], or [k, m]."""
        goals, rows, m = self.goals, windows.rows, len(chosen)
        lead = self._reward_stack.k - 1 if self._reward_stack else 0  # The steps before a window.
        k = lead + min(self.index.query.length, 1 << (longest - 1).bit_length())
        if k > 1:  # Beyond a window its last step is repeated, so a function sees only real steps.
            check_fits(k * m * _SCRATCH_BYTES, m, k)
            t, powers = _times(lead, k, self._store.gamma)
            offsets = np.minimum(t, windows.steps - 1)
            rows = (rows + (np.maximum(offsets, -windows.numbers) if lead else offsets)).ravel()
        [seen] = self._after.gather(np.concatenate([chosen, rows]))
        extras, discounts = self._others.gather(rows) if self._has_others else (None, None)
        achieved, desired, self._goal = [], [], []
        for leaf in self._achieved.leaves:
            (values := _part(seen, leaf)).setflags(write=False)  # They are used again.
            self._goal.append(goal := values[:m])
            achieved.append(values[m:])
            desired.append(goal if k == 1 else np.concatenate([goal] * k))
            desired[-1].setflags(write=False)
        build = self._achieved.structure.build
        steps = build(iter(achieved)), build(iter(desired)), extras
        rewards = self._stacked = _judged("reward", goals.reward, steps, k * m)
        if goals.terminated:
            ends = _judged("terminated", goals.terminated, steps, k * m).astype(bool, copy=False)
            if k == 1:
                windows.end(ends)
            else:
                ends = ends.reshape(k, m)[lead:]
                windows.end(np.logical_or.reduce(ends), ends.argmax(0) + 1)
        if k > 1:
            rewards = rewards.reshape(k, m) * (t < windows.steps)
            if discounts is not None:
                factors = discounts.reshape(k, m)[lead:-1].cumprod(0, np.float64)
                rewards = np.vstack([rewards[: lead + 1], rewards[lead + 1 :] * factors])
            rewards = powers.dot(rewards)
        self._windows, self._rewards = windows, rewards

    def patch(self, batch: TransitionBatch) -> None:
        """Writes the last draw's goals and rewards into its batch."""
        if (windows := self._windows) is None:
            return
        shape, desired, stack = batch.mask.shape, self._desired, self._stack
        for leaf, example, goal in zip(desired.leaves, desired.examples, self._goal, strict=True):
            is_alike = goal.dtype == example.dtype or goal.dtype.hasobject
            if not (is_alike or dtypes.takes(example.dtype, goal)):
                raise InvalidData(
                    f"{desired.path} is {example.dtype}, which does not hold the {goal.dtype} "
                    f"values of {self._achieved.path}. Give both one dtype with dtypes=."
                )
            for observations, later in ((batch.observations, 0), (batch.next_observations, 1)):
                if (held := _part(observations, leaf)) is not None:
                    new = goal
                    if stack:
                        numbers = windows.numbers + later * windows.steps
                        new = _stacked(goal[:, None].repeat(stack.k, 1), stack, numbers)
                    _put(held, shape, windows.at, new)
        if batch.rewards is not None:
            batch.rewards.put(windows.at, self._rewards)
        if batch.stacked_rewards is not None and (stack := self._reward_stack):
            frames = self._stacked.reshape(-1, len(windows.at))[: stack.k].T.copy()
            _put(batch.stacked_rewards, shape, windows.at, _stacked(frames, stack, windows.numbers))


@functools.lru_cache(maxsize=64)
def _times(lead: int, k: int, gamma: float) -> tuple[Array, Array]:
    """Returns k offsets t from -lead on, and gamma ** t where t >= 0. Shapes: [k, 1] and [k]."""
    return np.arange(-lead, k - lead)[:, None], np.append([0] * lead, gamma ** np.arange(k - lead))


def _put(held: Array, shape: tuple[int, ...], at: Array, new: Array) -> None:
    """Replaces some rows of a member, by their flat indexes within the batch's shape."""
    if new.dtype.hasobject or not new.size:
        held[np.unravel_index(at, shape) if shape else None] = new
    else:  # As one value for each row, which NumPy copies several times as fast.
        row = _bytes(held.nbytes // math.prod(shape))
        np.frombuffer(held, row).put(at, np.frombuffer(np.ascontiguousarray(new, held.dtype), row))


@functools.cache
def _bytes(n: int) -> np.dtype[Any]:
    return np.dtype((np.void, n))


def _stacked(frames: Array, stack: Stack, numbers: Array) -> Array:
    """Returns frames [m, k, ...] as a stack has them at the steps of these numbers."""
    if stack.fill == "zeros":
        blank = type(frames.flat[0])() if frames.dtype.hasobject else 0
        frames[np.arange(1 - stack.k, 1) < -numbers[:, None]] = blank
    return np.moveaxis(frames, 1, -1) if stack.axis else frames


def _judged(role: str, function: Judge, steps: tuple[Any, Any, Any], n: int) -> Array:
    """Calls the user's `reward` or `terminated` on n steps, and checks what it returns."""
    try:
        values = np.asarray(function(*steps))
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise InvalidData(f"{_called(role, function)} raised {problem}") from error
    if values.shape != (n,) or values.dtype.kind == "c" or not fields.is_numeric(values.dtype):
        hint = _IN_ROBOTICS * ("compute_terminated" in repr(function))
        raise InvalidData(
            f"{_called(role, function)} returned {values.dtype} of shape {list(values.shape)} for "
            f"{n} steps. It must give one number for each row: reduce over axis=-1 alone.{hint}"
        )
    if values.dtype.kind != "b":
        is_reward = role == "reward"
        is_good = abs(values) <= _LARGEST if is_reward else (values == 0) | (values == 1)
        if np.count_nonzero(is_good) < n:
            wanted = "finite in float32" if is_reward else "True or False"
            raise InvalidData(
                f"{_called(role, function)} returned {values[is_good.argmin()]} for row "
                f"{is_good.argmin()}, but each value must be {wanted}."
            )
    return values


def _called(role: str, function: Judge) -> str:
    name = getattr(function, "__qualname__", None) or checks.brief(function)
    return f"Hindsight's {role} function {name}"


class Relabelled(Stream[TransitionBatch]):
    """Transitions whose source is a `Relabelling`."""

    def __next__(self) -> TransitionBatch:
        reader: Any = self._reader
        with reader.store.entered():
            batch: TransitionBatch = reader.gather()
            try:
                reader.source.patch(batch)
            except BaseException:
                self._undo()
                raise
        return batch

    def _facts(self) -> Facts:
        source: Any = self._reader.source
        return super()._facts() | {"goals": [source.goals.strategy, source.goals.share]}
