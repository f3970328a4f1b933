"""`rltask compare`: the scores and learning curves of runs, each over its seeds."""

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


class _Run(NamedTuple):
    learner: str
    env: str
    epoch: Array
    steps: Array
    mean_return: Array
    seconds: Array


def compare(runs: list[str], plot: str | None = None, overwrite: bool = False) -> str:
    if plot is not None:
        target, suffix = results.new_file("--plot", plot, overwrite), picture.target_of(plot)[1]
    found: dict[str, dict[str, _Run]] = {}
    for folder in itertools.chain.from_iterable(map(_folders, runs)):
        name = re.sub(rf"(^|[/\\]){SEED}\d+$", rf"\1{SEED}*", folder)
        found.setdefault(text.cell(urls.masked(name)), {})[folder] = _read(folder)
    groups = {name: list(own.values()) for name, own in found.items()}
    if plot is not None:
        _draw(groups, target, suffix)
    return text.table([_row(name, own) for name, own in groups.items()])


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
    bound = {".".join(k.split(".")[-2:]): v for k, v in in_force.written(spelt).items()}
    values = (bound.get(key, "-") for key in ("train.learner", "RLTask.env"))
    learner, env = (bound.get(own.removeprefix("%"), own).strip("@'") for own in values)
    return _Run(learner, env, *np.transpose(rows))


def _row(name: str, runs: list[_Run]) -> dict[str, Any]:
    def listed(values: Any) -> str:
        return ", ".join(dict.fromkeys(values))

    scores = [float(run.mean_return[-1]) for run in runs]
    interval = results.interval(scores)
    steps = [f"{pick(run.steps[-1] for run in runs):,.0f}" for pick in (min, max)]
    return {
        "run": name,
        "learner": listed(run.learner for run in runs),
        "env": listed(run.env for run in runs),
        "seeds": len(runs),
        "steps": " to ".join(dict.fromkeys(steps)),
        "seconds": round(np.mean([run.seconds[-1] for run in runs])),
        "mean return": float(np.mean(scores)),
        "95% interval": "{:,.2f} to {:,.2f}".format(*interval) if interval else "-",
        "each": "; ".join(map(text.cell, scores)),
    }


def _draw(groups: dict[str, list[_Run]], target: File, suffix: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # An offline run takes no steps.
    axis = "steps" if all(run.steps[-1] for own in groups.values() for run in own) else "epoch"
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(8, 4.5 + 0.25 * len(groups)), layout="constrained")
        axes, lines = figure.subplots(), list[Any]()
        for runs in groups.values():
            x, curves = _aligned([(getattr(run, axis), run.mean_return) for run in runs])
            style = ("-", "--", ":")[len(lines) // 10 % 3]  # There are ten colours.
            lines += axes.plot(x, curves.mean(0), style, marker="o", markevery=[-1], markersize=4)
            colour = lines[-1].get_color()
            axes.fill_between(x, curves.min(0), curves.max(0), color=colour, alpha=0.2, linewidth=0)
        names = [f"{name} ({len(own)} seed{'s' * (len(own) > 1)})" for name, own in groups.items()]
        figure.legend(lines, names, loc="outside lower center", frameon=False)
        axes.set(
            title="Mean over the seeds, and the band from the lowest to the highest",
            xlabel={"steps": "Environment steps", "epoch": "Epoch"}[axis],
            ylabel="Mean return of the last 20 episodes",
        )
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
        figure.savefig(image := io.BytesIO(), format=suffix, dpi=120)
    target.make_folder()
    target.publish([image.getvalue()])


def _aligned(curves: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Returns x[N] and y[seeds, N]. A seed that has stopped, as at its target, keeps its last y."""
    x = np.unique(np.concatenate([own for own, _ in curves]))
    x = x[x >= max(own[0] for own, _ in curves)]
    return x, np.array([np.interp(x, *curve) for curve in curves])
