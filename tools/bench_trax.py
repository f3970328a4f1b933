"""Times the real Trax 1.4.1 beside rltask: a batch of slices, and its AWR on each task class."""

import contextlib
import io
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import report
from timing import seconds
from trax_setup import agent, own_task, trax
from workloads import MUJOCO, episodes

import rltask
from rltask import compat
from rltask.returns import discounted_returns

ROUNDS = 9


def trax_trajectories() -> Iterator[Any]:
    for arrays in episodes(MUJOCO):
        observations, rewards = arrays["observations"], arrays["rewards"]
        made, returns = trax.rl.task.Trajectory(observations[0]), discounted_returns(rewards, 0.99)
        for t, reward in enumerate(rewards):
            step = {"action": arrays["actions"][t], "dist_inputs": arrays["dist_inputs"][t]}
            done = t == len(rewards) - 1
            made.extend(observations[t + 1], reward=reward, done=done, return_=returns[t], **step)
        yield made


def report_batches() -> None:
    held = [rltask.Trajectory.from_arrays(**arrays, terminated=True) for arrays in episodes(MUJOCO)]
    tasks = {
        "Trax": own_task(initial_trajectories=list(trax_trajectories()), max_steps=1),
        "rltask.compat": compat.RLTask("CartPole-v1", held),
        "rltask": rltask.RLTask("CartPole-v1", held),
    }
    draws = {
        name: task.trajectory_batch_stream(MUJOCO.batch_size, None, MUJOCO.slice_length).__next__
        for name, task in tasks.items()
    }
    # Trax converts a trajectory when it first draws it, and keeps the arrays.
    times = {"Trax, its first 3 batches": [seconds(draws["Trax"]) for _ in range(3)]}
    for trajectory in tasks["Trax"].trajectories[0]:
        trajectory.to_np(margin=0)
    for name, draw in draws.items():
        observations, _, *rest = draw()
        rewards = rest[name == "rltask"]
        assert observations.shape == (
            MUJOCO.batch_size,
            MUJOCO.slice_length,
            MUJOCO.observation_size,
        )
        assert (observations[..., 1] == rewards).all()
        assert (np.diff(rewards) == 1).all()
    for _, (name, draw) in itertools.product(range(ROUNDS), draws.items()):
        times.setdefault(name, []).append(seconds(draw, 2 if name == "Trax" else 200))
    report.begin("256 slices of 32", "Median µs", "Over rltask.compat's", "Over rltask's")
    medians = {name: np.median(rounds) * 1e6 for name, rounds in times.items()}
    for name, median in medians.items():
        ratios = [f"{median / medians[ours]:,.1f}" for ours in list(tasks)[1:]]
        label = "Trax, with every trajectory converted" if name == "Trax" else name
        report.row(label, f"{median:,.0f}", *ratios)


def agent_seconds(make_task: Callable[..., Any]) -> float:
    """Every episode is held to 8 steps, so that both sides play as much whatever they learn."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        task = make_task(initial_trajectories=100, max_steps=8)
        options = {"n_trajectories_per_epoch": 25, "n_replay_epochs": 10, "output_dir": folder}
        trained = agent("AWR", task, width=64, steps=40, batch=256, **options)
        trained.run(5)
        trained.close()
        return time.perf_counter() - start


def report_agent() -> None:
    makers = {
        "Trax": own_task,
        "rltask.compat": lambda **options: compat.RLTask("CartPole-v0", **options),
    }
    agent_seconds(makers["rltask.compat"])  # JAX keeps some of what it compiles.
    rounds = [[agent_seconds(make) for make in makers.values()] for _ in range(3)]
    report.begin("Trax's AWR on the task of", "Median s of 3 runs")
    for name, own in zip(makers, np.transpose(rounds), strict=True):
        report.row(name, f"{np.median(own):.1f}")


if __name__ == "__main__":
    report_agent()
    report_batches()
