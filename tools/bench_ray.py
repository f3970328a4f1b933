"""Measures collection and sharded replay on a Ray node of this machine. Linux only."""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from quiet_ray import quieten
from timing import interleaved, with_spread
from workloads import MUJOCO, episodes

import rltask
from rltask.distributed import RayCollector, ShardedStore

ROUNDS = 9


class Busy(gymnasium.Env):
    """Each step sleeps, or counts up to `work`."""

    def __init__(self, sleep: float = 0, work: int = 0, length: int = 200, size: int = 16) -> None:
        self.sleep, self.work, self.length, self.seen = (
            sleep,
            work,
            length,
            np.zeros(size, np.uint8),
        )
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
    return np.zeros(len(observations), np.int64), None


def collector(n: int, max_staleness: int = 0, store: Any = None, **env: Any) -> RayCollector:
    task = rltask.RLTask(partial(Busy, **env), [], max_replay_steps=20_000, seed=0)
    return RayCollector(task, policy, n, max_staleness=max_staleness, store=store)


def rates(calls: dict[str, Callable[[], int]]) -> dict[str, np.ndarray]:
    """Returns steps a second in each of some interleaved rounds. A call returns its steps."""
    found: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            found[name].append(call() / (time.perf_counter() - start))
    return {name: np.array(own[1:]) for name, own in found.items()}


def collecting(runners: RayCollector, each: int) -> Callable[[], int]:
    steps = each * runners.n_runners
    return lambda: runners.collect(None, steps) * 0 or steps


def bare_loop(steps: int, work: int) -> int:
    env = Busy(work=work)
    for _ in range(steps):
        if env.step(0)[2]:
            env.reset()
    return steps


def row(name: str, ours: np.ndarray, other: np.ndarray) -> str:
    return (
        f"| {name} | {with_spread(ours)} | {with_spread(other)} | {np.median(ours / other):.2f} |"
    )


def report_scaling() -> None:
    print("| Steps a second | Runners | Beside | Ratio |\n|---|---|---|---|")
    with collector(1, sleep=0.005) as one, collector(8, sleep=0.005) as eight:
        found = rates({"one": collecting(one, 100), "eight": collecting(eight, 100)})
    print(row("5 ms of sleep: 8 runners, beside 1", found["eight"], found["one"]))
    pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    with pool, collector(2, work=50_000) as two:
        plain = lambda: sum(pool.map(bare_loop, [1000] * 2, [50_000] * 2))  # noqa: E731
        found = rates({"runners": collecting(two, 1000), "plain": plain})
    print(row("CPU-bound: 2 runners, beside 2 processes", found["runners"], found["plain"]))


def drivers_ms(runners: RayCollector, each: int, params: Any = None) -> float:
    """Returns the CPU time that one runner's round costs the learner's process, on all threads."""
    times = []
    for _ in range(25):
        start = time.process_time()
        runners.collect(params, each * runners.n_runners)
        times.append(time.process_time() - start)
    return float(np.median(times[5:])) * 1e3 / runners.n_runners


def report_costs() -> None:
    print("\n| For | CPU ms |\n|---|---|")
    with collector(4, length=10**9) as runners:
        print(f"| A runner's round | {(base := drivers_ms(runners, 10)):.2f} |")
        per_mb = (drivers_ms(runners, 10, np.ones(10**7, np.uint8)) - base) * 4 / 10
        status = runners._runners[0].__ray_call__.remote(
            lambda _: Path("/proc/self/status").read_text()
        )
        memory = int(re.search(r"RssAnon:\s+(\d+)", runners._runners.get(status))[1]) / 1e3
    print(f"| Each MB of parameters, once for all runners | {per_mb:.2f} |")
    with collector(2, length=5) as runners:
        print(f"| Each trajectory | {(drivers_ms(runners, 1000) - base) / 200:.3f} |")
    with collector(2, length=10**9, size=10_000) as runners:
        print(f"| Each MB of steps | {(drivers_ms(runners, 1000) - base) / 10:.2f} |")
    store = ShardedStore(2, max_replay_steps=20_000)
    with store, collector(2, store=store, length=10**9, size=10_000) as runners:
        print(f"| Each MB of steps, on to shards | {(drivers_ms(runners, 1000) - base) / 10:.2f} |")
    print(f"\nA runner without JAX takes {memory:.0f} MB.")


def report_draws() -> None:
    made = [
        rltask.Trajectory.from_arrays(**own) for own in episodes(MUJOCO._replace(steps=200_000))
    ]
    with ShardedStore(2, seed=0) as sharded:
        calls = {}
        for name, store in (("sharded", sharded), ("plain", rltask.ReplayStore(seed=0))):
            store.add(made)
            for n in (256, 8192):
                stream = store.transitions(n, sampler=rltask.samplers.Prioritized())
                calls[name, f"{n:,} transitions"] = store.transitions(n).__next__
                calls[name, f"{n:,} by priority, and their update"] = (
                    lambda store=store, stream=stream: store.update_priorities(
                        next(stream).keys, 2.0
                    )
                )
        times = interleaved(calls, ROUNDS, 0.1)
    print(
        "\n| µs, on [MuJoCo's](performance.md) fields | Two shards | `ReplayStore` |\n|---|---|---|"
    )
    for what in [what for name, what in times if name == "plain"]:
        sides = (with_spread(times[name, what]) for name in ("sharded", "plain"))
        print(f"| {what} | {' | '.join(sides)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="r") as home:
        quieten(Path(home))
        import ray

        ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
        try:
            report_scaling()
            report_costs()
            report_draws()
        finally:
            ray.shutdown()
