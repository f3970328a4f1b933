"""Times SAC on Pendulum-v1 beside Stable-Baselines3's, until the last 20 episodes average -200.

Each run has a process of its own, and all the cores. Its time leaves out imports, and includes
compiling. Ours saves, and may stop, every 1,000 steps. SB3's may stop after any episode.
"""

import argparse
import contextlib
import io
import math
import multiprocessing
import statistics
import tempfile
import time
from typing import Any

import report

TARGET, EPISODE = -200, 200
ZOO = {"learning_rate": 1e-3}  # All that RL Baselines3 Zoo's hyperparams/sac.yml sets for Pendulum.
LIKE_OURS = {"learning_rate": 3e-3, "batch_size": 128, "tau": 0.02, "gamma": 0.98}
LIKE_OURS |= {"learning_starts": 1000, "train_freq": 8, "gradient_steps": 8}
LIKE_OURS |= {"policy_kwargs": {"net_arch": [64, 64]}}


def ours(seed: int) -> tuple[float, int, float]:
    """Returns the seconds, the steps and the last average."""
    from rltask import gin_files, learners

    gin_files.parse_config_file("pendulum_sac", [f"RLTask.seed = {seed}"])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        last = learners.train(folder)[-1]
        return time.perf_counter() - start, int(last["steps"]), last["mean_return"]


def theirs(seed: int, settings: dict[str, Any], limit: float) -> tuple[float, int, float]:
    import torch
    from stable_baselines3 import SAC

    def trial(threads: int) -> float:
        torch.set_num_threads(threads)
        start = time.perf_counter()
        warm.train(20, warm.batch_size)
        return time.perf_counter() - start

    # PyTorch imports more at its first update, and small networks may be faster on one thread.
    warm = SAC("MlpPolicy", "Pendulum-v1", device="cpu", **settings | {"learning_starts": 8})
    warm.learn(16)
    torch.set_num_threads(min({1, torch.get_num_threads()}, key=trial))
    start, average = time.perf_counter(), -math.inf
    model = SAC("MlpPolicy", "Pendulum-v1", seed=seed, device="cpu", **settings)
    while average < TARGET and time.perf_counter() - start < limit:
        model.learn(EPISODE, reset_num_timesteps=False)
        if len(returns := [episode["r"] for episode in model.ep_info_buffer]) >= 20:
            average = statistics.mean(returns[-20:])
    return time.perf_counter() - start, model.num_timesteps, average


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=40, help="after which SB3 is stopped")
    options, first = parser.parse_args(), None
    sides = {
        "rltask, `pendulum_sac`": (ours,),
        "SB3, with the same settings": (theirs, LIKE_OURS, options.seconds),
        "SB3, with its Zoo's settings": (theirs, ZOO, options.seconds),
    }
    report.begin("SAC on Pendulum", "Steps to the target", "Seconds", "Time, over ours")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (run, *settings) in sides.items():
            runs = [pool.apply(run, (seed, *settings)) for seed in options.seeds]
            seconds, steps, averages = zip(*runs, strict=True)
            first = first or sum(seconds)
            overs = ["over " * (average < TARGET) for average in averages]  # It was stopped.
            cells = [
                "; ".join(f"{over}{n:,.0f}" for over, n in zip(overs, numbers, strict=True))
                for numbers in (steps, seconds)
            ]
            ratio = f"{max(overs)}{sum(seconds) / first:.1f}"
            report.row(name, *cells, ratio)


if __name__ == "__main__":
    main()
