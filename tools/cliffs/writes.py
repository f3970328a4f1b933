"""Writes beside other uses of the store, and whole rollouts, each over its plain case."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import timing
from workloads import CARTPOLE, MUJOCO, Workload, episodes

import rltask
from cliffs import CAP, Table, vector_steps
from rltask import device

ROLLOUT = (128, 2048)
Call = Callable[[], Any]


def compared(make: Callable[[bool], Call]) -> tuple[float, float, float]:
    """`make` takes whether to make the unusual case."""
    own, usual = timing.medians({flag: make(flag) for flag in (True, False)}, 9, 0.02).values()
    return own, usual, own / usual


def _episode() -> rltask.Trajectory:
    arrays = next(episodes(MUJOCO._replace(episode_lengths=(100, 100))))
    return rltask.Trajectory.from_arrays(**arrays, terminated=True)


def _full(episode: rltask.Trajectory) -> rltask.ReplayStore:
    store = rltask.ReplayStore(max_replay_steps=CAP // 10)
    store.add([episode] * (CAP // 1000))
    return store


def add_in_list(is_listed: bool) -> Call:
    episode = _episode()
    return functools.partial(_full(episode).add, [episode] if is_listed else episode)


def add_beside_writer(has_writer: bool) -> Call:
    episode, step = _episode(), vector_steps(MUJOCO, 2048)
    store = _full(episode)
    if not has_writer:
        return lambda: store.add(episode)
    writer = store.writer(2048)
    writer.reset(step["new_observation"])
    writer.step(**step)
    return lambda _=writer: store.add(episode)


def step_beside_queue(has_queue: bool) -> Call:
    store, observation = rltask.ReplayStore(), np.ones(4, np.float32)
    queue, writer = has_queue and store.queue(32, 16, max_steps=10**9), store.writer()
    writer.reset(observation)
    return lambda _=queue: writer.step(0, 1.0, observation)


def many_leaves(is_ours: bool) -> Call:
    """200 numbers for each of 4,096 environments, under a cap of 50 vector steps."""
    leaves, step = (
        {f"x{i}": np.ones(4096, np.float32) for i in range(200)},
        vector_steps(CARTPOLE, 4096),
    )
    if is_ours:
        writer = rltask.ReplayStore(max_replay_steps=50 * 4096).writer(4096)
        writer.reset(leaves)
        call = functools.partial(writer.step, step["action"], step["reward"], leaves)
    else:
        values = [*leaves.values(), step["action"], step["reward"]]
        rings, at = [np.empty((50, 4096), value.dtype) for value in values], 0

        def call() -> None:
            nonlocal at
            at = (at + 1) % 50
            for ring, value in zip(rings, values, strict=True):
                ring[at] = value

    timing.seconds(call, 75)
    return call


def _draining(steps: dict[str, np.ndarray], store: rltask.ReplayStore) -> tuple[Call, Call]:
    """Returns an insert into a ring, and a drain of it."""
    ring, by_env = (
        device.TrajectoryRing(*ROLLOUT[::-1]),
        jax.tree.map(lambda x: x.swapaxes(0, 1), steps),
    )
    seen, ended = by_env["new_observation"], by_env["terminated"]
    before = np.roll(seen, 1, axis=1)  # So each drain goes on with the episodes of the last.
    parts = before, by_env["action"], by_env["reward"], seen, ended, ended & False
    given = jax.device_put(device.Rollout(*parts, by_env.get("dist_inputs")))
    example = jax.tree.map(lambda x: x[0, 0], given)
    state = ring.init(example.observations, example.actions, dist_inputs=example.dist_inputs)
    insert = jax.jit(ring.insert, donate_argnums=0)

    def fill() -> None:
        nonlocal state
        state = jax.block_until_ready(insert(state, given))

    def drain() -> None:
        nonlocal state
        state = ring.drain(state, store)

    return fill, drain


def rollout(workload: Workload, way: str) -> tuple[float, ...]:
    """The copies make one array of each field with NumPy, in memory that they already have."""
    steps, store = vector_steps(workload, *ROLLOUT), rltask.ReplayStore(max_replay_steps=CAP)
    sources = [rows.swapaxes(0, 1) for name, rows in steps.items() if name != "reset_observation"]
    targets, before = [np.empty(rows.shape, rows.dtype) for rows in sources], lambda: None
    if way == "by `drain`":
        before, add = _draining(steps, store)
    else:
        writer = store.writer(ROLLOUT[1])
        writer.reset(steps["reset_observation"][0])
        given = jax.device_put(steps) if way == "from JAX" else steps
        each = [{name: rows[t] for name, rows in steps.items()} for t in range(ROLLOUT[0])]

        def add() -> Any:
            if way == "step by step":
                return [writer.step(**step) for step in each]
            return writer.rollout(**given)

    def copy(is_straight: bool) -> None:
        for target, rows in zip(targets, sources, strict=True):
            source = rows.swapaxes(0, 1) if is_straight else rows
            np.copyto(target.reshape(source.shape), source)

    times, calls = [], (add, lambda: copy(is_straight=False), lambda: copy(is_straight=True))
    for _ in range(12):
        before()
        times.append([timing.seconds(call) for call in calls])
    assert store.n_steps == CAP
    own, transposing, straight = np.median(times[5:], axis=0) * 1e3
    return own, own / transposing, own / straight


_CASES = {
    "`add([t])`, over `add(t)`": add_in_list,
    "`add` beside a writer of 2,048 environments, over `add`": add_beside_writer,
    "A step while a queue exists, over a step": step_beside_queue,
    "200 leaves of 4,096 environments, over a NumPy ring": many_leaves,
}
TABLES = [
    Table(
        ("Writes", "µs", "The plain case", "Ratio"),
        {name: functools.partial(compared, make) for name, make in _CASES.items()},
    ),
    Table(
        (
            "A rollout of [128, 2048]",
            "ms",
            "Over a copy that transposes it",
            "Over a straight copy",
        ),
        {
            f"{workload.name}, {way}": functools.partial(rollout, workload, way)
            for workload in (CARTPOLE, MUJOCO)
            for way in ("from NumPy", "from JAX", "by `drain`", "step by step")
        },
    ),
]
