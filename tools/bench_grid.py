"""Times draws over a grid of sizes and at a few random ones, beside the peers and a compiled floor.

    bench_grid.py --quick
    bench_grid.py --rows 148 --batches 256 --steps 1e6 --writers 1 --kinds transitions --peers SB3

An axis that is not given keeps the grid's values. With any that is, no random points are added.
"""

import argparse
import gc
import importlib
import itertools
import mmap
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import checking
import numpy as np
import report
import timing
from sides import Case, floor, ours
from workloads import Arrays, grid_table

AXES = {
    "rows": (16, 148, 1500),
    "steps": (10**4, 10**5, 10**6, 10**7),
    "writers": (1, 1000),
    "batches": (32, 256, 4096),
}
PEERS = ("Flashbax", "cpprb", "TorchRL", "SB3")
FALLBACK = "No compiler"
# A point is marked if its lead is below this, and it is not near the floor either.
LEADS = {"slices": 1.8, "transitions": 3.3, "prioritized": 4.5}
NEAR_FLOOR = 1.3
MOST_STORE_BYTES = 1500 * 10**6
MOST_BATCH_STEPS = 32768
MOST_FALLBACK_STEPS = 10**5


class Point(NamedTuple):
    row: int  # Bytes.
    steps: int
    writers: int
    batch: int  # Transitions, or slices.
    is_random: bool = False

    @property
    def length(self) -> int:
        """A slice's: 32, unless the batch would be too large or a writer has too few steps."""
        return min(32, MOST_BATCH_STEPS // self.batch, self.steps // self.writers // 2)

    def shape(self, kind: str) -> tuple[int, ...]:
        return (self.batch, self.length) if kind == "slices" else (self.batch,)


CENTRE = Point(148, 10**6, 1, 256)


class Result(NamedTuple):
    kind: str
    point: Point
    times: dict[str, float]  # Median microseconds, by side.

    @property
    def lead(self) -> float:
        """The fastest peer's time over ours."""
        peers = [self.times[name] for name in PEERS if name in self.times]
        return min(peers, default=np.nan) / self.times[ours.NAME]

    @property
    def over_floor(self) -> float:
        return self.times[ours.NAME] / self.times[floor.NAME]

    @property
    def is_short(self) -> bool:
        return self.lead < LEADS[self.kind] and self.over_floor > NEAR_FLOOR

    def where(self) -> str:
        row, steps, writers = self.point[:3]
        batch = " x ".join(f"{n:,}" for n in self.point.shape(self.kind))
        return f"{batch} of {row:,} B from {steps:,} steps" + f", {writers:,} writers" * (
            writers > 1
        )

    def line(self) -> str:
        times = [self.times.get(name) for name in (ours.NAME, floor.NAME, *PEERS, FALLBACK)]
        cells = map(timing.shown, times)
        ratios = f"{self.lead:.2f}{' (short)' * self.is_short}", f"{self.over_floor:.2f}"
        return report.line(
            [self.kind, self.where() + " (random)" * self.point.is_random, *cells, *ratios]
        )


def random_points(seed: int, n: int, most_bytes: int) -> Iterator[Point]:
    """Yields points whose sizes are log-uniform over the grid's ranges."""
    rng = np.random.default_rng(seed)
    low, high = np.log([(axis[0], axis[-1]) for axis in AXES.values()]).T
    while n:
        row, steps, writers, batch = map(round, np.exp(rng.uniform(low, high)))
        if row * steps <= most_bytes:
            n -= 1
            yield Point(row // 4 * 4, steps // writers * writers + writers, writers, batch, True)


def chosen_points(options: argparse.Namespace) -> list[Point]:
    given = {name: getattr(options, name) for name in AXES if getattr(options, name)}
    points = [Point(*sizes) for sizes in itertools.product(*(AXES | given).values())]
    most_bytes = MOST_STORE_BYTES // (9 if options.quick else 1)
    points = [point for point in points if point.row * point.steps <= most_bytes]
    if options.quick:  # Every other point, as on a chessboard.
        places = [[sorted({p[i] for p in points}).index(p[i]) for i in range(4)] for p in points]
        points = [point for point, at in zip(points, places, strict=True) if sum(at) % 2 == 0]
    n_random = (
        options.random if options.random is not None else 0 if given else 3 if options.quick else 6
    )
    return points + list(random_points(options.seed, n_random, most_bytes))


def check(case: Case, shape: tuple[int, ...], table: Arrays) -> None:
    batch = case.arrays(case.call())
    if len(shape) == 2:
        checking.slices(batch, shape, case.keeps_to_episodes)
    else:
        checking.transitions(batch, *shape, case.keeps_to_episodes)
    checking.rows(batch, table)


def warm_up(case: Case, size: int, point: Point) -> None:
    """Draws four items for each page of the store, since idle memory can be slow at first."""
    for _ in range(4 * point.row * point.steps // mmap.PAGESIZE // size):
        case.call()


def measure(
    points: Sequence[Point], peers: Sequence[ModuleType], options: argparse.Namespace
) -> Iterator[Result]:
    """Times points that have one row size and number of steps, and so share the peers' stores."""
    table = grid_table(*points[0][:2])
    stores = {(ours.NAME, n): ours.filled(table, n) for n in {point.writers for point in points}}
    if options.fallback and points[0].steps <= MOST_FALLBACK_STEPS and (ours.NAME, 1) in stores:
        with mock.patch.dict(os.environ, RLTASK_NATIVE="0"):
            stores[FALLBACK, 1] = ours.filled(table)
    for kind in options.kinds:
        others = {
            side.NAME: getattr(side, kind)(table) for side in (floor, *peers) if hasattr(side, kind)
        }
        shapes = sorted({point.shape(kind) for point in points}, reverse=True)
        for shape in shapes:
            alike = [point for point in points if point.shape(kind) == shape]
            cases = {(name, None): draws(*shape) for name, draws in others.items()}
            for (name, writers), (store, _) in stores.items():
                if any(point.writers == writers for point in alike):
                    cases[name, writers] = getattr(ours, kind)(store)(*shape)
            for case in cases.values():
                check(case, shape, table)
                if shape == shapes[0]:
                    warm_up(case, shape[0], points[0])
            calls = {key: case.call for key, case in cases.items()}
            times = timing.medians(calls, options.rounds, options.turn)
            for point in alike:
                own = {
                    name: time for (name, n), time in times.items() if n in (None, point.writers)
                }
                yield Result(kind, point, own)
        del others, cases, calls, case
        gc.collect()


def centre(results: Sequence[Result]) -> str:
    own = [result for result in results if result.point == CENTRE]
    sides = ours.NAME, floor.NAME, *PEERS
    lines = [
        report.line([r.kind.capitalize(), *(timing.shown(r.times.get(s)) for s in sides)])
        for r in own
    ]
    return "\n".join(
        [
            report.head(
                f"µs for {CENTRE.batch} of {CENTRE.row} B from {CENTRE.steps:,} steps", *sides
            ),
            *lines,
        ]
    )


def summary(results: Sequence[Result]) -> str:
    """Returns tables of the leads, the floor and the fallback, by kind of draw."""
    leads = [report.head("Lead over the fastest peer", "Median", "Worst", "The worst point")]
    floors = [report.head("Time over the floor's", "Median", "Worst", "The worst point")]
    fallbacks = [report.head("Time with no compiler, over the usual", "Least", "Median", "Most")]
    for kind in dict.fromkeys(result.kind for result in results):
        own = [result for result in results if result.kind == kind]
        for lines, worst, ratio in ((leads, np.argmin, "lead"), (floors, np.argmax, "over_floor")):
            ratios = [getattr(result, ratio) for result in own]
            cells = (
                f"{np.median(ratios):.1f}",
                f"{ratios[worst(ratios)]:.1f}",
                own[worst(ratios)].where(),
            )
            lines.append(report.line([kind.capitalize(), *cells]))
        if costs := [r.times[FALLBACK] / r.times[ours.NAME] for r in own if FALLBACK in r.times]:
            cells = map(timing.shown, np.percentile(costs, [0, 50, 100]))
            fallbacks.append(report.line([kind.capitalize(), *cells]))
    return "\n\n".join("\n".join(lines) for lines in (leads, floors, fallbacks) if lines[1:])


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="half of the smaller stores' points")
    for name, values in AXES.items():
        parser.add_argument(
            f"--{name}", nargs="+", type=lambda text: int(float(text)), help=f"{values}"
        )
    parser.add_argument("--kinds", nargs="+", choices=LEADS, default=list(LEADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="or none at all")
    parser.add_argument("--fallback", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--random", type=int, help="how many random points to add")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="of those")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turn", type=float, default=0.015, help="a side's seconds in a round")
    parser.add_argument("--chart", type=Path, help="where to draw the leads")
    return parser.parse_args()


def main() -> None:
    options = parsed()
    peers = [importlib.import_module(f"sides.peer_{name.lower()}") for name in options.peers]
    print(f"{report.machine()}\n\nThe random points are those of --seed {options.seed}.\n")
    print(
        report.head(
            "µs", "Point", ours.NAME, floor.NAME, *PEERS, FALLBACK, "Lead", "Over the floor"
        )
    )
    results = []
    for _, points in itertools.groupby(chosen_points(options), lambda point: point[:2]):
        for result in measure(list(points), peers, options):
            results.append(result)
            print(result.line(), flush=True)
    print(
        f"\n{summary(results)}\n\n{sum(r.is_short for r in results)} of {len(results)} are short."
    )
    if any(result.point == CENTRE for result in results):
        print(f"\n{centre(results)}")
    if options.chart:
        importlib.import_module("chart").draw(results, options.chart)


if __name__ == "__main__":
    main()
