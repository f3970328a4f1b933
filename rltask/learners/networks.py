"""What learners are built from: networks, and their input features."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rltask.envs.spaces import is_a, parts_of
from rltask.errors import InvalidArgument
from rltask.task import RLTask
from rltask.values import checks, nest
from rltask.values.ragged import Ragged, RaggedBatch

Params = Any

LARGEST_LAYER, _MOST_WEIGHTS = 2**14, 2**30


def key_of(seed: int, *numbers: int) -> jax.Array:
    """Returns a JAX key for a task's seed of any size. Other numbers give independent ones."""
    return jax.random.PRNGKey(np.random.SeedSequence(seed, spawn_key=numbers).generate_state(1)[0])


def init_mlp(key: jax.Array, sizes: Sequence[int], output_scale: float) -> Params:
    """Returns [(weights, biases)] for layers of these sizes, the input's first."""
    shapes = list(itertools.pairwise(sizes))
    scales = [1.0] * (len(shapes) - 1) + [output_scale]
    keys = jax.random.split(key, len(shapes))
    return [
        (jax.random.normal(k, (m, n)) * scale * math.sqrt(2 / m), jnp.zeros(n))
        for k, (m, n), scale in zip(keys, shapes, scales, strict=True)
    ]


def mlp(layers: Params, x: jax.Array, activation: Callable[[Any], Any] = jax.nn.relu) -> jax.Array:
    for weights, biases in layers[:-1]:
        x = activation(x @ weights + biases)
    return jnp.asarray(x @ layers[-1][0] + layers[-1][1])


def features(space: Any, observations: Any, batch_axes: int) -> jax.Array:
    """Flattens nested observations to float32[..., n]. A Discrete part becomes one-hot."""
    if isinstance(observations, Mapping | tuple):
        keys = (
            sorted(observations) if isinstance(observations, Mapping) else range(len(observations))
        )
        pieces = [
            features(parts_of(space).get(key), observations[key], batch_axes)
            for key in keys
            if jax.tree_util.tree_leaves(observations[key])
        ]
        return jnp.concatenate(pieces, axis=-1)
    x = jnp.asarray(observations)
    if is_a(space, "Discrete"):
        x = jax.nn.one_hot(x - getattr(space, "start", 0), space.n)
    elif is_pixels(space, x):
        x = x / 255
    return x.reshape(*x.shape[:batch_axes], -1).astype(jnp.float32)


def masked_mean(mask: jax.Array, x: jax.Array) -> jax.Array:
    """Returns the mean of x where the mask is 1, or 0 if that is nowhere."""
    return jnp.sum(jnp.where(mask > 0, x, 0)) / jnp.maximum(mask.sum(), 1)


def mean_metrics(names: Sequence[str], history: Sequence[jax.Array]) -> dict[str, float]:
    """Returns each metric's mean over an epoch's updates, or NaN if there were none."""
    means = np.mean(jax.device_get(history or [[np.nan] * len(names)]), axis=0)
    return dict(zip(names, means.tolist(), strict=True))


