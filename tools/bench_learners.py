"""Trains the shipped DQN and PPO, and gives the share of their time that is inside the store."""

import collections
import contextlib
import functools
import io
import tempfile
import time
from typing import Any
from unittest import mock

import gin
import report

from rltask import ReplayStore, gin_files, learners
from rltask.learners.remote import Team
from rltask.store import Writer
from rltask.views import streams

RUNS = {
    "DQN": ("cartpole_dqn", ["train.n_epochs = 10"]),
    "DQN, by priority": ("cartpole_dqn", ["train.n_epochs = 10", "DQN.prioritized = True"]),
    "PPO": ("cartpole_ppo", ["train.n_epochs = 10"]),
}
DOORS = {
    "Writing": [(Writer, "step"), (Writer, "reset"), (ReplayStore, "annotate")],
    "Drawing": [
        (streams.Stream, "__next__"),
        (ReplayStore, "slices"),
        (ReplayStore, "transitions"),
        (ReplayStore, "update_priorities"),
    ],
    "Saving": [(Team, "save")],
}


def timed(method: Any, seconds: collections.Counter[str], kind: str) -> Any:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            seconds[kind] += time.perf_counter() - start

    return wrapper


def measure(config: str, bindings: list[str]) -> tuple[float, int, collections.Counter[str]]:
    """Returns a whole run's seconds and steps, and the seconds that it spends behind each door."""
    gin.clear_config()
    gin_files.parse_config_file(config, ["RLTask.seed = 0", *bindings])
    seconds: collections.Counter[str] = collections.Counter()
    with contextlib.ExitStack() as stack:
        for kind, doors in DOORS.items():
            for cls, name in doors:
                wrapper = timed(getattr(cls, name), seconds, kind)
                stack.enter_context(mock.patch.object(cls, name, wrapper))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        last = learners.train(stack.enter_context(tempfile.TemporaryDirectory()))[-1]
    return last["seconds"], last["steps"], seconds


def main() -> None:
    report.begin("Learner", "Steps", "Seconds", *DOORS, "In all")
    for name, run in RUNS.items():
        total, steps, seconds = measure(*run)
        shares = [f"{part / total:.1%}" for part in (*(seconds[k] for k in DOORS), seconds.total())]
        report.row(name, f"{steps:,}", f"{total:.0f}", *shares)


if __name__ == "__main__":
    main()
