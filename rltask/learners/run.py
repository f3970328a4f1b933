"""The run loop that every learner shares: train an epoch, save, report, and resume."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import gin
import jax
import numpy as np
from tqdm import tqdm

from rltask import checks
from rltask.checkpoint import File, StrPath, local, paths
from rltask.checkpoint import compression as codecs
from rltask.distributed import RayCollector, ShardedStore
from rltask.errors import InvalidArgument, InvalidData, InvalidFile, MissingFile
from rltask.learners import report
from rltask.learners.awr import AWR
from rltask.learners.remote import Team
from rltask.task import RLTask

_RECENT_EPISODES = 20


class Learner(Protocol):
    state: Any  # A pytree of arrays that holds all that changes in training.

    def train_epoch(self, epoch: int) -> tuple[list[float], dict[str, float]]:
        """Returns the total returns of the episodes that it played, and further metrics."""


@gin.configurable(module="rltask", denylist=["output_dir"])
def train(
    output_dir: StrPath,
    *,
    learner: Callable[[RLTask], Learner] = AWR,
    n_epochs: int = 100,
    target_return: float | None = None,
    compression: str | None = None,
    tensorboard: bool = False,
    collector: Callable[..., RayCollector] | None = None,
    store: Callable[..., ShardedStore] | None = None,
    ray_address: str | None = None,
) -> list[report.Row]:
    """Trains on the RLTask that gin describes, and returns the rows of metrics.csv.

    Each epoch ends in a save. If `output_dir` has one, the run goes on from there.

    Args:
        learner: Makes the learner from the task.
        n_epochs: Stops after this epoch.
        target_return: Stops earlier, once the last 20 episodes average at least this.
        compression: Of the saves: "zstd", or None.
        tensorboard: Whether to log the metrics to TensorBoard too, in `output_dir`.
        collector: RayCollector, to have runners play.
        store: ShardedStore, to have shards hold what the runners play.
        ray_address: Of a cluster to join. By default Ray starts one on this machine.
    """
    checks.function("learner", learner, "task -> learner, such as @AWR")
    n_epochs = checks.integer("n_epochs", n_epochs)
    target = math.inf if target_return is None else checks.number("target_return", target_return)
    compression, tensorboard = codecs.checked(compression), checks.flag("tensorboard", tensorboard)
    folder = os.fspath(output_dir) or os.curdir
    saved = paths.inside(folder, "task.pkl")
    if saved.has_locks and os.path.isfile(saved.folder):
        raise checks.refuse("output_dir", folder, "that is a file. Name a directory.")
    with contextlib.ExitStack() as stack:
        task = stack.enter_context(contextlib.closing(RLTask()))
        team = stack.enter_context(contextlib.closing(Team(task, collector, store, ray_address)))
        agent = team.learner(learner)
        saved.make_folder()
        if saved.has_locks:
            Path(lock := str(saved.beside(".lock"))).touch()
            refusal = f"Another run is using {folder}. Stop it, or choose another output directory."
            stack.enter_context(local.locked(lock, 2, refusal))
        run = _Run(saved, task, team, agent, compression)
        if tensorboard:
            place = saved.folder if saved.has_locks else folder
            run.board = stack.enter_context(contextlib.closing(report.Board(place)))
        return run.train(n_epochs, target)


def _is_unseeded() -> bool:
    return gin.get_bindings("RLTask", resolve_references=False).get("seed") is None


def _outline(space: Any) -> str:
    """Describes a space by what does not vary between processes, as its repr might."""
    known = (f"{k}={getattr(space, k)}" for k in ("shape", "n", "start") if hasattr(space, k))
    return f"{type(space).__name__}({', '.join(known)})"


class _Run:
    def __init__(
        self, path: File, task: RLTask, team: Team, learner: Learner, compression: str | None
    ) -> None:
        self._path, self._folder, self._task, self._learner = path, path.folder, task, learner
        self._team, self._compression = team, compression
        self.board: report.Board | None = None
        self._rows: list[report.Row] = []
        self._recent_returns: list[float] = []
        # What a save brings back with it, and so cannot change when a run resumes.
        self._fixed = {
            "env": task.env_name,
            "action_space": _outline(task.action_space),
            "observation_space": _outline(task.observation_space),
            "gamma": task.gamma,
            "max_steps": task.max_steps,
            "time_limit": task.time_limit,
            "seed": None if _is_unseeded() else task.seed,
        }
        if self._path.exists():
            self._resume()
        elif path.beside("metrics.csv").exists():
            raise MissingFile(
                f"{path.folder} has a metrics.csv, but no task.pkl to resume from. "
                "Restore that file, or choose another output directory. `rltask recover` "
                "gets the steps back, but not the learner."
            )

    def train(self, n_epochs: int, target: float) -> list[report.Row]:
        rows = self._rows
        report.write_config(self._path)
        self._report()  # A kill may have come just after a save.
        start = time.monotonic() - (rows[-1]["seconds"] if rows else 0)
        try:
            with tqdm(total=max(n_epochs, len(rows)), initial=len(rows), unit="epoch") as bar:
                while len(rows) < n_epochs and not self._has_reached(target):
                    self._train_epoch(len(rows) + 1, start)
                    self._report()
                    shown = {"steps": rows[-1]["steps"], "mean_return": rows[-1]["mean_return"]}
                    bar.set_postfix({k: f"{v:.0f}" for k, v in shown.items()}, refresh=False)
                    bar.update()
        finally:
            report.plot(self._path, rows, self._task.env_name)
        return rows

    def _report(self) -> None:
        report.write_metrics(self._path, self._rows)
        if self.board:
            self.board.catch_up(self._rows)

    def _has_reached(self, target: float) -> bool:
        is_full = len(self._recent_returns) == _RECENT_EPISODES
        return is_full and self._rows[-1]["mean_return"] >= target

    def _train_epoch(self, epoch: int, start: float) -> None:
        returns, metrics = self._learner.train_epoch(epoch)
        if not all(map(math.isfinite, metrics.values())):
            raise InvalidData(
                f"Training diverged in epoch {epoch}: {metrics}. The last save is kept. "
                "Lower the learning rate, or look for NaN in the observations."
            )
        self._recent_returns = (self._recent_returns + returns)[-_RECENT_EPISODES:]
        row = {
            "epoch": epoch,
            "steps": self._task.n_interactions(),
            "episodes": self._task.n_trajectories(),
            "mean_return": float(np.mean(self._recent_returns or math.nan)),
            **metrics,
            **self._team.metrics(self._rows),
            "seconds": round(time.monotonic() - start, 3),
        }
        self._team.store.metadata["run"] = {
            "fixed": self._fixed,
            "metrics": [*self._rows, row],
            "recent_returns": self._recent_returns,
            "learner": jax.tree_util.tree_leaves(self._learner.state),
        }
        self._team.save(self._path, self._compression)
        self._rows.append(row)

    def _resume(self) -> None:
        self._team.load(self._path)
        saved = self._team.store.metadata.get("run")
        if not isinstance(saved, dict) or "learner" not in saved:
            raise InvalidFile(
                f"{self._path} holds a task, but no learner. Choose another output directory."
            )
        remedy = "Change it back to resume, or choose another output directory."
        for name, value in self._fixed.items():
            if (before := saved["fixed"].get(name)) != value:
                message = f"{name}={value!r}, but the run in {self._folder} has {before!r}."
                raise InvalidArgument(f"{message} {remedy}", name)
        leaves, structure = jax.tree_util.tree_flatten(self._learner.state)
        if [np.shape(leaf) for leaf in leaves] != [np.shape(leaf) for leaf in saved["learner"]]:
            message = f"The learner's networks have other shapes than those in {self._folder}."
            raise InvalidArgument(f"{message} {remedy}", "hidden_sizes")
        restored = [jax.numpy.asarray(leaf) for leaf in saved["learner"]]
        self._learner.state = jax.tree_util.tree_unflatten(structure, restored)
        self._rows, self._recent_returns = saved["metrics"], saved["recent_returns"]
        if self._team.collector:
            self._team.collector.version = int(
                max(row.get("policy_version", 0) for row in self._rows)
            )
        report.say(f"Resuming {self._folder} after epoch {len(self._rows)}.")
