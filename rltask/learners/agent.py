"""A trained policy, with the environment that it was trained in."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rltask import envs
from rltask.envs import layers
from rltask.episodes import stacks
from rltask.episodes.trajectory import Trajectory, record_of, show_stacks
from rltask.errors import InvalidArgument
from rltask.learners import leaves, networks
from rltask.task import RLTask, player_of
from rltask.values import checks


class Agent:
    """What `load` returns.

    Attributes:
        params: The arrays that `apply` needs, the statistics of observations included.
        task: Has the run's environment, frame stack and time limit, and none of its steps.
        name: The learner's, such as "PPO".
        env_name: The environment's id, or else the name of its class.
        epoch: The last one that the run had saved.
        example: A batch of one observation, as `apply` takes it.
    """

    def __init__(self, learner: Any, task: RLTask, played: Trajectory, epoch: int) -> None:
        self.params, self.task, self.epoch = learner.params, task, epoch
        self.name, self._learner = type(learner).__name__, learner
        inner = layers.of(task.env)[-1]
        self.env_name = envs.id_of(task.env) or envs.name_of(None, inner)
        self.example = _plain(played[:1].to_np(task.timestep_to_np).observations)
        self._blank = self.initial_state(1)
        self._step = jax.jit(self.apply)

    def __repr__(self) -> str:
        return f"<Agent of {self.name} on {checks.brief(self.env_name)}, epoch {self.epoch}>"

    def initial_state(self, batch_size: int) -> Any:
        """Returns a recurrent agent's state where episodes begin, and None for any other agent."""
        make = getattr(self._learner, "initial_state", None)
        return make and make(batch_size)

    def apply(
        self,
        params: Any,
        observations: Any,
        key: Any = None,
        state: Any = None,
        rewards: Any = None,
    ) -> Any:
        """Returns the actions for a batch of observations: the best, or with a `key` samples.

        A recurrent agent returns `(actions, state)`. Its next call takes that state, and the
        `rewards` [B] that those actions earned. Both are None or zeros where episodes begin.
        """
        observations = self._checked(_plain(observations))
        if self._blank is None:
            if state is not None or rewards is not None:
                raise InvalidArgument("This agent has no memory. Leave state and rewards out.")
            return self._learner.apply(params, observations, key)
        size = jax.tree_util.tree_leaves(observations)[0].shape[0]
        if state is None and rewards is None:
            state, rewards = self.initial_state(size), jnp.zeros(size)
        if state is None or np.shape(rewards) != (size,):
            raise InvalidArgument(
                "A recurrent agent needs the state that it returned last, and the rewards of those "
                f"actions in the shape ({size},). Pass both, or where episodes begin neither."
            )
        return self._learner.apply(params, observations, key, state, jnp.asarray(rewards, float))

    def _checked(self, observations: Any) -> Any:
        """Returns a batch as JAX arrays, unless its shapes or its scale differ from training's.

        Networks flatten what they get, and scale it by its dtype. So both must be as trained.
        """
        given, own = leaves.named(observations), leaves.named(self.example)
        if given.keys() != own.keys() or not all(
            given[k].ndim and given[k].shape[1:] == leaf.shape[1:] for k, leaf in own.items()
        ):
            shapes = jax.tree_util.tree_map(lambda leaf: list(leaf.shape), observations)
            raise InvalidArgument(
                f"The observations have the shape {shapes}, but this agent takes a batch: "
                f"{outline(self.example)}. For one observation x, pass x[None].",
                "observations",
            )

        def cast(x: Any, leaf: Any) -> jax.Array:
            if leaf.dtype == np.uint8 and jnp.issubdtype(x.dtype, np.floating):
                raise InvalidArgument(
                    f"The observations are {x.dtype}, but this agent takes pixels from 0 to 255: "
                    f"{outline(self.example)}."
                )
            return jnp.asarray(x, float if x.dtype == np.uint8 != leaf.dtype else None)

        arrays = [cast(given[name], leaf) for name, leaf in own.items()]
        return jax.tree_util.tree_unflatten(jax.tree_util.tree_structure(self.example), arrays)

    def policy(self, trajectory: Trajectory) -> tuple[Any, ...]:
        """Takes the best action. Pass this method to `task.play` or `rltask.play`."""
        if not isinstance(trajectory, Trajectory):
            remedy = (
                "it must be a Trajectory, as `play` gives. For an observation x, call "
                "agent.apply(agent.params, x[None])."
            )
            raise checks.refuse("trajectory", trajectory, remedy)
        if self._blank is None:
            return _first(self._step(self.params, self._seen(trajectory, len(trajectory)))), None
        # Each step's extras have the state after it. Without them, go through all the steps.
        held = (trajectory[-2:].extras or {}).get("agent_state")
        state, start = (self._blank, 0) if held is None else (held, len(trajectory) - 1)
        for t in range(start, len(trajectory)):
            rewards = np.array([trajectory[t - 1].reward if t else 0], np.float32)
            seen = self._seen(trajectory, t + 1)
            actions, state = self._step(self.params, seen, None, state, rewards)
        return _first(actions), None, {"agent_state": _first(state)}

    def _seen(self, trajectory: Trajectory, stop: int) -> Any:
        """Returns the observation before a position as a batch, stacked if it is not already."""
        stack = player_of(self.task).stack
        recent = trajectory[max(stop - 1 - stacks.history(stack), 0) : stop]
        if stack:
            show_stacks(recent, record_of(recent).stack or stack)
            recent = recent[-1:]
        return _plain(recent.to_np(self.task.timestep_to_np).observations)


def _first(batch: Any) -> Any:
    return jax.tree_util.tree_map(lambda x: np.asarray(x)[0], batch)


def _plain(observations: Any) -> Any:
    """Returns arrays in plain dicts and tuples, without text. A list is taken for an array."""
    if isinstance(observations, Mapping):
        parts = {key: _plain(part) for key, part in observations.items()}
        return {key: part for key, part in parts.items() if part is not None}
    if isinstance(observations, tuple):
        return tuple(map(_plain, observations))
    if isinstance(observations, list | int | float):
        observations = np.asarray(observations)
    if isinstance(observations, np.ndarray) and observations.dtype.kind == "U":
        return None
    numeric = networks.numeric(observations)
    return _plain(numeric) if isinstance(numeric, tuple) else numeric


def outline(batch: Any) -> str:
    """Describes arrays with a first axis of any size, such as "float32[batch, 4]"."""

    def of(x: Any) -> str:
        return f"{x.dtype}[{', '.join(['batch', *map(str, x.shape[1:])])}]"

    return str(jax.tree_util.tree_map(of, batch)).replace("'", "")
