"""`rltask compare`: the scores and learning curves of runs, each over its seeds."""

import contextlib
import csv
import io
import itertools
import os
import re
from typing import Any, NamedTuple

import numpy as np

from rltask.checkpoint import File
from rltask.checkpoint.files import paths
from rltask.cli import picture, results, text
from rltask.errors import InvalidArgument, InvalidFile, MissingFile
from rltask.gin_files import in_force
from rltask.system import urls
from rltask.values.fields import Array

SEED = "seed_"  # Before its number, in the name of a run's folder.
_COLUMNS = ("epoch", "steps", "mean_return", "seconds")
_MOST_BYTES = 2**28
# Seeds of one experiment may differ in these: how long they run, and where and how they are kept.
_MAY_DIFFER = re.compile(
    r"RLTask\.(seed|compression|directory)"
    r"|train\.(n_epochs|target_return|compression|tensorboard|ray_address)"
)


class _Run(NamedTuple):
    folder: str
    learner: str
    env: str
    settings: dict[str, str]  # The bindings that make it the experiment that it is.
    is_at_target: bool
    epoch: Array
    steps: Array
    mean_return: Array
    seconds: Array


def compare(runs: list[str], plot: str | None = None, overwrite: bool = False) -> str:
    folders = list(itertools.chain.from_iterable(map(_folders, runs)))
    if plot is not None:
        target = results.new_file("--plot", plot, overwrite, folders)
        suffix = picture.target_of(plot)[1]
    found: dict[str, dict[str, _Run]] = {}
    for folder in folders:
        name = re.sub(rf"(^|[/\\]){SEED}\d+$", rf"\1{SEED}*", folder)
        found.setdefault(name, {})[folder] = _read(folder)
    groups: dict[str, list[_Run]] = {}
    for name, own in found.items():
        for run, told in zip(own.values(), _told_apart(list(own.values())), strict=True):
            groups.setdefault(text.cell(urls.masked(name) + told), []).append(run)
    if plot is not None:
        _draw(groups, target, suffix)
    notes = [
        f"{text.cell(urls.masked(run.folder))} stopped after epoch {run.epoch[-1]:.0f} of "
        f"{most:.0f}. Its score counts as it was then, and the mean curve ends there."
        for own in groups.values()
        for run in own
        if run.epoch[-1] < (most := max(each.epoch[-1] for each in own)) and not run.is_at_target
    ]
    return "\n".join([text.table([_row(name, own) for name, own in groups.items()]), *notes])


def _told_apart(runs: list[_Run]) -> list[str]:
    """Returns for each run the bindings in which they differ. Only runs with the same are seeds."""

    def told(keys: list[str]) -> list[str]:
        each = (", ".join(f"{k}={run.settings.get(k, '-')}" for k in keys) for run in runs)
        return [own and f" with {own}" for own in each]

    keys = sorted({key for run in runs for key in run.settings})
    keys = [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]
    brief = told([key for key in keys if all(key in run.settings for run in runs)])
    return brief if len(set(brief)) == len(set(told(keys))) else told(keys)


def _folders(path: str) -> list[str]:
    """Returns a run's folder, and those of the runs that `train --seeds` has made in it."""
    if os.path.isfile(path):
        raise InvalidArgument(f"{path} is a file. Give a run's directory.", "RUN")
    path, metrics = path.rstrip("/" + os.sep) or path, paths.inside(path, "metrics.csv")
    names = metrics.names() if paths.is_folder(path) else set()
    seeds = sorted((len(name), name) for name in names if re.fullmatch(rf"{SEED}\d+", name))
    folders = [path, *(os.path.join(path, name) for _, name in seeds)]
    if not (found := [own for own in folders if paths.inside(own, metrics.name).exists()]):
        raise MissingFile(
            f"There is no metrics.csv in {path}. Give the directory of a run that has finished an "
            "epoch, or that of `rltask train --seeds`."
        )
    return found


