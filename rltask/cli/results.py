"""What the commands that give scores share."""

import math
import os
import re
from collections.abc import Sequence

import numpy as np

from rltask.checkpoint import File
from rltask.checkpoint.files import paths
from rltask.system import urls
from rltask.values import checks

_REPORTS = "metrics.csv", "operative_config.gin", "learning_curve.png", ".lock"


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Returns the 95% confidence interval of the mean, by Student's t. One value has none."""
    from scipy import special

    if (n := len(values)) < 2:
        return None
    half = special.stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(n)
    return float(np.mean(values) - half), float(np.mean(values) + half)


def new_file(argument: str, path: str, overwrite: bool, runs: Sequence[str]) -> File:
    """Returns a file to write, which is none of the runs' own. Call it before the long work."""
    if paths.is_folder(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise checks.refuse(argument, path, "that is a folder, a pipe or a device. Name a file.")
    file = paths.resolve(path)
    for run in runs:
        if _is_of(run, file):
            remedy = f"that file belongs to the run in {urls.masked(run)}. Choose another path."
            raise checks.refuse(argument, path, remedy)
    if file.exists() and not overwrite:
        remedy = "that file is there already. Choose another path, or pass --overwrite."
        raise checks.refuse(argument, path, remedy)
    return file.as_private_as(file)


def _is_of(run: str, file: File) -> bool:
    """Says whether the run has written a file of this name, or may yet. Some disks ignore case."""
    save = paths.find(run)
    stem, suffix = map(re.escape, os.path.splitext(str(save)))
    own = [re.escape(str(save.beside(name))) for name in _REPORTS]
    own += [rf"{stem}([._].*)?{suffix}(\W.*)?", re.escape(str(save.beside("events.out."))) + ".*"]
    return bool(re.fullmatch("|".join(own), str(file), re.IGNORECASE))