def standardized(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns (x - mean) / deviation, over the mask. One value alone stays as it is."""
    centred = x - masked_mean(mask, x)
    deviation = jnp.sqrt(masked_mean(mask, jnp.square(centred)))
    return jnp.where(mask.sum() > 1, centred / (deviation + 1e-8), x)


def is_pixels(space: Any, values: Any) -> bool:
    """Says whether values are divided by 255: if they are uint8, or their space says so."""
    return bool(values.dtype == np.uint8 or (is_a(space, "Box") and space.dtype == np.uint8))


def numeric(nested: Any) -> Any:
    """Leaves out text, which JAX does not take, and makes tuples of dataclasses.

    It refuses Ragged lists, which need an embedding, and bytes, which need decoding.
    """
    if type(nested) is np.ndarray and not nested.dtype.hasobject:
        return nested

    def kept(leaf: Any) -> Any:
        if nest.is_dataclass(leaf):
            return tuple(numeric(getattr(leaf, name)) for name in nest.Maker.of(leaf).names)
        is_objects = getattr(leaf, "dtype", None) == np.dtype(object)
        first = leaf.flat[0] if is_objects else leaf
        if isinstance(first, Ragged | RaggedBatch):
            problem = "The observations have a Ragged list, which the built-in learners cannot use."
            raise InvalidArgument(f"{problem} Encode it as an array, in a wrapper.", "env")
        if isinstance(first, bytes):
            problem = "The observations have bytes, which the built-in learners cannot use."
            raise InvalidArgument(f"{problem} Decode them into arrays, in a wrapper.", "env")
        return None if isinstance(first, str) else leaf

    return jax.tree_util.tree_map(
        kept, nested, is_leaf=lambda x: isinstance(x, RaggedBatch) or nest.is_dataclass(x)
    )


def refuse_converter(task: RLTask, learner: str) -> None:
    if task.timestep_to_np is not None:
        remedy = f"{learner} draws steps as they are stored. Wrap the environment instead."
        raise checks.refuse("timestep_to_np", task.timestep_to_np, remedy)


def checked_sizes(sizes: object) -> list[int]:
    if not isinstance(sizes, list | tuple):
        raise checks.refuse("hidden_sizes", sizes, "it must be a list, like [64, 64].")
    hidden = [checks.integer("hidden_sizes", size, most=LARGEST_LAYER) for size in sizes]
    if sum(m * n for m, n in itertools.pairwise(hidden)) > _MOST_WEIGHTS:
        raise checks.refuse(
            "hidden_sizes", sizes, f"they may have {_MOST_WEIGHTS:,} weights in all."
        )
    return hidden


class Network:
    """Convolutions, if any, and then an MLP. It takes a batch of observations."""

    def __init__(self, space: Any, conv_layers: object, hidden_sizes: object) -> None:
        if not isinstance(conv_layers, list | tuple) or not all(
            isinstance(layer, list | tuple) and len(layer) == 3 for layer in conv_layers
        ):
            remedy = "it must be a list of (channels, kernel size, stride), like [(32, 8, 4)]."
            raise checks.refuse("conv_layers", conv_layers, remedy)
        self._convs = [
            [checks.integer("conv_layers", n, most=LARGEST_LAYER) for n in layer]
            for layer in conv_layers
        ]
        self._space, self._hidden = space, checked_sizes(hidden_sizes)

    def init(self, key: jax.Array, example: Any, outputs: int, output_scale: float = 0.1) -> Params:
        mlp_key, *keys = jax.random.split(key, 1 + len(self._convs))
        convs, shape = [], getattr(example, "shape", ())
        sides, before = shape[1:3], math.prod(shape[3:])
        for conv_key, (channels, size, stride) in zip(keys, self._convs, strict=True):
            if len(sides) < 2 or min(sides) < size:
                remedy = f"observations of shape {shape[1:]} are not images that large."
                raise checks.refuse("conv_layers", self._convs, remedy)
            weights = jax.random.normal(conv_key, (size, size, before, channels))
            convs.append((weights * math.sqrt(2 / (size * size * before)), jnp.zeros(channels)))
            sides, before = tuple((side - size) // stride + 1 for side in sides), channels
        sizes = [self._features(convs, example).shape[-1], *self._hidden, outputs]
        return {"convs": convs, "mlp": init_mlp(mlp_key, sizes, output_scale)}

    def _features(self, convs: Params, observations: Any) -> jax.Array:
        x = features(self._space, observations, 1)
        if convs:  # Colours and stacked frames alike are channels.
            x = x.reshape(*observations.shape[:3], -1)
        for (weights, biases), (_, _, stride) in zip(convs, self._convs, strict=True):
            axes = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, weights, (stride, stride), "VALID", None, None, axes
            )
            x = jax.nn.relu(x + biases)
        return x.reshape(x.shape[0], -1)

    def apply(self, params: Params, observations: Any) -> jax.Array:
        return mlp(params["mlp"], self._features(params["convs"], observations))
