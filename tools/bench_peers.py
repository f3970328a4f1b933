"""Times every workload on rltask, on each peer and as a plain copy, interleaved in one run."""

import argparse
import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import chart
import checking
import jax
import numpy as np
import timing
from sides import BATCH, Case, ours, peer_cpprb, peer_flashbax, peer_sb3, peer_torchrl
from workloads import W1, W3, W4

SIDES = (ours, peer_flashbax, peer_cpprb, peer_torchrl, peer_sb3)
DRAW, IN_JIT, COPY = "alone", "until jit has it", "copy"
_COLD_BYTES = 150 << 20
_SLICE = ("observations", "actions", "dist_inputs", "rewards", "returns")
_TRANSITION = (*_SLICE[:4], "next_observations", "terminated")


class Row(NamedTuple):
    name: str
    function: str
    arguments: tuple[Any, ...]
    check: Callable[..., None]
    fields: tuple[str, ...]  # What a learner reads. Empty if nothing is drawn.
    floor: float
    target: float


def _slices(size: int, length: int) -> Callable[..., None]:
    return functools.partial(checking.slices, shape=(size, length))


def _transitions(size: int = BATCH, axis: int = 0) -> Callable[..., None]:
    return functools.partial(checking.transitions, size=size, axis=axis)


_FRAMES = tuple(name for name in _TRANSITION if name != "dist_inputs")
_BARE = tuple(name for name in _SLICE if name != "dist_inputs")
ROWS = (
    Row("W1", "slices", (W1,), _slices(256, 32), _SLICE, 2, 2.5),
    Row("W2", "transitions", (), _transitions(), _TRANSITION, 3, 5),
    Row("W3a", "slices", (W3,), _slices(32, 32), _BARE, 1, 1.3),
    Row("W3b, stack first", "stacks", (1,), _transitions(32, 1), _FRAMES, 1, 1.5),
    Row("W3b, stack last", "stacks", (-1,), _transitions(32, -1), _FRAMES, 1, 1),
    Row("W4", "whole_episodes", (), _slices(W4.batch_size, 512), (*_BARE, "mask"), 1.5, 2),
    Row("W5", "prioritized", (), _transitions(), _TRANSITION, 4, 6),
    Row("Add a step", "add_step", (None,), _transitions(), (), 1, 2),
    Row("Add a step of 16", "add_step", (16,), _transitions(), (), 1, 1.5),
    Row("Add an episode", "add_episode", (), _transitions(), (), 1, 2),
    Row("Add a step, draw W2", "add_then_draw", (), _transitions(), _TRANSITION, 1, 4),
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


def _copying(size: int) -> Callable[[], Any]:
    """Copies so many bytes in one piece, from memory that no cache holds."""
    source, target = np.ones(_COLD_BYTES, np.uint8), np.empty(size, np.uint8)
    pieces = itertools.cycle([source[at : at + size] for at in range(0, _COLD_BYTES - size, size)])
    return lambda: np.copyto(target, next(pieces))


def _check(row: Row, case: Case) -> Mapping[str, Any]:
    results = [case.call() for _ in range(3 if case.drawn is None else 1001)]
    drawn = results[-3:] if case.drawn is None else [case.drawn() for _ in range(100)]
    batches = [case.arrays(batch) for batch in drawn]
    for batch in batches:
        row.check(batch, is_strict=case.keeps_to_episodes)
    if case.drawn:
        checking.has_new_steps(batches)
    return batches[0]


def measure(row: Row) -> dict[tuple[str, str], np.ndarray]:
    """Returns the rounds' times by (DRAW or IN_JIT, side)."""
    calls = {}
    for side in (side for side in SIDES if hasattr(side, row.function)):
        made = getattr(side, row.function)(*row.arguments)
        for variant, case in (made if isinstance(made, dict) else {"": made}).items():
            name, batch = f"{side.NAME} {variant}".strip(), _check(row, case)
            calls[DRAW, name] = case.call
            if row.fields:
                calls[IN_JIT, name] = _handed_over(case, row.fields)
            if row.fields and name == ours.NAME:
                calls[DRAW, COPY] = _copying(sum(batch[field].nbytes for field in row.fields))
    return timing.interleaved(calls)


def lead_of(medians: Mapping[str, float], name: str = ours.NAME) -> float:
    return min(medians.get(side.NAME, np.inf) for side in SIDES[1:]) / medians[name]


def table(results: Mapping[Row, Mapping[tuple[str, str], np.ndarray]], mode: str) -> str:
    columns = [side.NAME for side in SIDES] + [COPY] * (mode == DRAW)
    head = [f"µs, {mode}", *columns, "Lead", *["Floor", "Target"] * (mode == DRAW)]
    lines = [head, ["---"] * len(head)]
    for row, all_times in results.items():
        times = {name: own for (kind, name), own in all_times.items() if kind == mode}
        medians = {name: float(np.median(own)) for name, own in times.items()}
        for name in (name for name in times if name.startswith(ours.NAME)):
            variant, lead = name.removeprefix(ours.NAME), lead_of(medians, name)
            cells = [times.get(side) if not variant else None for side in columns[1:]]
            figures = [timing.with_spread(own) if own is not None else "" for own in cells]
            goals = [f"{goal:g}{' (missed)' * (lead < goal)}" for goal in (row.floor, row.target)]
            label = f"{row.name},{variant}" if variant else row.name
            line = [label, timing.with_spread(times[name]), *figures, f"{lead:.2f}"]
            lines.append(line + goals * (mode == DRAW))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _slowdowns(times: Mapping[tuple[str, str], np.ndarray]) -> dict[str, float]:
    names = [side.NAME for side in SIDES[1:] if (DRAW, side.NAME) in times]
    return {
        name: np.median(times[DRAW, name]) / np.median(times[DRAW, ours.NAME]) for name in names
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the starts of the names of some workloads")
    parser.add_argument("--chart", type=Path, default=Path("runs/performance.png"))
    arguments = parser.parse_args()
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    rows = [row for row in ROWS if row.name.startswith(tuple(arguments.only) or "")]
    results = {row: measure(row) for row in rows}
    print(table(results, DRAW), table(results, IN_JIT), sep="\n\n")
    leads = {row.name: _slowdowns(times) for row, times in results.items()}
    chart.draw(leads, arguments.chart)
    print(f"\nThe chart is in {arguments.chart}.")


if __name__ == "__main__":
    main()
