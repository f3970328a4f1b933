"""What a run is: the facts that may not change when it resumes, and the bindings that it used."""

import ast
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import gin
import numpy as np
import xxhash

from rltask import envs
from rltask.episodes.trajectory import Trajectory
from rltask.errors import InvalidArgument
from rltask.gin_files import in_force, registry, trax_configs
from rltask.system import urls
from rltask.task import RLTask, player_of
from rltask.values import nest

Facts = dict[str, Any]

_DATA = "initial_trajectories"
_NOT_DYNAMICS = ("render_mode", "num_envs", "vectorization_mode", "wrappers")


class RunTask(RLTask):
    """A task that keeps a checksum of its given trajectories, from before any limit applied."""

    data: str | None = None

    def _store_given(self, epochs: Mapping[int, Iterable[Trajectory]]) -> None:
        listed = {epoch: list(own) for epoch, own in epochs.items()}
        super()._store_given(listed)
        self.data = digest_of([each for epoch in sorted(listed) for each in listed[epoch]])


def digest_of(given: list[Trajectory]) -> str | None:
    digest = xxhash.xxh3_64()
    for trajectory in given:
        arrays = trajectory.to_np()
        held = arrays.observations, arrays.actions, arrays.rewards, trajectory.terminated
        for leaf in map(np.asarray, nest.flatten(held, _DATA)[1]):
            digest.update(repr(leaf.shape).encode())
            digest.update(ascii(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes())
    steps = sum(len(trajectory) - 1 for trajectory in given)
    return f"{steps:,} steps with the checksum {digest.hexdigest()}" if given else None


def fixed_facts(task: RunTask) -> Facts:
    """Returns what may not change when a run resumes.

    Call it once the task has been made, and before anything else of gin's is called.
    """
    is_seeded = gin.get_bindings("RLTask", resolve_references=False).get("seed") is not None
    arguments = player_of(task).arguments()
    return {
        "env": task.env_name,
        "action_space": _outline(task.action_space),
        "observation_space": _outline(task.observation_space),
        "gamma": task.gamma,
        "max_steps": task.max_steps,
        "time_limit": task.time_limit,
        "seed": task.seed if is_seeded else None,
        **{name: arguments[name] for name in ("random_starts", "info_keys")},
        _DATA: task.data,
        **_bindings_of_environment(),
        "env's arguments": _arguments_of(task.env),
    }


def _outline(space: Any) -> str:
    """Describes a space by what does not vary between processes, as its repr might."""
    known = (f"{k}={getattr(space, k)}" for k in ("shape", "n", "start") if hasattr(space, k))
    return f"{type(space).__name__}({', '.join(known)})"


def _arguments_of(env: Any) -> dict[str, Any]:
    """Returns the plain ones with which a registered environment was made."""
    spec = envs.spec_of(getattr(env, "unwrapped", env))
    given = dict(getattr(spec, "kwargs", None) or {}, max_episode_steps=envs.time_limit_of(env))
    return {
        name: _literal(urls.masked(in_force.described(value)))
        for name, value in sorted(given.items())
        if name not in _NOT_DYNAMICS and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.generic | np.ndarray)


def _literal(text: str) -> Any:
    """Returns the value that a text spells, so that 10 equals 10.0, or else the text."""
    with contextlib.suppress(SyntaxError, ValueError):
        if _is_plain(value := ast.literal_eval(text)) or value is None:
            return value
    return text


def _bindings_of_environment() -> Facts:
    """Returns those of the user's configurables that making the environment may have called."""
    used = {key: urls.masked(text) for key, text in in_force.used().items()}
    called = in_force.configurables(in_force.operative())
    theirs = {name: e for name, e in called.items() if registry.is_users(e) and not _is_learner(e)}
    env = _as_spelt("RLTask.env", called)
    own = {key for key in used if in_force.owner(key) in theirs} | {env}
    elsewhere = in_force.reached(used, (key for key in used.keys() - own if "." in key))
    keys = in_force.reached(used, own - elsewhere) & used.keys()
    # An id is a fact already, and an object has no name to go by.
    facts: Facts = {k: _literal(used[k]) for k in keys if k != env or used[k][0] == "@"}
    for name, entry in theirs.items():  # What goes to **kwargs has no default to differ from.
        named = {f"{name}.{argument}" for argument in registry.parameters(entry)}
        given = sorted(key for key in used if in_force.owner(key) == name)
        if keys.issuperset(given):
            facts[f"{name}'s keywords"] = [key for key in given if key not in named]
    return dict(sorted(facts.items()))


def _as_spelt(text: str, called: Mapping[str, Any]) -> str:
    """Returns a binding or a reference with the name that gin's text has for its configurable."""
    names = {
        e.selector.removeprefix("rltask."): name for name, e in called.items() if "/" not in name
    }
    name = text[1:] if text[0] == "@" else in_force.owner(text)
    return text.replace(name, names.get(name, name), 1)


def check_same(now: Facts, saved: Facts, folder: str) -> Facts:
    """Refuses a change to what both tell. Returns the facts to keep."""
    for name, value in now.items():
        if (before := saved.get(name, value)) != value:
            raise InvalidArgument(
                f"{name}={value!r}, but the run in {folder} has {before!r}. "
                "Change it back to resume, or choose another output directory.",
                name.rpartition(".")[2],
            )
    return {name: value for name, value in now.items() if name != _DATA} | saved


def learner_in(config: str) -> Facts:
    """Returns the learner's name as a fact, if the config tells it."""
    found = re.search(r"(?m)^\S*\btrain\.learner = @\S*?(\w+)$", config)
    return {"train.learner": found[1]} if found else {}


def _is_learner(entry: Any) -> bool:
    is_traxs = str(entry.wrapped.__module__).startswith("trax.")
    return hasattr(entry.wrapped, "train_epoch") and not is_traxs


def bound_learner() -> str:
    """Returns the name of the one learner that the config has bindings for. With none, AWR's."""
    bound = in_force.configurables(gin.config_str()).values()
    found = {entry.selector: entry.name for entry in bound if _is_learner(entry)}
    if (agent := trax_configs.other_agent()) and set(found.values()) <= {"AWR"}:
        ours = "DQN" if agent in ("DQN", "ExpectedSarsa") else "PPO"
        raise InvalidArgument(
            f"This config is for Trax's {agent}, whose settings rltask does not read. "
            f"Choose one of rltask's learners, as with: --gin train.learner=@{ours}",
            "learner",
        )
    if len(found) > 1:
        names = sorted(found.values())
        raise InvalidArgument(
            f"The config binds {', '.join(names[:-1])} and {names[-1]}, and does not say which is "
            f"to train. Add a line such as: train.learner = @{names[0]}",
            "learner",
        )
    return next(iter(found), "rltask.AWR")


def config_text(also: Mapping[str, str]) -> str:
    """Returns gin's operative config, with some further bindings and without any password."""
    with in_force.LOCK:
        text, used = in_force.operative(), in_force.used()
    if in_force.DYNAMIC in text:
        called = in_force.configurables(text)
        also = {_as_spelt(key, called): _as_spelt(value, called) for key, value in also.items()}
    spelt = in_force.written(text).keys() | also.keys()
    lines = [f"{key} = {value}" for key, value in also.items()]
    lines += [f"{in_force.FROM_PYTHON}{k} = {value}" for k, value in used.items() if k not in spelt]
    more = "".join(f"{line}\n" for line in ["", "# Also in force:", *lines]) if lines else ""
    return urls.masked(in_force.without(text, also) + more)


def spelt_out(text: str) -> str:
    """Returns a config with its values from Python as literals, or else as unknown references."""

    def binding(found: re.Match[str]) -> str:
        is_literal = _literal(found[2]) != found[2]
        return f"{found[1]} = {found[2] if is_literal else '@from_python'}"

    return re.sub(rf"(?m)^{in_force.FROM_PYTHON}(\S+) = (.*)", binding, text)


def given_in_python(make: Any, learner: Any) -> dict[str, str]:
    """Returns the bindings that `load` needs, and that `make` has kept out of gin's sight."""
    bound = gin.get_bindings("rltask.train", resolve_references=False).get("learner")
    is_bound = isinstance(bound, gin.config.ConfigurableReference) and (
        bound.evaluate or bound.scoped_configurable_fn is make
    )
    found = {} if is_bound else {"train.learner": f"@{type(learner).__name__}"}
    for entry in registry.ours():
        if make is not entry.wrapped and entry.wrapped in type(learner).__mro__:
            for name in filter(functools.partial(hasattr, learner), entry.wrapped.policy_arguments):
                found[f"{entry.name}.{name}"] = in_force.described(getattr(learner, name))
    return found


def differences(text: str, other: str) -> list[str]:
    """Returns a line for each binding of a config that another has otherwise."""
    ours, theirs = in_force.written(text), in_force.written(other)
    return [
        f"{key} = {ours[key]}" if key in ours else f"{key} was not bound"
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    ]


def config_file(configs: list[tuple[int, str]]) -> str:
    """Returns the last of a run's configs, each with its first epoch, under what the others had."""
    (start, text), lines = configs[-1], []
    for (first, own), (stop, _) in itertools.pairwise(configs):
        epochs = f"Epochs {first} to {stop - 1} were" if stop - first > 1 else f"Epoch {first} was"
        lines.append(f"# {epochs} trained with:")
        lines += [in_force.EARLIER + line for line in differences(own, text)]
    lines += [f"# From epoch {start} on, with the bindings below.", ""] * bool(lines)
    return "\n".join([*lines, text])
