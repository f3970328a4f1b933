"""Times R2D2's and Dreamer's batches beside the peers', and each view over plain slices."""

import argparse
import ctypes
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import checking
import numpy as np
import report
import timing
from sides import in_turn
from workloads import (
    ATARI,
    CARTPOLE,
    MUJOCO,
    Workload,
    aligned,
    episodes,
    origin_of,
    steps_of,
    table_of,
)

import rltask
from rltask.samplers import Passes

STATE, WIDTH, SHORT = 512, 64, (5, 45)
FRAMES, VECTORS = ATARI._replace(steps=50_000), MUJOCO._replace(steps=200_000, dist_inputs_size=0)
IMAGES = FRAMES._replace(steps=30_000, frame=(64, 64 * 3))
ROWS = {  # With the rows in a batch.
    "CartPole": (CARTPOLE._replace(steps=200_000, episode_lengths=(50, 1000)), 64),
    "MuJoCo": (VECTORS, 64),
    "Atari": (FRAMES._replace(steps=20_000), 16),
}


def trajectories(workload: Workload, has_state: bool = False) -> list[rltask.Trajectory]:
    """A state holds the number of its step."""
    made = []
    for arrays in episodes(workload):
        extras = {"state": arrays["rewards"][:, None].repeat(STATE, 1)} if has_state else None
        made.append(rltask.Trajectory.from_arrays(**arrays, extras=extras, terminated=True))
    return made


def filled(workload: Workload, has_state: bool = False) -> rltask.ReplayStore:
    store = rltask.ReplayStore(seed=0)
    store.add(trajectories(workload, has_state))
    return store


def checked(batch: Any) -> Any:
    """Each step must spell out its number, and follow the one before it in its segment."""
    (episode, t), is_step = origin_of(batch.observations), batch.mask > 0
    goes_on = is_step[:, 1:] & is_step[:, :-1] & ~getattr(batch, "first", ~is_step)[:, 1:]
    assert is_step.mean() > 0.7
    assert (t == batch.step_numbers)[is_step].all()
    assert ((np.diff(t) == 1) & (np.diff(episode) == 0))[goes_on].all()
    if batch.extras:
        assert (t[np.arange(len(t)), is_step.argmax(1)] == batch.extras["state"].T).all()
    return batch


def beside_peers(name: str, workload: Workload, peers: list[Any], rounds: int) -> None:
    is_r2d2 = name.startswith("R2D2")
    store, table = filled(workload, is_r2d2), table_of(workload, steps_of)
    for field, rows in table.items():
        table[field] = aligned(rows.shape, rows.dtype)
        table[field][:] = rows
    if is_r2d2:
        stream = store.slices(64, 80, burn_in=40, stride=40, once=["extras/state"])
    else:
        stream = store.packed(16, 64, include_final_state=True)
    shape = checked(next(stream)).mask.shape
    states = np.ones((workload.steps * is_r2d2, STATE), np.float32)
    starts = np.random.default_rng(0).integers(workload.steps, size=(1000, shape[0] * is_r2d2))
    take_states = in_turn(functools.partial(states.take, rows, 0) for rows in starts)
    calls = {"rltask": stream.__next__}
    for peer in peers:
        case = peer.slices(table)(*shape)
        checking.slices(case.arrays(case.call()), shape, case.keeps_to_episodes)
        calls[peer.NAME] = lambda draw=case.call: (draw(), take_states())
    ours, *theirs = times = list(timing.medians(calls, rounds, 0.03).values())
    print(report.line([name, *map(timing.shown, times), f"{min(theirs) / ours:.1f}"]), flush=True)


def views(workload: Workload, n: int) -> dict[str, Callable[[], Any]]:
    """Returns draws of n * WIDTH positions. Short episodes average about a tenth of a long row."""
    store, short = filled(workload), filled(workload._replace(episode_lengths=SHORT))
    long_rows = n // 4, WIDTH * 4
    streams = {
        "": store.slices(n, WIDTH),
        '`starts="any"`': store.slices(n, WIDTH, starts="any"),
        '`starts="fair"`': store.slices(n, WIDTH, starts="fair"),
        "`stride`": store.slices(n, WIDTH, stride=WIDTH // 2),
        "`burn_in`": store.slices(n, WIDTH - 16, burn_in=16),
        "`once`": store.slices(n, WIDTH, once=["returns"]),
        "`packed`": store.packed(n, WIDTH),
        "`packed`, short episodes": short.packed(*long_rows),
        "`whole=True`, short episodes": short.packed(*long_rows, whole=True),
    }
    for stream in streams.values():
        checked(next(stream))
    return {name: stream.__next__ for name, stream in streams.items()}


def pass_ratio(workload: Workload, n: int, rounds: int) -> float:
    """Times whole passes, since each is laid out as it begins."""
    store = filled(workload._replace(episode_lengths=SHORT))
    plain = filled(workload)

    def seconds(stream: Any) -> float:
        count = itertools.count()
        return timing.seconds(lambda: [next(count) for _ in stream]) / next(count)

    packed = functools.partial(store.packed, n // 4, WIDTH * 4, whole=True, sampler=Passes())
    sliced = functools.partial(plain.slices, n, WIDTH, sampler=Passes())
    return float(np.median([seconds(packed()) / seconds(sliced()) for _ in range(rounds)]))


def queue_ratio(workload: Workload, n: int, rounds: int) -> float:
    """Empties a full queue of each kind in turn. Filling it is not timed."""
    held, batches = trajectories(workload), workload.steps // (n * WIDTH) - 2

    def seconds(is_packed: bool) -> float:
        store = rltask.ReplayStore()
        with store.queue(n, WIDTH, max_steps=2 * workload.steps, packed=is_packed) as queue:
            store.add(held)
            checked(next(queue))
            return timing.seconds(queue.__next__, batches)

    return float(np.median([seconds(True) / seconds(False) for _ in range(rounds // 2 + 1)]))


def over_plain_slices(rounds: int) -> None:
    columns = []
    for workload, n in ROWS.values():
        times = timing.interleaved(views(workload, n), 3 * rounds, 0.008)
        plain = times.pop("")
        ratios = {name: np.median(time / plain) for name, time in times.items()}
        ratios["A pass of those, over a pass of slices"] = pass_ratio(workload, n, rounds)
        ratios["The packed queue, over the plain one"] = queue_ratio(workload, n, rounds)
        cells = {name: f"{ratio:.2f}" for name, ratio in ratios.items()}
        columns.append({"Plain slices, µs": timing.shown(np.median(plain))} | cells)
    print(report.head("Time over that of plain slices", *ROWS))
    for name in columns[0]:
        print(report.line([name, *(column[name] for column in columns)]))


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. Otherwise a peer pays for new pages in every batch."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peers", nargs="*", default=["flashbax", "cpprb"])
    options = parser.parse_args()
    over_plain_slices(options.rounds)
    if peers := [importlib.import_module(f"sides.peer_{name}") for name in options.peers]:
        keep_freed_memory()
        print("\n" + report.head("µs for a batch", "rltask", *(p.NAME for p in peers), "Lead"))
        beside_peers("R2D2, Atari", FRAMES, peers, options.rounds)
        beside_peers("R2D2, MuJoCo", VECTORS, peers, options.rounds)
        beside_peers("Dreamer", IMAGES, peers, options.rounds)


if __name__ == "__main__":
    main()
