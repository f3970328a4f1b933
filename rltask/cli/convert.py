"""`rltask convert`: a saved task or a data set, written anew in another form."""

import contextlib
import os
import pickle
import shlex
from typing import Any

from rltask import checkpoint, checks, datasets, envs
from rltask.checkpoint import paths, trax
from rltask.cli.text import holding
from rltask.datasets import d4rl
from rltask.replay import ReplayStore

MINARI = "minari:"


def convert(old: str, new: str, compression: str | None, env: str | None, infos: bool) -> str:
    """Returns what it has done, in words. It changes no file that is there."""
    is_data_set = _is_data_set(old)
    if new.startswith(MINARI):
        if compression:
            raise checks.refuse("--compression", compression, "Minari has none that is exact.")
        store = _read(old, infos)
        if _has_guessed_endings(store):
            if not env:
                remedy = (
                    "Trax did not record which episodes a time limit ended. Name their "
                    "environment, or load them into an RLTask and call rltask.datasets.to_minari."
                )
                raise checks.refuse("--env", env, remedy)
            _settle_endings(store, env)
        data_set = datasets.to_minari(
            store, new.removeprefix(MINARI), env=env or _env_of(store._engine.saved_task)
        )
        steps, episodes = data_set.total_steps, data_set.total_episodes
        return f"Wrote {steps:,} steps in {episodes:,} episodes to {new}."
    if new.endswith(d4rl.SUFFIXES):
        raise checks.refuse("NEW", new, f"D4RL's files are only read. Give a .pkl, or {MINARI}ID.")
    name = "task.pkl" if is_data_set else checkpoint.find(old).name
    target = unused(new, name, is_data_set or paths.is_folder(old))
    store = _read(old, infos)
    if env and not _has_guessed_endings(store):
        remedy = f"it is only for an OLD of Trax's, or a NEW that begins with {MINARI}"
        raise checks.refuse("--env", env, remedy)
    if env:
        _settle_endings(store, env)
    file = paths.resolve(target)
    file = file if old.startswith(MINARI) else file.as_private_as(checkpoint.find(old))
    checkpoint.save(store._engine, file, compression=compression)
    return f"Wrote {holding(store._engine.storage)} to {target}."


def _is_data_set(path: str) -> bool:
    return path.startswith(MINARI) or path.endswith(d4rl.SUFFIXES)


def saved_task(path: str) -> checkpoint.File:
    """Returns the save that a command's PATH names."""
    source = checkpoint.find(path)
    if _is_data_set(path) and not source.begins_with(pickle.PROTO):
        remedy = (
            f"that is a data set. First make a save of it: rltask convert {shlex.quote(path)} NEW"
        )
        raise checks.refuse("PATH", path, remedy)
    return source


def unused(new: str, name: str, may_be_folder: bool) -> str:
    """Returns the file to save to. In a folder it gets this name."""
    is_folder = paths.is_folder(new) or (may_be_folder and not os.path.splitext(new)[1])
    target = os.path.join(new, name) if is_folder else new
    if paths.resolve(target).exists():
        raise checks.refuse("NEW", target, "that file is there already. Choose another path.")
    return target


def _read(old: str, infos: bool) -> Any:
    if old.startswith(MINARI):
        return datasets.from_minari(old.removeprefix(MINARI), infos=infos)
    source = checkpoint.find(old)
    if old.endswith(d4rl.SUFFIXES) and not source.begins_with(pickle.PROTO):
        return datasets.from_d4rl(old, infos=infos)
    return ReplayStore._around(checkpoint.load(source, checkpoint.Access.SCAN))


def _has_guessed_endings(store: ReplayStore) -> bool:
    task = store._engine.saved_task
    return bool(task and task["guessed_below"])


def _settle_endings(store: ReplayStore, env: str) -> None:
    with contextlib.closing(envs.make(env, envs.Options())) as made:
        trax.apply_time_limits(store._engine, [envs.time_limit_of(made.env)])


def _env_of(task: Any) -> str | None:
    """Only an id that is registered: any other could let a file choose what is imported."""
    import gymnasium

    name = task.get("env_name") if isinstance(task, dict) else None
    return name if isinstance(name, str) and name in gymnasium.registry else None
