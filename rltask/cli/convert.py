"""`rltask convert`: a saved task, written anew in our format."""

import os
from pathlib import Path

from rltask import checkpoint, checks
from rltask.checkpoint import files


def convert(old: str, new: str) -> str:
    """Returns what it has done, in words. It changes no file that is there."""
    source = files.resolve(checkpoint.find(old))
    target = Path(os.path.expanduser(new))
    is_folder_too = os.path.isdir(os.path.expanduser(old)) and not target.suffix
    if new and (target.is_dir() or new.endswith(("/", os.sep)) or is_folder_too):
        new = os.path.join(new, source.name)
    if files.resolve(new).exists():
        raise checks.refuse("NEW", new, "that file is there already. Choose another path.")
    engine, task = checkpoint.load(source)
    checkpoint.save(engine, new, None if task is None else lambda: task)
    storage = engine.storage
    return (
        f"Wrote {storage.n_steps:,} steps in {storage.n_trajectories:,} trajectories and "
        f"{len(storage.epochs):,} epochs to {new}."
    )
