"""From a run's folder to its agent, without its steps and without running what it names."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import gin
import jax

from rltask import checkpoint, envs
from rltask.checkpoint import File, StrPath, loading
from rltask.checkpoint.format import manifest, metadata, upgrade
from rltask.collection import task_state
from rltask.envs import layers
from rltask.episodes import stacks
from rltask.errors import InvalidArgument, InvalidFile, MissingFile, Unfit
from rltask.gin_files import guarded
from rltask.learners import leaves, setup
from rltask.learners.agent import Agent
from rltask.learners.dqn import DQN
from rltask.store import Store
from rltask.task import RLTask, player_of
from rltask.values import checks

_OF_TASK = {"env", "dm_suite", "random_starts", "timestep_to_np"}  # The save tells the others.
_SHAPING = {"hidden_sizes", "conv_layers", "gru_size"}  # The saved parameters show if they differ.


def load(
    run: StrPath,
    *,
    allow: Sequence[str] = (),
    env: envs.EnvSource = None,
    learner: Callable[[RLTask], Any] | None = None,
    seed: int = 0,
) -> Agent:
    """Returns the agent of a run's last save. It reads none of the steps.

    Args:
        run: The directory that `train` wrote to, which may be a URL.
        allow: The modules that the run's config may import and call, with their submodules.
        env: Takes the place of the config's `RLTask.env`.
        learner: Takes the place of the config's `train.learner`.
        seed: Of the episodes that `agent.task` plays.
    """
    if learner is not None:
        checks.function("learner", learner, "task -> learner, such as DQN")
    head = _head(source := checkpoint.find(run))
    record, saved = head.metadata.get("run"), head.saved_task
    if not (isinstance(record, dict) and "learner" in record and saved):
        raise InvalidFile(f"{source} has no learner. Give the directory of an `rltask train`.")

    def read_config() -> str:
        return source.beside("operative_config.gin").read(2**20).decode(errors="replace")

    def wanted(entry: Any, argument: str) -> bool:
        if entry.name == "RLTask":
            return argument in _OF_TASK and (argument != "env" or env is None)
        if entry.name == "train":
            return argument == "learner" and learner is None
        return argument in getattr(entry.wrapped, "policy_arguments", ())

    with checkpoint.blaming(source):
        text = setup.spelt_out(upgrade.run(record, [], read_config)["configs"][-1][1])
        epoch = len(record["metrics"])
    with guarded.isolated(), contextlib.ExitStack() as on_error:
        bindings = guarded.Guarded(f"The config of {os.fspath(run)}", allow, wanted)
        bindings.bind(text, needs_imports=env is None)
        task = _task(head, env, seed)
        on_error.callback(task.close)
        _fit(task, saved, source)
        played = task.play(lambda _: (task.action_space.sample(), None), max_steps=1)
        task.store.add([played])  # A learner may take its shapes from the store.
        make = learner or gin.get_bindings("rltask.train").get("learner")
        make = make or gin.get_configurable(setup.bound_learner())
        # DQN takes a vector environment only with a collector, as it had on Ray.
        unused = {"collector": lambda _: None} if make is DQN and task.n_envs > 1 else {}
        made = make(task, **unused)
        _restore(made, record, source)
        _check_told(make, source)
        task.remove_epoch(*task.store.epochs)
        agent = Agent(made, task, played, epoch)
        on_error.pop_all()
    return agent


def _head(source: File) -> Store:
    """Returns a store with all of a save but its steps."""

    def read(data: bytes) -> Store:
        return loading.head_of(source, manifest.parse(source, data))

    if not source.exists():
        raise MissingFile(
            f"There is no {source}. Give the directory of a run that has finished an epoch. "
            "With --seeds, each run is in a directory such as seed_0."
        )
    return loading.consistently(source, read)


def _task(head: Store, env: envs.EnvSource, seed: int) -> RLTask:
    """Makes the one environment now, while the run's bindings are in force."""
    bound, saved = gin.get_bindings("RLTask"), head.saved_task or {}
    if (source := bound.get("env") if env is None else env) is None:
        raise InvalidArgument("The run's config names no environment. Pass one as env.", "env")
    options = envs.Options(bound.get("dm_suite", False), bound.get("random_starts", True))
    return RLTask(
        layers.in_this_process(envs.make(source, options).env),
        [],
        head.gamma,
        options.dm_suite and not isinstance(source, str),
        num_stacked_frames=stacks.covering(head.stack, "observations") or 1,  # type: ignore[arg-type]
        time_limit=saved["time_limit"] or saved["max_steps"],
        seed=seed,
    )


def _fit(task: RLTask, saved: dict[str, Any], source: File) -> None:
    """Gives the environment's normalising wrappers the saved statistics, which then stay."""
    player = player_of(task)
    spaces, own = task_state.of(player)["spaces"], player.normalizers.read()
    with checkpoint.blaming(source):
        statistics = dict(metadata.decode(saved["statistics"]) or {})
        for name, outline in (saved["spaces"] or {}).items():
            if outline and spaces[name] and outline != spaces[name]:
                problem = f"has the {name} {checks.brief(outline)}, and env has {spaces[name]}"
                raise Unfit(f"{source} {problem}. Pass the one that it was trained in.", "env")
        if ("obs_rms" in own) != ("obs_rms" in statistics):
            problem = "has no" if "obs_rms" in own else "needs an env that takes its"
            raise Unfit(
                f"{source} {problem} statistics of a NormalizeObservation wrapper. Pass the env "
                "that it was trained in. If an earlier release saved it, train one more epoch.",
                "env",
            )
        player.normalizers.write(statistics, freeze=True)


def _check_told(make: Any, source: File) -> None:
    """Refuses a run whose config lacks an argument that its learner's policy depends on.

    A config of 0.1.0 has every default, but nothing of an argument that came from Python.
    """
    if isinstance(make, type) and make.__module__.startswith("rltask."):
        name, arguments = make.__name__, getattr(make, "policy_arguments", ())
        told = {*gin.get_bindings(make, resolve_references=False), *_SHAPING}
        for untold in (argument for argument in arguments if argument not in told):
            remedy = f"Pass learner=lambda task: {name}(task, {untold}=...), with the run's value."
            raise Unfit(f"{source} does not say which {untold} its {name} had. {remedy}", "learner")


def _restore(learner: Any, record: dict[str, Any], source: File) -> None:
    name = type(learner).__name__
    if not (hasattr(learner, "params") and hasattr(learner, "apply")):
        raise InvalidArgument(
            f"The learner {name} cannot be an agent. Give it `params`, and a method "
            "`apply(params, observations, key=None)`.",
            "learner",
        )
    fresh = leaves.named(learner.state)
    used = set(map(id, jax.tree_util.tree_leaves(learner.params)))
    # What does not act may have a shape that depends on the training, as on its n_envs.
    is_told = used <= set(map(id, fresh.values()))
    spare = {own for own, leaf in fresh.items() if is_told and id(leaf) not in used}
    with checkpoint.blaming(source):
        held = upgrade.run(record, list(fresh), str)["learner"]
        held = {own: leaf for own, leaf in held.items() if own not in spare}
        try:
            learner.state, new = leaves.restored(learner.state, held, source.folder)
        except InvalidArgument as error:
            problem = str(error).partition(" To resume")[0]
            remedy = f"Pass the env that it had, or as learner a function that makes its {name}."
            raise Unfit(f"{problem} {remedy}", "learner") from None
    if lacking := [leaves.shown(own) for own in new if own not in spare]:
        raise Unfit(f"{source} has no {lacking[0]}. Pass the learner that it had.", "learner")
