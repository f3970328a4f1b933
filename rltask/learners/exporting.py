"""An agent's greedy policy as a `jax.export.Exported`, which needs nothing of rltask's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rltask.envs import layers
from rltask.errors import InvalidArgument
from rltask.learners.agent import Agent
from rltask.task import player_of

PLATFORMS = ("cpu", "cuda", "rocm")


def exported(agent: Agent) -> Any:
    """Returns observations -> actions, for any size of batch.

    A recurrent agent's is (observations, state, rewards) -> (actions, state).
    """
    from jax import export

    normalized, state = _normalizer(agent), agent.initial_state(1)
    memory = () if state is None else (state, np.zeros(1, np.float32))

    def policy(observations: Any, *memory: Any) -> Any:
        with jax.default_matmul_precision("highest"):  # Or a GPU would round to fewer bits.
            return agent.apply(agent.params, normalized(observations), None, *memory)

    [batch] = export.symbolic_shape("batch")
    arguments = jax.tree_util.tree_map(
        lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), jnp.asarray(x).dtype),
        (agent.example, *memory),
    )
    return export.export(jax.jit(policy), platforms=PLATFORMS)(*arguments)


def _normalizer(agent: Agent) -> Callable[[Any], Any]:
    """Returns what the environment's NormalizeObservation does, with any clipping after it."""
    player, found = player_of(agent.task), layers.of(agent.task.env)
    at = [i for i, own in enumerate(found) if "obs_rms" in getattr(own, "__dict__", ())]
    if not at:
        return lambda observations: observations
    wrapper, outer = found[at[-1]], found[: at[-1]][::-1]
    mean, scale = wrapper.obs_rms.mean, np.sqrt(wrapper.obs_rms.var + wrapper.epsilon)

    def after(x: Any) -> Any:
        for own in outer:
            for name in {"observation", "observations"}.intersection(dir(type(own))):
                x = getattr(own, name)(x)
        return x

    probe = np.float32(np.random.default_rng(0).normal(0, 5, mean.shape))
    is_like = player.environment.observation_space.shape == mean.shape
    low, high = (after(np.full_like(probe, x)) if is_like else 0 for x in (-1e30, 1e30))
    if agent.task.timestep_to_np or not (is_like and np.all(after(probe) == probe.clip(low, high))):
        raise InvalidArgument(
            "The environment normalises its observations and then does more than clip them, which "
            "cannot be exported. Call jax.export on a function of your own around agent.apply."
        )
    numbers = [np.asarray(x, np.float32) for x in (mean, scale, low, high)]
    if player.stack:
        numbers = [np.expand_dims(x, player.stack.axis) for x in numbers]
    return lambda x: jnp.clip((x - numbers[0]) / numbers[1], *numbers[2:])
