"""A policy's distribution over any nest of discrete, boolean and continuous actions.

The leaves are independent, so the joint log-probability is the sum of theirs.
"""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from rltask.envs.spaces import choices_of, is_a
from rltask.errors import InvalidArgument


class Leaf(Protocol):
    """One action array's distribution. It takes [..., size], and sums over the action's axes."""

    size: int

    def sample(self, key: jax.Array, inputs: jax.Array) -> jax.Array: ...
    def mode(self, inputs: jax.Array) -> jax.Array: ...
    def log_prob(self, inputs: jax.Array, actions: jax.Array) -> jax.Array: ...
    def entropy(self, inputs: jax.Array) -> jax.Array: ...


class Categorical:
    """Discrete, MultiDiscrete and integer Box actions. The dist_inputs are logits."""

    def __init__(self, counts: Any, starts: Any) -> None:
        self._shape, counts = np.shape(counts), np.ravel(counts)
        self._starts = np.broadcast_to(starts, self._shape).ravel().astype(np.int32)
        self._is_choice = np.arange(counts.max()) < counts[:, None]
        self.size = self._is_choice.size

    def _log_probs(self, inputs: jax.Array) -> jax.Array:
        logits = inputs.reshape(*inputs.shape[:-1], *self._is_choice.shape)
        return jax.nn.log_softmax(jnp.where(self._is_choice, logits, -1e30))

    def _actions(self, choices: jax.Array) -> jax.Array:
        return (choices + self._starts).reshape(choices.shape[:-1] + self._shape)

    def sample(self, key: jax.Array, inputs: jax.Array) -> jax.Array:
        return self._actions(jax.random.categorical(key, self._log_probs(inputs)))

    def mode(self, inputs: jax.Array) -> jax.Array:
        return self._actions(self._log_probs(inputs).argmax(axis=-1))

    def log_prob(self, inputs: jax.Array, actions: jax.Array) -> jax.Array:
        choices = actions.reshape(*inputs.shape[:-1], -1) - self._starts
        chosen = jax.nn.one_hot(choices, self._is_choice.shape[1])
        return jnp.sum(self._log_probs(inputs) * chosen, axis=(-2, -1))

    def entropy(self, inputs: jax.Array) -> jax.Array:
        log_probs = self._log_probs(inputs)
        return -jnp.sum(jnp.exp(log_probs) * log_probs, axis=(-2, -1))


class Bernoulli:
    """MultiBinary and boolean Box actions. The dist_inputs are the logits of true."""

    def __init__(self, space: Any) -> None:
        self.size, self._shape, self._dtype = math.prod(space.shape), space.shape, space.dtype

    def _actions(self, is_true: jax.Array) -> jax.Array:
        return is_true.reshape(is_true.shape[:-1] + self._shape).astype(self._dtype)

    def sample(self, key: jax.Array, inputs: jax.Array) -> jax.Array:
        return self._actions(jax.random.bernoulli(key, jax.nn.sigmoid(inputs)))

    def mode(self, inputs: jax.Array) -> jax.Array:
        return self._actions(inputs > 0)

    def log_prob(self, inputs: jax.Array, actions: jax.Array) -> jax.Array:
        return jax.nn.log_sigmoid(jnp.where(actions.reshape(inputs.shape), inputs, -inputs)).sum(-1)

    def entropy(self, inputs: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.softplus(inputs) - inputs * jax.nn.sigmoid(inputs), axis=-1)


