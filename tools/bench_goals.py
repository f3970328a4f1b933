"""Times hindsight beside plain draws and SB3's HerReplayBuffer, and mix beside its streams."""

import argparse
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import report
import timing
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer

import rltask
from rltask.samplers import Prioritized

STEPS, BATCH = 1_000_000, 256
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}  # Those of FetchPush.
ZEROS = np.zeros(4 * BATCH, np.float32)


def free(achieved: np.ndarray, *_: Any) -> np.ndarray:
    """A reward function that takes no time."""
    return ZEROS[: len(achieved)]


def filled(steps: int, length: int, observe: Callable[[int], Any]) -> rltask.ReplayStore:
    store, actions = rltask.ReplayStore(seed=0), np.zeros((length, 4), np.float32)
    episode = rltask.Trajectory.from_arrays(observe(length + 1), actions, np.ones(length))
    store.add([episode] * (steps // length))
    return store


def with_goals(n: int) -> dict[str, np.ndarray]:
    """Each achieved goal holds its step's number."""
    numbers = np.arange(n, dtype=np.float32)[:, None]
    return {k: (numbers * (k != "desired_goal")).repeat(size, 1) for k, size in SIZES.items()}


def sb3(length: int) -> Callable[[], Any]:
    seen = spaces.Dict({k: spaces.Box(0, np.inf, (size,)) for k, size in SIZES.items()})
    env: Any = SimpleNamespace(env_method=lambda _, *given, indices: [free(*given)])
    buffer = HerReplayBuffer(STEPS, seen, spaces.Box(-1, 1, (4,)), env, "cpu")
    for key, values in with_goals(length + 1).items():
        buffer.observations[key].reshape(-1, length, SIZES[key])[:] = values[:-1]
        buffer.next_observations[key].reshape(-1, length, SIZES[key])[:] = values[1:]
    buffer.ep_start[:, 0], buffer.ep_length[:] = np.arange(STEPS) // length * length, length
    buffer.actions[:], buffer.rewards[:], buffer.dones[:], buffer.full = 0, 1, 0, True
    return lambda: buffer.sample(BATCH)


def hindsight(rounds: int) -> None:
    print(report.head("Hindsight", "Plain, µs", "With goals, µs", "Over plain", "SB3 over ours"))
    stores = {length: filled(STEPS, length, with_goals) for length in (50, 100_000)}
    cases = {
        "Episodes of 50 steps": (50, {}, None),
        "Episodes of 100,000 steps": (100_000, {}, None),
        "With `terminated`": (50, {}, free),
        "3-step windows": (50, {"n_step": 3}, None),
        "3-step windows, `terminated` and priorities": (
            50,
            {"n_step": 3, "sampler": Prioritized()},
            free,
        ),
    }
    calls = {}
    for name, (length, options, terminated) in cases.items():
        goals = rltask.Hindsight(free, terminated=terminated)
        stream = stores[length].transitions(BATCH, goals=goals, **options)
        batch = next(stream)
        is_later = batch.observations["desired_goal"][:, 0] > batch.step_numbers
        assert abs(is_later.mean() - 0.8) < 0.01
        assert (is_later == (batch.rewards == 0)).all()
        calls[name, "plain"] = stores[length].transitions(BATCH, **options).__next__
        calls[name, "goals"] = stream.__next__
        if not (options or terminated):
            calls[name, "SB3"] = sb3(length)
    times = timing.medians(calls, rounds, 0.02)
    for name in cases:
        plain, ours, peer = (times.get((name, side)) for side in ("plain", "goals", "SB3"))
        cells = plain, ours, ours / plain, peer and peer / ours
        print(report.line([name, *map(timing.shown, cells)]))


def mixing(rounds: int) -> None:
    print(report.head("Mix of two halves", "Both streams, µs", "Mixed, µs", "Over both"))

    def vectors(n: int) -> np.ndarray:
        return np.ones((n, 17), np.float32)

    flat, nested = (
        [filled(n, 1000, each) for n in (STEPS, 25_000)] for each in (vectors, with_goals)
    )
    frames = [filled(n, 1000, lambda n: np.ones((n, 84, 84), "u1")) for n in (40_000, 10_000)]
    cases = {
        "256 transitions of vectors": (flat, lambda store: store.transitions(128)),
        "20 × 256 of those": (flat, lambda store: store.transitions((20, 128))),  # noqa: RUF001
        "256 transitions of dicts": (nested, lambda store: store.transitions(128)),
        "32 slices of 64 vectors": (flat, lambda store: store.slices(16, 64)),
        "32 transitions of 4 Atari frames": (frames, lambda store: store.transitions(16, stack=4)),
    }
    for name, (stores, stream_of) in cases.items():
        (first, second), mixed = map(stream_of, stores), rltask.mix([*map(stream_of, stores)])
        calls = {"both": lambda a=first, b=second: (next(a), next(b)), "mixed": mixed.__next__}
        both, ours = timing.medians(calls, rounds, 0.02).values()
        print(report.line([name, *map(timing.shown, (both, ours, ours / both))]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    hindsight(rounds)
    print()
    mixing(rounds)


if __name__ == "__main__":
    main()
