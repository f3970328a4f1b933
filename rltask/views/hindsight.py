"""Hindsight experience replay (Andrychowicz and others, 2017; arXiv:1707.01495)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rltask.episodes.stacks import Stack
from rltask.errors import InvalidData
from rltask.store import Kind, Member, Placed, Schema, Source, Store, Window, Windows, Wrapping
from rltask.values import absent, cells, checks, dtypes, fields, nest, selection
from rltask.values.fields import Array
from rltask.views.batches import TransitionBatch
from rltask.views.states import Facts
from rltask.views.streams import Stream

Judge = Callable[[Any, Any, Any], Any]
Address = tuple[Any, ...]  # The keys that lead into a nest.

_LARGEST = np.float32(fields.FLOAT32_MAX)
_GOAL = {"observations": Member(Kind.COLUMN, Window.AFTER, "observations")}
_STEP = _GOAL | {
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


class _Goal(NamedTuple):
    """Where one of the two goals lies in the observations."""

    path: str
    address: Address
    leaves: list[Address]  # Within it.
    examples: list[Array]

    @classmethod
    def of(cls, schema: Schema, name: str, given: str) -> "_Goal":
        structure, columns = schema.fields["observations"]
        path = f"observations/{given.removeprefix('observations/')}"
        [chosen] = selection.chosen([path], "observations", {"": structure}, name).values()
        address = structure.addresses()[chosen.index(True)]
        while "/".join(map(str, ("observations", *address))) != path:
            address = address[:-1]
        whole = structure.build(iter(columns))
        own, examples = nest.flatten(_part(whole, address), name)
        if address[-1] in absent.flags_of(nest.flatten(_part(whole, address[:-1]), name)[0]):
            raise checks.refuse(name, given, "some steps lack it. Give it in every observation.")
        if any(cells.kind_of(leaf.dtype) in cells.ITEMS for leaf in examples):
            raise checks.refuse(name, given, "a Ragged cannot be a goal. Pad it to an array.")
        return cls(path, address, own.addresses(), examples)

    def form(self) -> dict[str, Any]:
        return {
            "/".join(map(str, at)) or "value": cells.kind_of(x.dtype) + str(list(x.shape[1:]))
            for at, x in zip(self.leaves, self.examples, strict=True)
        }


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

    def __init__(self, store: Store, source: Source, goals: Hindsight, stack: Stack | None) -> None:
        super().__init__(source)
        self._store, self.goals, self._schema = store, goals, None
        self._stack = stack if stack and "observations" in stack.fields else None
        self._reward_stack = stack if stack and "rewards" in stack.fields else None
        self._is_single = source.index.query.length == 1 and not self._reward_stack
        if store.schema.fields:
            self._find_goals(store.schema)

    def _find_goals(self, schema: Any) -> None:
        achieved = _Goal.of(schema, "achieved", self.goals.achieved)
        desired = _Goal.of(schema, "desired", self.goals.desired)
        if achieved.form() != desired.form():
            remedy = f"it holds {desired.form()}, and {achieved.path} holds {achieved.form()}."
            raise checks.refuse("desired", self.goals.desired, f"{remedy} They must be alike.")
        self._achieved, self._desired, self._schema = achieved, desired, schema

    def place(
        self, table: Array, generator: np.random.Generator, positions: Array
    ) -> Placed | None:
        if not (placed := super().place(table, generator, positions)):
            return None
        self._before, self._windows = generator.bit_generator.state, None
        try:
            if self._schema is not self._store.schema:
                self._find_goals(self._store.schema)
            # Evenly spaced rows from a random start: all have the same odds, and the share holds.
            n, share = len(positions), self.goals.share
            uniforms = generator.random(1 + math.ceil(n * share))
            rows = (np.arange(uniforms[0], n * share) / (share or 1)).astype(np.int64)
            if len((windows := Windows(self._store, positions, rows)).at):
                self._relabel(windows, uniforms[1 : 1 + len(windows.at)])
        except BaseException:
            self.undo(generator, len(positions))
            raise
        return placed

    def undo(self, generator: np.random.Generator, n: int) -> None:
        generator.bit_generator.state = self._before
        super().undo(generator, n)

    def _relabel(self, windows: Windows, uniforms: Array) -> None:
        """Works out the new goals and rewards. Shapes: m windows, of at most k steps."""
        goals, left, m = self.goals, windows.left, len(uniforms)
        if goals.strategy == "final":
            offsets = left - 1
        elif goals.strategy == "future":
            offsets = (uniforms * left).astype(np.int64)
        else:
            offsets = (uniforms * (left + (before := windows.before()))).astype(np.int64) - before
        self._goal = self._gathered(windows, _GOAL, offsets)[0]
        self._windows = windows
        if self._is_single:
            achieved, extras, _ = self._gathered(windows, _STEP, None)
            steps = achieved, self._goal, extras
            self._rewards = _judged("reward", goals.reward, steps, m)
            if goals.terminated:
                windows.end(1, _judged("terminated", goals.terminated, steps, m))
            return
        # The steps before a window are for a stack. Beyond its end, its last step is repeated.
        lead, steps = self._reward_stack.k - 1 if self._reward_stack else 0, windows.steps
        k = min(self.index.query.length, 1 << (int(steps.max()) - 1).bit_length())
        t = np.arange(-lead, k)[:, None]
        offsets = np.minimum(t, steps - 1)
        if lead:
            offsets = np.maximum(offsets, -windows.numbers)
        achieved, extras, discounts = self._gathered(windows, _STEP, offsets)
        structure, leaves = nest.flatten(self._goal, "goal")
        given = achieved, structure.build(np.concatenate([x] * len(t)) for x in leaves), extras
        rewards = _judged("reward", goals.reward, given, offsets.size).reshape(-1, m)
        if goals.terminated:
            ends = _judged("terminated", goals.terminated, given, offsets.size).reshape(-1, m)[
                lead:
            ]
            is_ended = ends.any(axis=0)
            windows.end(steps := np.where(is_ended, ends.argmax(axis=0) + 1, steps), is_ended)
        weights = self._store.gamma ** t[lead:] * (t[lead:] < steps)
        if discounts is not None:
            weights[1:] *= discounts.reshape(-1, m)[lead:-1].cumprod(axis=0, dtype=np.float64)
        self._rewards, self._stacked = (weights * rewards[lead:]).sum(axis=0), rewards[: lead + 1].T

    def _gathered(self, windows: Windows, members: Any, offsets: Array | None) -> list[Any]:
        """Returns some members of single steps, with the achieved goal for their observations."""
        paths = self._achieved.path, "extras", "step_discounts"
        observations, *others = windows.gather(members, paths, offsets)
        achieved = _part(observations, self._achieved.address)
        for leaf in self._achieved.leaves:
            _part(achieved, leaf).setflags(write=False)  # It is used again after a user's function.
        return [achieved, *others]

    def patch(self, batch: TransitionBatch) -> None:
        """Writes the last draw's goals and rewards into its batch."""
        if (windows := self._windows) is None:
            return
        rank, desired = batch.mask.ndim, self._desired
        at = windows.at if rank == 1 else np.unravel_index(windows.at, batch.mask.shape or 1)
        for leaf, example in zip(desired.leaves, desired.examples, strict=True):
            goal = _part(self._goal, leaf)
            is_alike = goal.dtype == example.dtype or goal.dtype.hasobject
            if not (is_alike or dtypes.takes(example.dtype, goal)):
                raise InvalidData(
                    f"{desired.path} is {example.dtype}, which does not hold the {goal.dtype} "
                    f"values of {self._achieved.path}. Give both one dtype with dtypes=."
                )
            for observations, later in ((batch.observations, 0), (batch.next_observations, 1)):
                if (held := _part(observations, desired.address + leaf)) is not None:
                    new = goal
                    if self._stack:
                        new = np.repeat(goal[:, None], self._stack.k, 1)
                        new = _stacked(new, self._stack, windows.numbers + later * windows.steps)
                    (held if rank else held[None])[at] = new
        if batch.rewards is not None:
            batch.rewards.put(windows.at, self._rewards)
        if batch.stacked_rewards is not None and self._reward_stack:
            stacked = _stacked(self._stacked.copy(), self._reward_stack, windows.numbers)
            batch.stacked_rewards.reshape(-1, stacked.shape[1])[windows.at] = stacked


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
        raise InvalidData(f"{_called(role, function)} raised {checks.brief(error)}.") from error
    if values.shape != (n,) or not fields.is_numeric(values.dtype) or values.dtype.kind == "c":
        raise InvalidData(
            f"{_called(role, function)} returned {values.dtype} of shape {list(values.shape)} for "
            f"{n} steps. It must give one number for each row: reduce over axis=-1 alone."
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
            batch = tuple.__new__(TransitionBatch, reader.gather())
            try:
                reader.source.patch(batch)
            except BaseException:
                reader.source.undo(reader.generator, reader.n)
                raise
        return batch

    def _facts(self) -> Facts:
        source: Any = self._reader.source
        return super()._facts() | {"goals": [source.goals.strategy, source.goals.share]}
