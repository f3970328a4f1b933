"""What learners are built from: an MLP, its input features, and action distributions."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rltask.errors import InvalidArgument

Params = Any


def init_mlp(key: jax.Array, sizes: Sequence[int], output_scale: float) -> Params:
    """Returns [(weights, biases)] for layers of these sizes, the input's first."""
    shapes = list(itertools.pairwise(sizes))
    scales = [1.0] * (len(shapes) - 1) + [output_scale]
    keys = jax.random.split(key, len(shapes))
    return [
        (jax.random.normal(k, (m, n)) * scale * math.sqrt(2 / m), jnp.zeros(n))
        for k, (m, n), scale in zip(keys, shapes, scales, strict=True)
    ]


def mlp(layers: Params, x: jax.Array) -> jax.Array:
    for weights, biases in layers[:-1]:
        x = jax.nn.relu(x @ weights + biases)
    return jnp.asarray(x @ layers[-1][0] + layers[-1][1])


def features(space: Any, observations: Any, batch_axes: int) -> jax.Array:
    """Flattens nested observations to float32[..., n]. A Discrete part becomes one-hot."""
    if isinstance(observations, Mapping | tuple):
        keys = (
            sorted(observations) if isinstance(observations, Mapping) else range(len(observations))
        )
        parts = getattr(space, "spaces", None)
        pieces = [
            features(parts[key] if parts else None, observations[key], batch_axes)
            for key in keys
            if observations[key] is not None
        ]
        return jnp.concatenate(pieces, axis=-1)
    x = jnp.asarray(observations)
    if _is(space, spaces.Discrete):
        x = jax.nn.one_hot(x - getattr(space, "start", 0), space.n)
    elif x.dtype == jnp.uint8:
        x = x / 255
    return x.reshape(*x.shape[:batch_axes], -1).astype(jnp.float32)


def _is(space: Any, kind: type) -> bool:
    """Goes by name, since gym's spaces are not instances of Gymnasium's."""
    return any(cls.__name__ == kind.__name__ for cls in type(space).__mro__)


class Categorical:
    """Discrete actions. The dist_inputs are logits."""

    def __init__(self, space: Any) -> None:
        self.size, self._start = int(space.n), int(getattr(space, "start", 0))

    def sample(self, key: jax.Array, dist_inputs: jax.Array) -> jax.Array:
        return jax.random.categorical(key, dist_inputs) + self._start

    def log_prob(self, dist_inputs: jax.Array, actions: jax.Array) -> jax.Array:
        chosen = jax.nn.one_hot(actions - self._start, self.size)
        return jnp.sum(jax.nn.log_softmax(dist_inputs) * chosen, axis=-1)


class Gaussian:
    """Continuous actions, clipped to their box. The dist_inputs are means, the box being ±1."""

    def __init__(self, space: Any, std: float) -> None:
        self.size, self._space, self._std = math.prod(space.shape), space, std
        is_bounded = np.isfinite(space.low) & np.isfinite(space.high) & (space.low < space.high)
        low, high = np.where(is_bounded, space.low, -1), np.where(is_bounded, space.high, 1)
        self._centre, self._radius = (high + low).ravel() / 2, (high - low).ravel() / 2

    def sample(self, key: jax.Array, dist_inputs: jax.Array) -> jax.Array:
        unit = dist_inputs + self._std * jax.random.normal(key, dist_inputs.shape)
        action = (self._centre + self._radius * unit).reshape(self._space.shape)
        return jnp.clip(action, self._space.low, self._space.high)

    def log_prob(self, dist_inputs: jax.Array, actions: jax.Array) -> jax.Array:
        """Leaves out the normalising constant, which has no gradient."""
        unit = (actions.reshape(dist_inputs.shape) - self._centre) / self._radius
        return -0.5 * jnp.sum(jnp.square((unit - dist_inputs) / self._std), axis=-1)


def distribution_for(space: Any, std: float) -> Categorical | Gaussian:
    if _is(space, spaces.Discrete):
        return Categorical(space)
    if _is(space, spaces.Box) and space.dtype.kind == "f":
        return Gaussian(space, std)
    problem = f"The environment's actions are {space}, but this learner needs"
    raise InvalidArgument(f"{problem} a Discrete or a float Box space.", "env")
