"""`rltask verify` and `rltask recover`."""

import shlex

import numpy as np

from rltask import checkpoint
from rltask.checkpoint import salvage
from rltask.checkpoint.files import paths
from rltask.cli import convert, text
from rltask.errors import InvalidFile
from rltask.store import ranges_of


def verify(path: str) -> str:
    """Returns a verdict in words, or raises one."""
    survey = salvage.verify(source := convert.saved_task(path))
    if survey.faults:
        remedy = f"To copy out what is sound, run: rltask recover {shlex.quote(str(source))} NEW"
        raise InvalidFile("\n".join([f"{source} is not sound.", *_losses(survey), remedy]))
    if not survey.n_files:
        return f"{source} is Trax's, and loads. Its header has no checksum to check."
    return f"{source} is sound: {survey.n_bytes:,} bytes in {survey.n_files:,} files."


def recover(path: str, new: str) -> str:
    """Returns what it has kept and what is lost, in words. It changes no file that is there."""
    source = convert.saved_task(path)
    target = convert.unused(new, source.name, paths.is_folder(path))
    survey, store = salvage.recover(source)
    is_in_vain = survey.faults and not store.size().trajectories
    if is_in_vain and not store.metadata:
        raise InvalidFile("\n".join([*_losses(survey), "No epoch is sound. Nothing was written."]))
    file = paths.resolve(target).as_private_as(source)
    checkpoint.save(store, file, compression=survey.compression)
    if is_in_vain:
        problem = f"No epoch is sound. Wrote the metadata alone to {target}."
        raise InvalidFile("\n".join([*_losses(survey), problem]))
    kept = f"Wrote {text.holding(store)} to {target}: {_ranges(store.epochs())}."
    return "\n".join([*(_losses(survey) or ["Nothing is lost."]), kept])


def _losses(survey: salvage.Survey) -> list[str]:
    lines = [f"  {text.cell(fault)}" for fault in survey.faults]
    lines += [f"Lost: {_ranges(sorted(survey.lost_epochs))}."] * bool(survey.lost_epochs)
    return lines + [f"Lost: {text.cell(loss)}." for loss in survey.other_losses]


def _ranges(epochs: list[int]) -> str:
    runs = [range(*own) for own in ranges_of(np.array(epochs, np.int64)).tolist()]
    parts = (f"{r[0]} to {r[-1]}" if len(r) > 4 else ", ".join(map(str, r)) for r in runs)
    return f"epoch{'s' * (len(epochs) > 1)} {', '.join(parts)}" if epochs else "no epoch"
