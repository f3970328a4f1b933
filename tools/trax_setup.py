"""The real Trax 1.4.1, for its tests and its benchmark. Import this before Trax."""

import functools
import inspect
import sys
import traceback
from typing import Any
from unittest import mock

import gym
import jax
import numpy as np


def _bare_stack(context: int = 1) -> list[tuple[Any]]:
    return [(frame,) for frame, _ in traceback.walk_stack(sys._getframe(1))]


# Trax's layers call inspect.stack on import, which takes minutes to look up source lines.
with mock.patch.object(inspect, "stack", _bare_stack):
    import trax.rl
    from trax import layers, models, optimizers

TraxTask = trax.rl.task.RLTask


def _compare_as_objects(unflatten: Any) -> Any:
    """Trax asks whether a weight is `in` a list of markers, which a JAX array refuses."""

    class Markers(tuple):
        def __contains__(self, value: Any) -> bool:
            return not isinstance(value, jax.Array | np.ndarray) and super().__contains__(value)

    def patched(flat: Any, tree: Any, copy_from_tree: Any = None) -> Any:
        return unflatten(flat, tree, copy_from_tree and Markers(copy_from_tree))

    return patched


# Without this, PolicyGradient cannot resume on any task.
trax.fastmath.tree_unflatten = _compare_as_objects(trax.fastmath.tree_unflatten)


def own_task(**options: Any) -> Any:
    """Returns Trax's own task on CartPole-v0, which must be kept from its agents' JAX actions."""
    env = gym.make("CartPole-v0")
    step = env.step
    env.step = lambda action: step(np.asarray(action))
    return TraxTask(env, **options)


def agent(name: str, task: Any, width: int = 8, steps: int = 2, batch: int = 4, **more: Any) -> Any:
    """Returns one of Trax's agents, with networks of one hidden layer."""

    def body(mode: str) -> Any:
        return layers.Serial(layers.Dense(width), layers.Relu())

    policy, value, both = (
        functools.partial(model, body=body)
        for model in (models.Policy, models.Value, models.PolicyAndValue)
    )

    def training(prefix: str) -> dict[str, Any]:
        given = {"optimizer": optimizers.Adam, "batch_size": batch, "train_steps_per_epoch": steps}
        return {prefix + key: setting for key, setting in given.items()}

    loop = {"optimizer": optimizers.Adam, "batch_size": batch}
    if name.endswith("Joint"):
        options = {"joint_model": both, **training("")}
    elif name == "PolicyGradient":
        options = {"model_fn": policy, **loop}
    elif name == "ExpertIteration":
        options = {"model_fn": policy, "n_train_steps_per_epoch": steps, **loop}
    elif name == "LoopAWR":
        counts = {f"{part}_n_steps_per_epoch": steps for part in ("policy", "value")}
        options = {"model_fn": both, "margin": 1, **counts, **loop}
    elif name == "DQN":
        options = {"value_body": body, "max_slice_length": 2, **training("value_")}
    else:
        options = {"policy_model": policy, "value_model": value, "n_shared_layers": 0}
        options |= {"added_policy_slice_length": 1, **training("policy_"), **training("value_")}
    return getattr(trax.rl, name)(task, **{"n_trajectories_per_epoch": 2} | options | more)
