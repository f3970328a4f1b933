"""`rltask convert`: a saved task or a data set, written anew in another form."""

import contextlib
import os
import pickle
import shlex
from typing import Any

from rltask import checkpoint, datasets, envs
from rltask.checkpoint import trax
from rltask.checkpoint.files import paths
from rltask.cli.text import holding
from rltask.datasets import array_files, minari_files
from rltask.replay import ReplayStore, around, core_of
from rltask.values import checks

MINARI = "minari:"


def convert(
    old: str,
    new: str,
    compression: str | None,
    env: str | None,
    no_infos: bool,
    max_episode_steps: int | None,
) -> str:
    """Returns what it has done, in words. It changes no file that is there."""
    is_data_set = _is_data_set(old)
    if max_episode_steps is not None and (old.startswith(MINARI) or not is_data_set):
        remedy = "it is only for an OLD of flat arrays, in an .npz or HDF5 file."
        raise checks.refuse("--max-episode-steps", max_episode_steps, remedy)
    if new.startswith(MINARI):
        if compression:
            raise checks.refuse("--compression", compression, "Minari has none that is exact.")
        store = _read(old, not no_infos, max_episode_steps)
        if _has_guessed_endings(store):
            if not env:
                remedy = (
                    "Trax did not record which episodes a time limit ended. Name their "
                    "environment, or load them into an RLTask and call rltask.datasets.to_minari."
                )
                raise checks.refuse("--env", env, remedy)
            _settle_endings(store, env)
        data_set = datasets.to_minari(
            store, new.removeprefix(MINARI), env=env or _env_of(core_of(store).saved_task)
        )
        steps, episodes = data_set.total_steps, data_set.total_episodes
        return f"Wrote {steps:,} steps in {episodes:,} episodes to {new}."
    if new.lower().endswith(array_files.SUFFIXES):
        raise checks.refuse("NEW", new, f"D4RL's files are only read. Give a .pkl, or {MINARI}ID.")
    name = "task.pkl" if is_data_set else checkpoint.find(old).name
    target = unused(new, name, is_data_set or paths.is_folder(old))
    store = _read(old, not no_infos, max_episode_steps)
    if env and not _has_guessed_endings(store):
        remedy = f"it is only for an OLD of Trax's, or a NEW that begins with {MINARI}"
        raise checks.refuse("--env", env, remedy)
    if env:
        _settle_endings(store, env)
    file = paths.resolve(target)
    if not old.startswith(MINARI):
        folder = minari_files.data_folder(old) if is_data_set else None
        file = file.as_private_as(checkpoint.find(folder / minari_files.ABOUT if folder else old))
    checkpoint.save(core_of(store), file, compression=compression)
    return f"Wrote {holding(core_of(store))} to {target}."


def _is_data_set(path: str) -> bool:
    """Says whether a path names a data set: by what is there, or else by its name."""
    if path.startswith(MINARI):
        return True
    is_named_so, start = path.lower().endswith(array_files.SUFFIXES), b""
    if is_named_so or not paths.is_url(path):
        with contextlib.suppress(OSError):
            start = checkpoint.find(path).read(4)
    return not start.startswith(pickle.PROTO) and (
        is_named_so
        or start in (array_files.ZIP, array_files.HDF5)
        or minari_files.data_folder(path) is not None
    )


def saved_task(path: str) -> checkpoint.File:
    """Returns the save that a command's PATH names."""
    if _is_data_set(path):
        remedy = (
            f"that is a data set. First make a save of it: rltask convert {shlex.quote(path)} NEW"
        )
        raise checks.refuse("PATH", path, remedy)
    return checkpoint.find(path)


def unused(new: str, name: str, may_be_folder: bool) -> str:
    """Returns the file to save to. In a folder it gets this name."""
    is_folder = paths.is_folder(new) or (may_be_folder and not os.path.splitext(new)[1])
    target = os.path.join(new, name) if is_folder else new
    if paths.resolve(target).exists():
        raise checks.refuse("NEW", target, "that file is there already. Choose another path.")
    return target


def _read(old: str, infos: bool, max_episode_steps: int | None) -> Any:
    if old.startswith(MINARI):
        return datasets.from_minari(old.removeprefix(MINARI), infos=infos)
    if _is_data_set(old):
        return datasets.from_d4rl(old, infos=infos, max_episode_steps=max_episode_steps)
    return around(checkpoint.load(checkpoint.find(old), checkpoint.Access.SCAN))


def _has_guessed_endings(store: ReplayStore) -> bool:
    task = core_of(store).saved_task
    return bool(task and task["guessed_below"])


def _settle_endings(store: ReplayStore, env: str) -> None:
    with contextlib.closing(envs.make(env, envs.Options())) as made:
        trax.apply_time_limits(core_of(store), [envs.time_limit_of(made.env)])


def _env_of(task: Any) -> str | None:
    """Returns a task's id if it is registered. Any other would let a file choose an import."""
    import gymnasium

    name = task.get("env_name") if isinstance(task, dict) else None
    return name if isinstance(name, str) and name in gymnasium.registry else None
