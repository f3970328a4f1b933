"""Prints the figures of docs/distributed.md, from a Ray node on this machine. Linux only."""

import contextlib
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import report
from quiet_ray import quieten
from timing import interleaved, shown, with_spread
from workloads import MUJOCO, episodes

import rltask
from rltask.distributed import RayCollector, ShardedStore
from rltask.samplers import Prioritized, Uniform

TURNS = 9
FRAME, ROUND = 84 * 84, 1000  # The bytes of an Atari frame, and the steps of a runner's round.
UPDATE_SECONDS, UPDATES_PER_WRITE = 0.005, 32


class Busy(gymnasium.Env):
    """Each step sleeps, or counts up to `work`."""

    def __init__(self, sleep: float = 0, work: int = 0, length: int = 200, size: int = 16) -> None:
        self.sleep, self.work, self.length = sleep, work, length
        self.seen = np.zeros(size, np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, (size,), np.uint8)
        self.action_space, self.t = gymnasium.spaces.Discrete(2), 0

    def reset(self, **_: Any) -> Any:
        self.t = 0
        return self.seen, {}

    def step(self, action: Any) -> Any:
        if self.sleep:
            time.sleep(self.sleep)
        self.t += 1
        return self.seen, float(sum(range(self.work))), self.t == self.length, False, {}


def policy(params: Any, observations: Any, context: Any, generator: Any) -> Any:
    """If `params` is a list, a round begins with a pause of the seconds in it."""
    if isinstance(params, list) and params:
        time.sleep(params.pop())
    return np.zeros(len(observations), np.int64), None


@contextlib.contextmanager
def team(n_runners: int, n_shards: int = 0, held: int = 20_000, **env: Any) -> Iterator[Any]:
    """Gives a collector, whose store keeps so many steps."""
    task = rltask.RLTask(partial(Busy, **env), [], max_replay_steps=held, seed=0)
    with contextlib.ExitStack() as stack:
        store = n_shards and stack.enter_context(ShardedStore(n_shards, max_replay_steps=held))
        yield stack.enter_context(RayCollector(task, policy, n_runners, store=store or None))


def ask(actors: Any, function: Callable[[], Any]) -> list[Any]:
    """Returns what a function gives in each actor's process."""
    return [actors.get(own.__ray_call__.remote(lambda _: function())) for own in actors.handles]


def in_turns(
    calls: Mapping[Any, Callable[[], Any]], clock: Callable[[], Any], turns: int = TURNS
) -> dict[Any, np.ndarray]:
    """Returns each call's milliseconds by a clock in each turn, after two turns of warming up."""
    found: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(turns + 2):
        for name, call in calls.items():
            start = clock()
            call()
            found[name].append((clock() - start) * 1e3)
    return {name: np.array(own[2:]) for name, own in found.items()}


def bare_loop(steps: int, work: int) -> None:
    env = Busy(work=work)
    for _ in range(steps):
        if env.step(0)[2]:
            env.reset()


def report_scaling() -> None:
    def row(name: str, calls: dict[str, Callable[[], Any]], *steps: int) -> None:
        times = in_turns(calls, time.perf_counter).values()
        ours, other = (n * 1e3 / own for n, own in zip(steps, times, strict=True))
        report.row(name, with_spread(ours), with_spread(other), f"{np.median(ours / other):.2f}")

    report.begin("Steps a second", "Runners", "Beside", "Ratio")
    with team(8, sleep=0.005) as eight, team(1, sleep=0.005) as one:
        calls = {"8": partial(eight.collect, None, 400), "1": partial(one.collect, None, 50)}
        row("5 ms of sleep: 8 runners, beside 1", calls, 400, 50)
    pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    with pool, team(2, work=50_000) as two:
        calls = {
            "runners": partial(two.collect, None, 1000),
            "plain": lambda: list(pool.map(bare_loop, [500] * 2, [50_000] * 2)),
        }
        row("CPU-bound: 2 runners, beside 2 processes that store nothing", calls, 1000, 1000)


def report_sizes() -> float:
    """Returns the learner's CPU ms for each MB that its own store takes."""
    cases = {  # The shards, and each size's steps and their bytes.
        "500 steps, to two shards": (2, (500, 2000), (500, 100_000)),
        "Steps of 7 kB, to two shards": (2, (143, 7000), (7143, 7000)),
        "500 steps, to the task's own store": (0, (500, 2000), (500, 100_000)),
    }
    ratios = "Ratio", "At equal durations", "On the calling thread"
    report.begin("The learner's CPU ms for a round of", "1 MB", "50 MB", *ratios)

    def clocks() -> np.ndarray:
        return np.array([time.process_time(), time.thread_time(), time.perf_counter()])

    def measured(call: Callable[..., Any], pause: float = 0) -> np.ndarray:
        start = clocks()
        call(params=[max(pause, 0) / 1e3])
        return (clocks() - start) * 1e3

    for name, (n_shards, *sizes) in cases.items():
        with contextlib.ExitStack() as stack:
            calls, turns = [], []
            for n, size in sizes:
                runner = stack.enter_context(team(1, n_shards, 2 * n, size=size, length=1000))
                calls.append(partial(runner.collect, n_steps=n))
            for _ in range(25):
                small, large = map(measured, calls)
                turns.append([small, large, measured(calls[0], pause=large[2] - small[2])])
        small, large, slowed = np.transpose(turns[4:], (1, 2, 0))
        pairs = (large[0], small[0]), (large[0], slowed[0]), (large[1], small[1])
        cells = (f"{np.median(over / under):.2f}" for over, under in pairs)
        report.row(name, with_spread(small[0]), with_spread(large[0]), *cells)
    return float(np.median(large[0] - small[0])) / 49