def _read(folder: str) -> _Run:
    file, config = (paths.inside(folder, own) for own in ("metrics.csv", "operative_config.gin"))
    lines = io.StringIO(file.read(_MOST_BYTES).decode("utf-8-sig", "replace"), newline=None)
    try:
        rows = [[float(row[name]) for name in _COLUMNS] for row in csv.DictReader(lines)]
        if not (rows and np.isfinite(np.delete(rows, 2, axis=1)).all()):
            raise ValueError
    except (csv.Error, KeyError, TypeError, ValueError):
        raise InvalidFile(
            f"{file} must have rows of numbers between commas, under {', '.join(_COLUMNS)}. "
            "Repeat the run's `rltask train`, which writes it again."
        ) from None
    spelt = config.read(2**20).decode(errors="replace") if config.exists() else ""
    bound = {_short(key): value for key, value in in_force.written(spelt).items()}
    values = (bound.get(key, "-") for key in ("train.learner", "RLTask.env", "train.target_return"))
    learner, env, target = (bound.get(own.removeprefix("%"), own).strip("@'") for own in values)
    keys = (key for key in bound if "." in key and not _MAY_DIFFER.fullmatch(key))
    settings = {key: bound[key] for key in in_force.reached(bound, keys) & bound.keys()}
    for key, value in re.findall(rf"(?m)^{in_force.EARLIER}(\S+) = (.*)", spelt):
        if (key := _short(key)) in settings:
            settings[key] += f" (earlier {value})"
    is_at_target = False
    with contextlib.suppress(ValueError):
        is_at_target = rows[-1][2] >= float(target)
    return _Run(folder, learner, env, settings, is_at_target, *np.transpose(rows))


def _short(key: str) -> str:
    return ".".join(key.split(".")[-2:])


def _row(name: str, runs: list[_Run]) -> dict[str, Any]:
    scores = [float(run.mean_return[-1]) for run in runs]
    interval = results.interval(scores)
    steps = [f"{pick(run.steps[-1] for run in runs):,.0f}" for pick in (min, max)]
    return {
        "run": name,
        "learner": runs[0].learner,
        "env": runs[0].env,
        "seeds": len(runs),
        "steps": " to ".join(dict.fromkeys(steps)),
        "seconds": round(np.mean([run.seconds[-1] for run in runs])),
        "mean return": float(np.mean(scores)),
        "95% interval": "{:,.2f} to {:,.2f}".format(*interval) if interval else "-",
        "each": "; ".join(map(text.cell, scores)),
    }


def _draw(groups: dict[str, list[_Run]], target: File, suffix: str) -> None:
    # An offline run takes no steps.
    axis = "steps" if all(run.steps[-1] for own in groups.values() for run in own) else "epoch"
    with picture.drawing(target, suffix, (8, 4.5 + 0.25 * len(groups)), dpi=120) as figure:
        axes, lines = figure.subplots(), list[Any]()
        for runs in groups.values():
            each = [(getattr(run, axis), run.mean_return) for run in runs]
            x, curves = _aligned(each, [run.is_at_target for run in runs])
            style = ("-", "--", ":")[len(lines) // 10 % 3]  # There are ten colours.
            lines += axes.plot(x, curves.mean(0), style, marker="o", markevery=[-1], markersize=4)
            colour = lines[-1].get_color()
            axes.fill_between(x, curves.min(0), curves.max(0), color=colour, alpha=0.2, linewidth=0)
            for own, y in each:  # Those that go on after the mean has ended.
                axes.plot(own[own >= x[-1]], y[own >= x[-1]], color=colour, linewidth=0.5)
        names = [f"{name} ({len(own)} seed{'s' * (len(own) > 1)})" for name, own in groups.items()]
        figure.legend(lines, names, loc="outside lower center", frameon=False)
        axes.set(
            title="Mean over the seeds, and the band from the lowest to the highest",
            xlabel={"steps": "Environment steps", "epoch": "Epoch"}[axis],
            ylabel="Mean return of the last 20 episodes",
        )
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)


def _aligned(curves: list[tuple[Array, Array]], at_target: list[bool]) -> tuple[Array, Array]:
    """Returns x[N] and y[seeds, N]. A seed at its target keeps its last y, and any other ends x."""
    x = np.unique(np.concatenate([own for own, _ in curves]))
    ends = (own[-1] for (own, _), stays in zip(curves, at_target, strict=True) if not stays)
    start = max(own[0] for own, _ in curves)
    x = x[(x >= start) & (x <= max(start, min(ends, default=x[-1])))]
    return x, np.array([np.interp(x, *curve) for curve in curves])
