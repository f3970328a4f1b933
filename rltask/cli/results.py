"""What the commands that give scores share."""

import math
import os
from collections.abc import Sequence

import numpy as np

from rltask.checkpoint import File
from rltask.checkpoint.files import paths
from rltask.values import checks


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Returns the 95% confidence interval of the mean, by Student's t. One value has none."""
    from scipy import special

    if (n := len(values)) < 2:
        return None
    half = special.stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(n)
    return float(np.mean(values) - half), float(np.mean(values) + half)


def new_file(argument: str, path: str, overwrite: bool) -> File:
    """Returns a file to write. Call it before the long work."""
    if paths.is_folder(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise checks.refuse(argument, path, "that is a folder, a pipe or a device. Name a file.")
    if (file := paths.resolve(path)).exists() and not overwrite:
        remedy = "that file is there already. Choose another path, or pass --overwrite."
        raise checks.refuse(argument, path, remedy)
    return file.as_private_as(file)