def report_costs(own_mb: float) -> None:
    """Measures rounds of frames with 2 and with 8 runners, and extends the line through them."""
    with team(2, 2, 8000, size=FRAME) as two, team(8, 2, 8000, size=FRAME) as eight:
        calls = {
            "two": partial(two.collect, None, 2 * ROUND),
            "eight": partial(eight.collect, None, 8 * ROUND),
            "params": partial(two.collect, np.ones(10**7, np.uint8), 2 * ROUND),
        }
        ms = {k: np.median(own) for k, own in in_turns(calls, time.process_time, 15).items()}
        shards = eight._store._shards.actors
        theirs = in_turns({0: calls["eight"]}, lambda: sum(ask(shards, time.process_time)), 5)[0]
        [status, _] = ask(two._runners, Path("/proc/self/status").read_text)
    runner, shards_ms = (ms["eight"] - ms["two"]) / 6, np.median(theirs) / 8
    shard = (ms["two"] - 2 * runner) / 2
    report.begin("For", "CPU ms")
    report.row("The learner, for each runner's round", shown(runner))
    report.row("The learner, for each shard in a call of `collect`", shown(shard))
    report.row("The learner, for each MB of parameters", shown((ms["params"] - ms["two"]) / 10))
    report.row("The learner, for each MB of steps if there are no shards", shown(own_mb))
    report.row("The shards together, for each runner's round", shown(shards_ms))

    mb = FRAME * ROUND / 1e6
    report.begin(
        "Runners", "Shards", "The learner's core", "Each shard's core", "Into each shard",
        "The learner's core with no shards",
    )  # fmt: skip
    for n, n_shards in (10, 2), (100, 10), (1000, 100):
        shares = n * runner + n_shards * shard, n * shards_ms / n_shards, n * (runner + mb * own_mb)
        ours, theirs, alone = (f"{share / 1e3:,.0%}" for share in shares)
        report.row(f"{n:,}", n_shards, ours, theirs, f"{n * mb / n_shards:.0f} MB/s", alone)
    memory = int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) / 1e3
    print(f"\nA runner without JAX takes {memory:.0f} MB.")


def asleep() -> None:
    """An update on an accelerator."""
    time.sleep(UPDATE_SECONDS)


def busy() -> None:
    """An update that keeps a core busy, mostly without the GIL, as JAX does on a CPU."""
    end, numbers = time.perf_counter() + UPDATE_SECONDS, np.ones(20_000)
    while time.perf_counter() < end:
        np.sin(numbers)


def waiting(store: Any, sampler: Any, update: Callable[[], None], written: Any) -> Any:
    """Returns a function that learns for a while, and tells what share of that was not updates."""
    stream = store.transitions(256, sampler=sampler)

    def learn() -> float:
        store.add(written)
        start, updating = time.perf_counter(), 0.0
        for _ in range(UPDATES_PER_WRITE):
            batch, begun = next(stream), time.perf_counter()
            update()
            updating += time.perf_counter() - begun
            if isinstance(sampler, Prioritized):
                store.update_priorities(batch.keys, np.abs(batch.rewards) + 1)
        return 1 - updating / (time.perf_counter() - start)

    return learn


def report_draws() -> None:
    workload = MUJOCO._replace(steps=200_000)
    made = [rltask.Trajectory.from_arrays(**own) for own in episodes(workload)]
    with ShardedStore(2, seed=0) as two, ShardedStore(8, seed=0) as eight:
        plain = rltask.ReplayStore(seed=0)
        for store in two, eight, plain:
            store.add(made)
        report.begin("µs, with nothing in flight", "Two shards", "`ReplayStore`")
        for n in 256, 8192:
            calls = {own: own.transitions(n).__next__ for own in (two, plain)}
            times = interleaved(calls, TURNS, 0.05).values()
            report.row(f"{n:,} transitions", *map(with_spread, times))

        report.begin("Time spent waiting, with updates of 5 ms", "`Uniform`", "`Prioritized`")
        cases = [(two, ahead, asleep) for ahead in (0, 32, 64)]
        for store, ahead, update in (
            *cases,
            (two, 64, busy),
            (eight, 64, asleep),
            (plain, 0, asleep),
        ):
            name = "`ReplayStore`"
            if store is not plain:
                store.draw_ahead, name = ahead, f"{store.n_shards} shards, `draw_ahead={ahead}`"
            shares = []
            for sampler in Uniform(), Prioritized():
                learn = waiting(store, sampler, update, made[0])
                shares.append(np.mean([learn() for _ in range(TURNS)][1:]))
            name += ", with updates that keep a core busy" * (update is busy)
            report.row(name, *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="r") as home:
        quieten(Path(home))
        import ray

        ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
        try:
            print(report.machine())
            report_scaling()
            report_costs(report_sizes())
            report_draws()
        finally:
            ray.shutdown()
