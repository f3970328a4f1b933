"""A learner's state in plain values, each leaf under its own name."""

from typing import Any

import jax
import numpy as np

from rltask.checkpoint.format import metadata
from rltask.device.leaves import is_key, spelt
from rltask.errors import InvalidArgument

Name = tuple[str, ...]  # The path to a leaf.
Saved = dict[Name, dict[str, Any]]


def named(state: Any) -> dict[Name, Any]:
    leaves = jax.tree_util.tree_flatten_with_path(state)[0]
    return {tuple(map(spelt, path)): leaf for path, leaf in leaves}


def shown(name: Name) -> str:
    return "/".join(("state", *name))


def _kind_of(leaf: Any) -> str:
    if not isinstance(leaf, jax.Array):
        return "plain"
    if is_key(leaf):
        return f"key:{_generator_of(leaf)}"
    return "weak" if leaf.weak_type and not leaf.ndim else "jax"


def _generator_of(key: jax.Array) -> str:
    return str(jax.random.key_impl(key)).removeprefix("PRNGSpec('").removesuffix("')")


def saved(state: Any) -> Saved:
    return {
        name: {"kind": _kind_of(leaf), "value": jax.random.key_data(leaf) if is_key(leaf) else leaf}
        for name, leaf in named(state).items()
    }


def check_can_be_saved(state: Any) -> None:
    for name, leaf in saved(state).items():
        metadata.encode(leaf["value"], f"The learner's {shown(name)}")


def restored(fresh: Any, held: Saved, folder: str) -> tuple[Any, list[Name]]:
    """Returns a state with the saved leaves, and the names of those that the save lacks."""
    leaves = named(fresh)
    loaded = {name: _loaded(name, own, leaves.get(name)) for name, own in held.items()}
    for name, leaf in loaded.items():
        if name not in leaves or np.shape(leaf) != np.shape(leaves[name]):
            now = f"has the shape {np.shape(leaves[name])}" if name in leaves else "is not there"
            raise InvalidArgument(
                f"The learner's networks have other shapes than those in {folder}: {shown(name)} "
                f"was {np.shape(leaf)}, and {now}. To resume, begin with a state that has every "
                "saved leaf in its shape. Or choose another output directory.",
                "hidden_sizes",
            )
    state = jax.tree_util.tree_unflatten(
        jax.tree_util.tree_structure(fresh), (leaves | loaded).values()
    )
    return state, [name for name in leaves if name not in held]


def _loaded(name: Name, held: dict[str, Any], fresh: Any) -> Any:
    value, kind = held["value"], held["kind"] or _kind_of(fresh).replace("weak", "jax")
    if kind == "plain" or not isinstance(value, np.ndarray):
        return value
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        if held["kind"] is None:  # It cannot have been JAX's.
            return value
        raise InvalidArgument(
            f"{shown(name)} was saved as {value.dtype}, which JAX would narrow. "
            "Turn its 64-bit mode on again, as with JAX_ENABLE_X64=1."
        )
    leaf = jax.numpy.asarray(value.item() if kind == "weak" else value)
    if kind.startswith("key:"):
        leaf = jax.random.wrap_key_data(leaf, impl=kind.removeprefix("key:"))
    is_placed = (
        isinstance(fresh, jax.Array) and len(fresh.devices()) > 1 and fresh.shape == leaf.shape
    )
    return jax.device_put(leaf, fresh.sharding) if is_placed else leaf


def infinite(state: Any) -> dict[Name, Any]:
    """Returns a copy of each leaf that is not finite."""
    arrays = {name: np.asarray(leaf) for name, leaf in named(state).items() if not is_key(leaf)}
    inexact = (n for n, array in arrays.items() if jax.numpy.issubdtype(array.dtype, np.inexact))
    return {name: arrays[name].copy() for name in inexact if not np.isfinite(arrays[name]).all()}


def diverged(state: Any, at_first: dict[Name, Any]) -> list[str]:
    """Names the leaves that are not finite, but for infinities that they began with."""
    return [
        shown(name)
        for name, array in infinite(state).items()
        if not (np.isfinite(array) | (array == at_first.get(name, 0))).all()
    ]
