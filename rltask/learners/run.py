"""The run loop that every learner shares: train an epoch, save, report, and resume."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import Any, Protocol

import gin
import numpy as np
from tqdm import tqdm

from rltask import checkpoint
from rltask.checkpoint import File, StrPath
from rltask.checkpoint.files import local, paths
from rltask.checkpoint.format import compression as codecs
from rltask.checkpoint.format import upgrade
from rltask.distributed import RayCollector, ShardedStore
from rltask.errors import InvalidArgument, InvalidData, InvalidFile, MissingFile
from rltask.learners import leaves, report, setup
from rltask.learners.remote import COLUMNS, Team
from rltask.replay import core_of
from rltask.store import Store
from rltask.system import urls
from rltask.task import RLTask
from rltask.values import checks

_RECENT_EPISODES, _CONFIG = 20, "operative_config.gin"
_OWN_COLUMNS = {"epoch", "steps", "episodes", "mean_return", "seconds", *COLUMNS}


class Learner(Protocol):
    state: Any  # A pytree of arrays that holds all that one epoch hands on to the next.

    def train_epoch(self, epoch: int) -> tuple[list[float], dict[str, float]]:
        """Returns the total returns of the episodes that it played, and further metrics."""


@gin.configurable(module="rltask", denylist=["output_dir"])
def train(
    output_dir: StrPath,
    *,
    learner: Callable[[RLTask], Learner] | None = None,
    n_epochs: int = 100,
    target_return: float | None = None,
    compression: str | None = None,
    tensorboard: bool = False,
    resume_episodes: bool = True,
    collector: Callable[..., RayCollector] | None = None,
    store: Callable[..., ShardedStore] | None = None,
    ray_address: str | None = None,
) -> list[report.Row]:
    """Trains on the RLTask that gin describes, and returns the rows of metrics.csv.

    Each epoch ends in a save. If `output_dir` has one, the run goes on from there.

    Args:
        learner: Makes the learner from the task. By default it is the one that has bindings, or
            with none AWR.
        n_epochs: Stops after this epoch.
        target_return: Stops earlier, once the last 20 episodes average at least this.
        compression: Of the saves: "zstd", or None.
        tensorboard: Whether to log the metrics to TensorBoard too, in `output_dir`.
        resume_episodes: Whether a run that goes on plays its open episodes again, to go on with
            them. Otherwise it truncates them.
        collector: RayCollector, to have runners play.
        store: ShardedStore, to have shards hold what the runners play.
        ray_address: Of a cluster to join. By default Ray starts one on this machine.
    """
    inferred = {}
    if learner is None:
        learner = gin.get_configurable(name := setup.bound_learner())
        inferred["train.learner"] = f"@{name.removeprefix('rltask.')}"
    checks.function("learner", learner, "task -> learner, such as @AWR")
    n_epochs = checks.integer("n_epochs", n_epochs)
    target = math.inf if target_return is None else checks.number("target_return", target_return)
    compression, tensorboard = codecs.checked(compression), checks.flag("tensorboard", tensorboard)
    resume_episodes = checks.flag("resume_episodes", resume_episodes)
    folder = os.fspath(output_dir) or os.curdir
    saved = paths.inside(folder, "task.pkl")
    if saved.has_locks and os.path.isfile(saved.folder):
        raise checks.refuse("output_dir", folder, "that is a file. Name a directory.")
    with contextlib.ExitStack() as stack:
        task = stack.enter_context(contextlib.closing(setup.RunTask()))
        fixed = setup.fixed_facts(task)
        team = stack.enter_context(contextlib.closing(Team(task, collector, store, ray_address)))
        agent = team.learner(learner)
        inferred = setup.given_in_python(learner, agent) | inferred
        saved.make_folder()
        if saved.has_locks:
            refusal = f"Another run is using {folder}. Stop it, or choose another output directory."
            stack.enter_context(local.locked(str(saved.beside(".lock")), 2, refusal))
        stack.callback(checkpoint.wait, core_of(team.store))  # A Ctrl-C does not stop a save.
        run = _Run(saved, task, team, agent, compression, fixed, inferred)
        run.resume(resume_episodes)
        if tensorboard:
            place = saved.folder if saved.has_locks else folder
            run.board = stack.enter_context(contextlib.closing(report.Board(place)))
        return run.train(n_epochs, target)


class _Run:
    def __init__(
        self,
        path: File,
        task: RLTask,
        team: Team,
        learner: Learner,
        compression: str | None,
        fixed: setup.Facts,
        inferred: dict[str, str],
    ) -> None:
        self._path, self._folder, self._task, self._learner = path, path.folder, task, learner
        self._team, self._compression, self._fixed = team, compression, fixed
        self._inferred = inferred  # The bindings that are in force though the config lacks them.
        self.board: report.Board | None = None
        self._rows: list[report.Row] = []
        self._recent_returns: list[float] = []
        self._configs: list[tuple[int, str]] = []  # Each with the first epoch that it trained.
        leaves.check_can_be_saved(learner.state)
        self._infinite_at_first = leaves.infinite(learner.state)

    def resume(self, resume_episodes: bool) -> None:
        """Goes on from the save, if there is one."""
        if (path := self._path).exists():
            self._load(resume_episodes)
        elif path.beside("metrics.csv").exists():
            raise MissingFile(
                f"{path.folder} has a metrics.csv, but no task.pkl to resume from. "
                "Restore that file, or choose another output directory. `rltask recover` "
                "gets the steps back, but not the learner."
            )

    def train(self, n_epochs: int, target: float) -> list[report.Row]:
        rows, config = self._rows, setup.config_text(self._inferred)
        self._write_config(self._configs or [(1, config)])
        if rows and (len(rows) >= n_epochs or self._has_reached(target)):
            unused = setup.differences(config, self._configs[-1][1])
            report.say(
                "This run has finished, so nothing is trained"
                f"{' with ' * bool(unused)}{', '.join(unused)}. To go on, raise train.n_epochs "
                "and train.target_return. To start over, choose another output directory."
            )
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

    def _write_config(self, configs: list[tuple[int, str]]) -> None:
        report.write(self._path, _CONFIG, setup.config_file(configs).encode())

    def _report(self) -> None:
        report.write_metrics(self._path, self._rows)
        if self.board:
            self.board.catch_up(self._rows)

    def _has_reached(self, target: float) -> bool:
        is_full = len(self._recent_returns) == _RECENT_EPISODES
        return is_full and self._rows[-1]["mean_return"] >= target

    def _train_epoch(self, epoch: int, start: float) -> None:
        returns, metrics = _checked(self._learner.train_epoch(epoch))
        if broken := leaves.diverged(self._learner.state, self._infinite_at_first):
            raise InvalidData(
                f"Training diverged in epoch {epoch}: {broken[0]} is not finite, after {metrics}. "
                "The last save is kept. Lower the learning rate, or look for NaN in the "
                "observations."
            )
        self._recent_returns = (self._recent_returns + returns)[-_RECENT_EPISODES:]
        row = {
            "epoch": epoch,
            "steps": self._task.n_interactions(),
            "episodes": self._task.n_trajectories(),
            "mean_return": float(np.mean(self._recent_returns or math.nan)),
            **metrics,
            **self._team.metrics(),
            "seconds": round(time.monotonic() - start, 3),
        }
        configs, config = self._configs, setup.config_text(self._inferred)
        if not configs or setup.differences(config, configs[-1][1]):
            configs = [*configs, (epoch, config)]
        self._team.store.metadata["run"] = {
            "fixed": self._fixed,
            "configs": configs,
            "metrics": [*self._rows, row],
            "recent_returns": self._recent_returns,
            "learner": leaves.saved(self._learner.state),
        }
        self._team.save(self._path, self._compression)
        while not (counts := self._team.metrics()).items() <= row.items():
            row |= counts  # The save has found a shard dead, and must tell what that lost.
            self._team.save(self._path, self._compression)
        self._rows.append(row)
        if configs is not self._configs:
            self._configs = configs
            self._write_config(configs)

    def _load(self, resume_episodes: bool) -> None:
        core = core_of(self._task.store)
        limits = core.n_replay_epochs, core.max_replay_steps
        self._team.load(self._path, self._take_record, resume_episodes)
        if limits != (core.n_replay_epochs, core.max_replay_steps):
            for name in ("n_replay_epochs", "max_replay_steps"):
                self._inferred[f"RLTask.{name}"] = repr(getattr(core, name))
        self._team.resume(self._rows)
        report.say(f"Resuming {self._folder} after epoch {len(self._rows)}.")

    def _take_record(self, loaded: Store) -> None:
        saved, fresh = loaded.metadata.get("run"), self._learner.state
        if not isinstance(saved, dict) or "learner" not in saved:
            raise InvalidFile(
                f"{self._path} holds a task, but no learner. Choose another output directory."
            )
        saved = upgrade.run(saved, list(leaves.named(fresh)), self._read_config)
        self._fixed = setup.check_same(self._fixed, saved["fixed"], self._folder)
        try:
            self._learner.state, new = leaves.restored(fresh, saved["learner"], self._folder)
        except InvalidArgument:
            now, before = setup.config_text(self._inferred), saved["configs"][-1][1]
            setup.check_same(setup.learner_in(now), setup.learner_in(before), self._folder)
            raise
        if new:
            names = ", ".join(map(leaves.shown, new))
            report.say(f"The save has no {names}, so that starts afresh.")
        self._rows, self._recent_returns = saved["metrics"], saved["recent_returns"]
        self._configs = saved["configs"]

    def _read_config(self) -> str:
        with contextlib.suppress(MissingFile):
            return urls.masked(self._path.beside(_CONFIG).read(2**26).decode(errors="replace"))
        return ""


def _checked(result: Any) -> tuple[list[float], dict[str, float]]:
    """Returns what `train_epoch` did in plain numbers. It may have used NumPy's or JAX's."""
    try:
        returns, metrics = result
        totals = np.asarray(returns, np.float64).ravel().tolist()
        numbers = {name: np.asarray(value).item() for name, value in metrics.items()}
        if not all(isinstance(k, str) and isinstance(v, int | float) for k, v in numbers.items()):
            raise TypeError
    except (AttributeError, TypeError, ValueError):
        raise InvalidData(
            f"The learner's train_epoch returned {checks.brief(result)}, but it must return its "
            "episodes' total returns, and a dict with one number for each name."
        ) from None
    if taken := sorted(_OWN_COLUMNS & numbers.keys()):
        raise InvalidData(
            f"The learner has a metric named {taken[0]!r}, as a column of the run's own is. "
            f"Rename it, such as to 'learner_{taken[0]}'."
        )
    if bad := [name for name in numbers if report.is_formula(name) or not name.isprintable()]:
        raise InvalidData(
            f"The learner has a metric named {bad[0]!r}, which a spreadsheet would not read as "
            "text. Rename it, beginning with a letter."
        )
    return totals, numbers
