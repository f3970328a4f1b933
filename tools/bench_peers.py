"""Times frames, whole episodes and adds on rltask and on each peer, interleaved in one run."""

import argparse
import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import checking
import jax
import numpy as np
import report
import timing
from sides import (
    BATCH,
    SLICE,
    TRANSITION,
    Case,
    ours,
    peer_cpprb,
    peer_flashbax,
    peer_sb3,
    peer_torchrl,
)
from workloads import ATARI, CARTPOLE, rows_of, table_of

SIDES = (ours, peer_flashbax, peer_cpprb, peer_torchrl, peer_sb3)
ALONE, IN_JIT = "alone", "in jit"


class Row(NamedTuple):
    name: str
    function: str
    arguments: tuple[Any, ...]
    check: Callable[..., None]
    fields: tuple[str, ...] = ()  # What a learner reads. Empty if nothing is drawn.


def _slices(size: int, length: int) -> Callable[..., None]:
    return functools.partial(checking.slices, shape=(size, length))


def _transitions(size: int = BATCH, axis: int = 0) -> Callable[..., None]:
    return functools.partial(checking.transitions, size=size, axis=axis)


ROWS = (
    Row("32 slices of 32 frames", "slices", (32, 32), _slices(32, 32), SLICE),
    Row("32 stacks of 4, axis first", "stacks", (1,), _transitions(32, 1), TRANSITION),
    Row("32 stacks of 4, axis last", "stacks", (-1,), _transitions(32, -1), TRANSITION),
    Row(
        "64 padded episodes",
        "whole_episodes",
        (),
        _slices(CARTPOLE.batch_size, 512),
        (*SLICE, "mask"),
    ),
    Row("Add a step", "add_step", (None,), _transitions()),
    Row("Add a step of 16 environments", "add_step", (16,), _transitions()),
    Row("Add an episode of 500", "add_episode", (), _transitions()),
    Row("Add a step, draw 256", "add_then_draw", (), _transitions(), TRANSITION),
)


@jax.jit
def _learn(*arrays: jax.Array) -> jax.Array:
    """Needs every array, and does next to nothing with them."""
    return sum(array[(0,) * array.ndim].astype(np.float32) for array in arrays)


def _handed_over(case: Case, fields: tuple[str, ...]) -> Callable[[], Any]:
    def call() -> Any:
        batch = case.arrays(case.call())
        return _learn(*[batch[name] for name in fields]).block_until_ready()

    return call


def _check(row: Row, case: Case) -> None:
    results = [case.call() for _ in range(3 if case.drawn is None else 1001)]
    drawn = results[-3:] if case.drawn is None else [case.drawn() for _ in range(100)]
    batches = [case.arrays(batch) for batch in drawn]
    for batch in batches:
        row.check(batch, is_strict=case.keeps_to_episodes)
    if case.drawn:
        checking.has_new_steps(batches)


def _cases(row: Row, side: ModuleType) -> Mapping[str, Case]:
    if row.function == "slices":
        table = table_of(ATARI, rows_of)
        return {"": side.slices(ours.filled(table)[0] if side is ours else table)(*row.arguments)}
    made = getattr(side, row.function)(*row.arguments)
    return made if isinstance(made, dict) else {"": made}


def measure(row: Row, rounds: int) -> None:
    """Prints a line for each of our configurations."""
    calls = {}
    for side in (side for side in SIDES if hasattr(side, row.function)):
        for variant, case in _cases(row, side).items():
            _check(row, case)
            calls[ALONE, side, variant] = case.call
            if row.fields:
                calls[IN_JIT, side, variant] = _handed_over(case, row.fields)
    times = timing.medians(calls, rounds, 0.03)

    def lead(mode: str, variant: str) -> str:
        peers = [time for key, time in times.items() if key[0] == mode and key[1] is not ours]
        return f"{min(peers) / times[mode, ours, variant]:.1f}" if peers else ""

    for variant in (key[2] for key in times if key[:2] == (ALONE, ours)):
        cells = [timing.shown(times.get((ALONE, side, variant))) for side in SIDES]
        name = ", ".join(filter(None, [row.name, variant]))
        print(report.line([name, *cells, lead(ALONE, variant), lead(IN_JIT, variant)]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose names have one of these")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(report.head("µs", *(side.NAME for side in SIDES), "Lead", "Lead, into `jit`"))
    for row in ROWS:
        if report.is_chosen(row.name, options.words):
            measure(row, options.rounds)


if __name__ == "__main__":
    main()