class ClippedGaussian:
    """Float Box actions. The dist_inputs are means and then log deviations, the box being ±1.

    A sample is clipped to the box, so an action on a bound has the probability of the whole tail.
    The entropy is that of the Gaussian before clipping.
    """

    def __init__(self, space: Any) -> None:
        self.size, self._shape = 2 * math.prod(space.shape), space.shape
        self._low, self._high = _inward(space.low, np.inf), _inward(space.high, -np.inf)
        self._dtype = _action_dtype(space)
        self._centre, self._radius = box_scale(space)

    def _moments(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        means, log_stds = jnp.split(inputs, 2, axis=-1)
        return self._centre + self._radius * means, self._radius * jnp.exp(log_stds)

    def _actions(self, values: jax.Array) -> jax.Array:
        clipped = jnp.clip(values, self._low, self._high).astype(self._dtype)
        return clipped.reshape(values.shape[:-1] + self._shape)

    def sample(self, key: jax.Array, inputs: jax.Array) -> jax.Array:
        means, stds = self._moments(inputs)
        return self._actions(means + stds * jax.random.normal(key, means.shape))

    def mode(self, inputs: jax.Array) -> jax.Array:
        return self._actions(self._moments(inputs)[0])

    def log_prob(self, inputs: jax.Array, actions: jax.Array) -> jax.Array:
        means, stds = self._moments(inputs)
        actions = actions.reshape(means.shape)
        z, is_low = (actions - means) / stds, actions <= self._low
        tail = jax.scipy.special.log_ndtr(jnp.where(is_low, z, -z))
        density = jax.scipy.stats.norm.logpdf(z) - jnp.log(stds)
        return jnp.where(is_low | (actions >= self._high), tail, density).sum(axis=-1)

    def entropy(self, inputs: jax.Array) -> jax.Array:
        return jnp.sum(jnp.log(self._moments(inputs)[1] * math.sqrt(2 * math.pi * math.e)), axis=-1)


def _inward(bounds: Any, direction: float) -> Any:
    """Returns bounds in float32, rounded so that an action on one still lies within the box."""
    exact, largest = np.ravel(bounds).astype(np.float64), np.finfo(np.float32).max
    rounded = np.clip(exact, -largest, largest).astype(np.float32)
    is_outside = rounded < exact if direction > 0 else rounded > exact
    return np.where(is_outside, np.nextafter(rounded, np.float32(direction)), rounded)


def _action_dtype(space: Any) -> Any:
    return np.float16 if space.dtype == np.float16 else np.float32


def _huge(space: Any) -> float:
    return min(1e18, float(np.finfo(space.dtype).max))


def box_scale(space: Any) -> tuple[Any, Any]:
    """Returns each axis's centre and half its range. An unbounded one has 0 and 1.

    A huge bound, such as its dtype's largest number, stands for none.
    """
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    is_bounded = (abs(low) < _huge(space)) & (abs(high) < _huge(space)) & (low < high)
    low, high = np.where(is_bounded, low, -1).ravel(), np.where(is_bounded, high, 1).ravel()
    return np.float32((high + low) / 2), np.float32((high - low) / 2)


_MOST_CHOICES = 4096


def _leaves_of(space: Any) -> Any:
    if is_a(space, "Dict"):
        return {key: _leaves_of(part) for key, part in space.spaces.items()}
    if is_a(space, "Tuple"):
        return tuple(map(_leaves_of, space.spaces))
    if is_a(space, "Discrete", "MultiDiscrete"):
        return Categorical(*choices_of(space))
    if is_a(space, "MultiBinary") or (is_a(space, "Box") and space.dtype == bool):
        return Bernoulli(space)
    if is_a(space, "Box") and space.dtype.kind == "f":
        return ClippedGaussian(space)
    if (
        is_a(space, "Box")
        and (counts := space.high.astype(float) - space.low + 1).max() <= _MOST_CHOICES
    ):
        return Categorical(counts.astype(int), space.low)
    raise InvalidArgument(
        f"The environment's actions have {space}, but this learner needs Discrete, MultiDiscrete, "
        "MultiBinary and Box spaces, alone or in a Dict or Tuple.",
        "env",
    )


class Distribution:
    """The dist_inputs, actions, log-probabilities and entropies are nested as the space is."""

    def __init__(self, space: Any) -> None:
        self._leaves: list[Leaf]
        self._structure: Any
        self._leaves, self._structure = jax.tree_util.tree_flatten(_leaves_of(space))
        # A Gaussian's deviations are parameters of their own, and not outputs of the network.
        self._n_stds = [leaf.size // 2 * isinstance(leaf, ClippedGaussian) for leaf in self._leaves]
        self.n_stds = sum(self._n_stds)
        self.n_outputs = sum(leaf.size for leaf in self._leaves) - self.n_stds

    def inputs(self, outputs: jax.Array, log_stds: jax.Array) -> Any:
        """Returns the dist_inputs that a network's outputs and the Gaussians' deviations make.

        Shapes: outputs [..., n_outputs] and log_stds [n_stds] -> each leaf [..., its size].
        """
        sizes = [leaf.size - n for leaf, n in zip(self._leaves, self._n_stds, strict=True)]
        owns = jnp.split(outputs, np.cumsum(sizes)[:-1], axis=-1)
        stds = jnp.split(log_stds, np.cumsum(self._n_stds)[:-1])
        return self._structure.unflatten(
            jnp.concatenate([own, jnp.broadcast_to(std, own.shape[:-1] + std.shape)], axis=-1)
            for own, std in zip(owns, stds, strict=True)
        )

    def _each(self, method: str, *nests: Any) -> Any:
        columns = [self._structure.flatten_up_to(_with_plain_dicts(nest)) for nest in nests]
        rows = zip(self._leaves, *columns, strict=True)
        return self._structure.unflatten(getattr(leaf, method)(*rest) for leaf, *rest in rows)

    def sample(self, key: jax.Array, inputs: Any) -> Any:
        keys = [key] if len(self._leaves) == 1 else jax.random.split(key, len(self._leaves))
        return self._each("sample", self._structure.unflatten(keys), inputs)

    def mode(self, inputs: Any) -> Any:
        return self._each("mode", inputs)

    def log_probs(self, inputs: Any, actions: Any) -> Any:
        return self._each("log_prob", inputs, actions)

    def entropies(self, inputs: Any) -> Any:
        return self._each("entropy", inputs)


def _with_plain_dicts(nest: Any) -> Any:
    """Returns a nest with each OrderedDict, as a space samples, as a dict. JAX tells them apart."""
    if isinstance(nest, Mapping):
        return {key: _with_plain_dicts(part) for key, part in nest.items()}
    return tuple(map(_with_plain_dicts, nest)) if isinstance(nest, tuple) else nest


def joint(by_key: Any) -> jax.Array:
    """Returns the sum of each key's log-probabilities, or of its entropies."""
    return jnp.asarray(sum(jax.tree_util.tree_leaves(by_key)))


class FixedGaussian:
    """AWR's, clipped to the box, with a set deviation. The dist_inputs are means, in ±1."""

    def __init__(self, space: Any, std: float) -> None:
        self.size, self._space, self._std = math.prod(space.shape), space, std
        self._centre, self._radius = box_scale(space)

    def sample(self, key: jax.Array, dist_inputs: jax.Array) -> jax.Array:
        return self.mode(dist_inputs + self._std * jax.random.normal(key, dist_inputs.shape))

    def mode(self, dist_inputs: jax.Array) -> jax.Array:
        space, action = self._space, self._centre + self._radius * dist_inputs
        action = jnp.clip(action, _inward(space.low, np.inf), _inward(space.high, -np.inf))
        return action.astype(_action_dtype(space)).reshape(space.shape)

    def log_prob(self, dist_inputs: jax.Array, actions: jax.Array) -> jax.Array:
        """Leaves out the normalising constant, which has no gradient."""
        unit = (actions.reshape(dist_inputs.shape) - self._centre) / self._radius
        return -0.5 * jnp.sum(jnp.square((unit - dist_inputs) / self._std), axis=-1)


class SquashedGaussian:
    """SAC's: the tanh of a Gaussian. It draws units, which are flat actions with the box at ±1."""

    def __init__(self, space: Any) -> None:
        is_box = is_a(space, "Box") and space.dtype.kind == "f"
        if not (is_box and float(np.abs([space.low, space.high]).max()) < _huge(space)):
            problem = f"The environment's actions are {space}, but SAC needs"
            raise InvalidArgument(f"{problem} a float Box with bounds. PPO takes others.", "env")
        self.size, self._space = math.prod(space.shape), space
        self._low, self._high = _inward(space.low, np.inf), _inward(space.high, -np.inf)
        self._centre, self._radius = box_scale(space)

    def draw(self, inputs: jax.Array, noise: Any) -> tuple[jax.Array, jax.Array]:
        """Returns units and their log-densities, given standard normal noise.

        Shapes: means and then log deviations [B, 2 size], noise [B, size] -> [B, size], [B].
        """
        means, log_stds = jnp.split(inputs, 2, axis=-1)
        log_stds = 2 - jax.nn.softplus(2 - log_stds)  # At most 2, with a gradient everywhere.
        x = means + jnp.exp(log_stds) * noise
        log_slopes = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))  # log(1 - tanh(x) ** 2)
        densities = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_stds - log_slopes
        return jnp.tanh(x), densities.sum(axis=-1)

    def actions(self, units: Any) -> Any:
        """Takes NumPy's arrays or JAX's."""
        actions = (self._centre + self._radius * units).clip(self._low, self._high)
        return actions.astype(_action_dtype(self._space)).reshape(-1, *self._space.shape)

    def units(self, actions: jax.Array) -> jax.Array:
        """Returns actions as units. One beyond the box is on its bound, as environments put it."""
        flat = actions.reshape(-1, self.size)
        return jnp.clip((flat - self._centre) / self._radius, -1, 1)
