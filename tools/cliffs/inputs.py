"""A step with each kind of input, over the plain step."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import flax.core
import jax.numpy as jnp
import numpy as np
import timing
from gymnasium.spaces import Box, Discrete

import rltask
from cliffs import Step, Table

WIDTH, CAP = 16, 20_000
DTYPES = [
    np.dtype(getattr(jnp, name))
    for name in ("bool", "int32", "int64", "float16", "bfloat16", "float32", "float64")
]
Pair = collections.namedtuple("Pair", "x y")
Record = dataclasses.make_dataclass("Record", ["x", "y"])


class Input(NamedTuple):
    name: str
    given: Step  # What differs from the plain step.
    first: Step | None = None  # Likewise for the step that fixes the columns. By default `given`.
    dtypes: dict[str, Any] | None = None


def plain(*lead: int) -> Step:
    return {
        "action": np.ones(lead, np.int32)[()],
        "reward": np.ones(lead, np.float32) if lead else 1.0,
        "new_observation": np.ones((*lead, WIDTH), np.float32),
        "terminated": np.zeros(lead, bool) if lead else False,
    }


def seen(name: str, value: Any, first: Any = None, **more: Any) -> Input:
    before = None if first is None else {"new_observation": first}
    return Input(name, {"new_observation": value}, before, **more)


def numbers(x: np.ndarray) -> Iterator[Input]:
    for kind in (int, float, bool, *(dtype.type for dtype in DTYPES)):
        name = kind.__name__ if kind.__module__ != "builtins" else f"Python {kind.__name__}"
        yield Input(f"{name} for an int32 action", {"action": kind(1)}, {})
        yield Input(f"{name} reward and flag", {"reward": kind(1), "terminated": kind(0)})
    yield Input("0-d array", {"action": np.array(1, np.int32)})


def casts(x: np.ndarray) -> Iterator[Input]:
    for dtype in (dtype for dtype in DTYPES if dtype != x.dtype):
        yield seen(f"{dtype} for float32", x.astype(dtype), x)
        yield seen(f"float32 for {dtype}", x, x.astype(dtype))
    yield seen("uint8 for int32", x.astype(np.uint8), x.astype(np.int32))
    for name in ("float32", "float16", "bfloat16"):
        yield seen(f"`dtypes` rounds to {name}", x / np.float64(3), dtypes={"observations": name})


def layouts(x: np.ndarray) -> Iterator[Input]:
    square = x.reshape(4, 4)
    yield seen("list", x.tolist(), x)
    yield seen("list of NumPy scalars", list(x))
    yield seen("nested list", square.tolist(), square)
    yield seen("list of arrays", list(square))
    yield seen("strided", np.repeat(x, 2)[::2])
    yield seen("transposed", square.T)


def nests(x: np.ndarray) -> Iterator[Input]:
    y = np.int32(1)
    for kind in (dict, collections.OrderedDict, flax.core.FrozenDict, Pair, Record):
        yield seen("dataclass" if kind is Record else kind.__name__, kind(x=x, y=y))
    yield seen("tuple", (x, y))
    yield seen("a part that is `None`", {"x": x, "y": None}, {"x": x, "y": y})


def options(x: np.ndarray) -> Iterator[Input]:
    yield Input("extras", {"extras": {"value": np.float32(1), "step": np.int32(1)}})
    yield Input("extras of Python numbers", {"extras": {"value": 1.0, "step": 1}})
    yield Input("extras left out", {}, {"extras": {"value": np.float32(1)}})
    yield Input("`dist_inputs`", {"dist_inputs": x})
    yield Input("`discount`", {"discount": 0.5})
    yield Input("`reset_observation`", {"reset_observation": x})


def objects(x: np.ndarray) -> Iterator[Input]:
    yield seen("text", {"x": x, "y": "go left"})
    yield seen("`Ragged`", {"x": x, "y": rltask.Ragged([1, 2])})


def stepping(case: Input, *lead: int) -> Callable[[], Any]:
    """Returns a step into a store that is full."""
    writer = rltask.ReplayStore(max_replay_steps=CAP, dtypes=case.dtypes).writer(*lead)
    given = plain(*lead) | case.given
    first = given if case.first is None else plain(*lead) | case.first
    writer.reset(first["new_observation"])
    writer.step(**first)
    step, (action, reward, x, ended), more = writer.step, map(given.pop, plain()), given

    def call() -> None:  # Unpacking even an empty dict would slow the plain step.
        if more:
            step(action, reward, x, terminated=ended, **more)
        else:
            step(action, reward, x, terminated=ended)

    timing.seconds(call, CAP // max(lead, default=1))
    return call


def worst_of(group: Callable[[np.ndarray], Iterator[Input]]) -> tuple[float, float, str]:
    cases = [Input("plain", {}), *group(plain()["new_observation"])]
    times = timing.medians({case.name: stepping(case) for case in cases}, 7, 0.005)
    usual, worst = times.pop("plain"), max(times, key=times.__getitem__)
    return np.median(list(times.values())) / usual, times[worst] / usual, worst


def from_jax(names: list[str], *lead: int) -> tuple[float, ...]:
    from stable_baselines3.common.buffers import ReplayBuffer

    arrays = {name: jnp.asarray(plain(*lead)[name]) for name in names}
    spaces, n = (Box(0, 9, (WIDTH,)), Discrete(2)), max(lead, default=1)
    buffer = ReplayBuffer(CAP, *spaces, "cpu", n, handle_timeout_termination=False)
    values = (plain(*lead) | arrays).values()

    def add() -> None:  # It is far slower if it is given the JAX arrays themselves.
        action, reward, x, done = map(np.asarray, values)
        buffer.add(x, x, action, reward, done, [])

    calls = {
        "ours": stepping(Input("", arrays), *lead),
        "handing": lambda: list(map(np.asarray, arrays.values())),
        "plain": stepping(Input("", {}), *lead),
        "SB3": add,
    }
    own, handing, usual, other = timing.medians(calls, 9, 0.01).values()
    return own, handing, (own - handing) / usual, other, other / own


def without_compiler(*lead: int) -> tuple[float, ...]:
    with mock.patch.dict(os.environ, RLTASK_NATIVE="0"):
        writer = rltask.ReplayStore(max_replay_steps=CAP).writer(*lead)
    writer.reset(plain(*lead)["new_observation"])
    calls = {0: functools.partial(writer.step, **plain(*lead)), 1: stepping(Input("", {}), *lead)}
    slow, usual = timing.medians(calls, 7, 0.02).values()
    return slow, slow / usual


_GROUPS = {
    "Numbers of any type": numbers,
    "Arrays of another dtype": casts,
    "Lists and strided arrays": layouts,
    "Nests of two arrays": nests,
    "Further arguments": options,
    "Text and sparse features": objects,
}
TABLES = [
    Table(
        ("Inputs, over the plain step", "Median", "Worst", "The worst"),
        {name: functools.partial(worst_of, group) for name, group in _GROUPS.items()},
    ),
    Table(
        (
            "JAX arrays in a step",
            "µs",
            "Their `np.asarray`",
            "The rest, over the plain step",
            "SB3's add",
            "Lead",
        ),
        {
            f"{name}{where}": functools.partial(from_jax, names, *lead)
            for where, lead in (("", ()), (", of 16 environments", (16,)))
            for name, names in (("The action", ["action"]), ("All four values", list(plain())))
        },
    ),
    Table(
        ("With no compiler", "µs", "Over the usual"),
        {
            "A step": without_compiler,
            "A step of 16 environments": functools.partial(without_compiler, 16),
        },
    ),
]
