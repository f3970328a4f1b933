"""Environments from an id, an object or a factory."""

import contextlib
import importlib
import inspect
import io
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from rltask.envs import atari, vectors
from rltask.envs.adapters import Environment, adapt
from rltask.errors import InvalidData, MissingExtra
from rltask.values import checks

EnvSource: TypeAlias = Any  # An id, an environment, or a function that makes one.


class Options(NamedTuple):
    dm_suite: bool = False
    random_starts: bool = True


def can_make(source: EnvSource) -> bool:
    """Says whether the source gives a new environment each time."""
    return isinstance(source, str | type) or (callable(source) and not hasattr(source, "step"))


def make(source: EnvSource, options: Options, env: Any = None) -> Environment:
    """Returns a new environment from the source, or adapts one that has come from it before."""
    if isinstance(source, str):  # A registry's entries speak its own API.
        return adapt(_by_id(source, options) if env is None else env, dm_suite=False)
    if env is None:
        env = source() if can_make(source) else source
    return vectors.FirstOfVector(env) if vectors.is_vector(env) else adapt(env, options.dm_suite)


def make_vector(
    source: EnvSource, first: Environment, n_envs: int, options: Options, made: Sequence[Any] = ()
) -> vectors.Vector:
    """Returns the environments that `collect_steps` steps, of which one is made already."""
    if isinstance(first, vectors.FirstOfVector):
        if n_envs not in (1, first.vector.n):
            remedy = f"the vector environment has {first.vector.n}. Leave n_envs out."
            raise checks.refuse("n_envs", n_envs, remedy)
        return first.vector
    if n_envs > 1 and not can_make(source):
        remedy = "env is one environment. Give an id, a function or a vector environment."
        raise checks.refuse("n_envs", n_envs, remedy)
    environments = [first, *(make(source, options, env) for env in made or [None] * (n_envs - 1))]
    if len({id(environment.env) for environment in environments}) < n_envs:
        raise checks.refuse("env", source, "it must make a new environment each time it is called.")
    return vectors.Serial(environments)


def unadapted(first: Environment, vector: vectors.Vector) -> list[Any]:
    """Returns the user's own objects, from which `make` and `make_vector` give these two again."""
    if hasattr(getattr(first.env, "unwrapped", None), "parent_pipes"):  # A copy would close those.
        raise InvalidData(
            "A task whose environments are in other processes cannot be pickled or copied. "
            "Use save_to_file, or pickle task.store."
        )
    return [first.env] if isinstance(first, vectors.FirstOfVector) else list(vector.envs)


def name_of(source: EnvSource, env: Any) -> str:
    """Returns the id that the environment was made from, or else the name of its class."""
    if isinstance(source, str):
        return source
    return id_of(env) or type(env).__name__


def id_of(env: Any) -> str | None:
    """Returns the id under which it is registered, without any module's prefix."""
    registered = getattr(spec_of(env), "id", None)
    return str(registered) if registered else None


def time_limit_of(env: Any) -> int | None:
    return getattr(spec_of(env), "max_episode_steps", None)


def spec_of(env: Any) -> Any:
    return getattr(env, "spec", None)


def import_gym() -> Any:
    with contextlib.redirect_stderr(io.StringIO()):  # It prints a notice when imported.
        import gym
    return gym


def _by_id(env_id: str, options: Options) -> Any:
    import gymnasium

    if env_id.count(":") > 1 or env_id.startswith(":"):
        raise checks.refuse("env", env_id, "an id looks like 'Name-v1' or 'module:Name-v1'.")
    if env_id.startswith("MinAtar/") and env_id not in gymnasium.registry:
        _register_minatar(env_id)
    is_rom = options.dm_suite and atari.is_like_trax_name(env_id)
    try:
        if atari.is_atari(env_id) or (is_rom and not _newest_version(env_id)):
            return atari.make(env_id, options.random_starts)
        return gymnasium.make(env_id)
    except MissingExtra:
        raise
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        newest = _newest_version(env_id)
        remedy = f"a package it needs is missing: {error}"
        remedy += f" Its successor is {newest!r}." * (newest not in ("", env_id))
        raise checks.refuse("env", env_id, remedy) from error
    except gymnasium.error.Error as error:
        refusal = f"Gymnasium cannot make it: {error}"
    if env_id.startswith("DM-") and (successor := _newest_version(env_id[3:])):
        refusal = f"that is Trax's name for a retired task. Its successor is {successor!r}."
    elif "Please use" not in refusal:  # Gymnasium names the successor of a retired id itself.
        refusal = refusal.split(" Did you mean")[0]
        refusal += checks.did_you_mean(env_id, gymnasium.registry)
        if atari.is_like_trax_name(env_id):
            refusal += " If it is Trax's name for an Atari game, set dm_suite=True."
    try:
        gym = import_gym()
    except ImportError:
        hint = MissingExtra.of("gym", "An id that only gym knows")
        raise checks.refuse("env", env_id, f"{refusal} {hint}") from None
    # gym's checker uses names that NumPy 2 removed, and fails in the middle of a step.
    has_checker = "disable_env_checker" in inspect.signature(gym.make).parameters
    try:
        return gym.make(env_id, **({"disable_env_checker": True} if has_checker else {}))
    except (gym.error.Error, ImportError) as error:
        if not isinstance(error, gym.error.UnregisteredEnv):
            refusal += f" gym cannot make it either ({error})."
        raise checks.refuse("env", env_id, refusal) from None


def _register_minatar(env_id: str) -> None:
    try:
        minatar = importlib.import_module("minatar.gym")
    except ImportError as error:
        remedy = (
            "MinAtar is under the GPL, so no extra of rltask's has it. Run: pip install minatar"
        )
        raise checks.refuse("env", env_id, remedy) from error
    with warnings.catch_warnings(action="ignore"):  # Of ids that are registered already.
        minatar.register_envs()


def _newest_version(env_id: str) -> str:
    """Returns the id of the newest version that Gymnasium has of an environment, or ""."""
    import gymnasium

    name = re.sub(r"-v\d+$", "", env_id)
    specs = [s for s in gymnasium.registry.values() if (s.namespace, s.name) == (None, name)]
    return max(specs, key=lambda spec: spec.version or 0).id if specs else ""
