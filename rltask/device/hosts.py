"""Global batches, of which each of several hosts draws a share."""

import functools
from typing import Any

import jax
import numpy as np
import xxhash
from jax.experimental import multihost_utils

from rltask.device import leaves
from rltask.errors import InvalidData
from rltask.values import nest


def joined(shares: list[Any], sharding: Any) -> list[jax.Array]:
    """Returns the global arrays of which these are this host's shares. It waits for no other."""
    arrays = []
    for share in shares:
        if isinstance(share, jax.Array) and not share.is_fully_addressable:
            arrays.append(share)  # It is global already.
            continue
        shape, pieces = _layout(sharding, np.shape(share))
        parts = [jax.device_put(share[at] if at else share, to) for to, at in pieces.items()]
        arrays.append(jax.make_array_from_single_device_arrays(shape, sharding, parts))
    return arrays


@functools.lru_cache(maxsize=256)
def _layout(sharding: Any, local: tuple[int, ...]) -> tuple[tuple[int, ...], dict[Any, Any]]:
    """Returns the global shape, and the slices of the local array that each device here gets."""
    trial = (len(sharding.device_set),) * len(local)  # Any sharding divides this shape.
    everywhere = sharding.devices_indices_map(trial)
    here = sharding.addressable_devices_indices_map(trial)
    shape, pieces = [], dict.fromkeys(here, tuple[slice, ...]())
    for axis, size in enumerate(local):
        own = sorted({at[axis].start or 0 for at in here.values()})
        each, left = divmod(size, len(own))
        if left:
            raise InvalidData(
                f"This host's batch has an array of shape {local}, but the sharding splits its "
                f"axis {axis} into {len(own)} parts here. Draw a multiple of that."
            )
        shape.append(each * len({at[axis].start or 0 for at in everywhere.values()}))
        for device, at in here.items():
            first = each * own.index(at[axis].start or 0)
            pieces[device] += (slice(first, first + each),)
    return tuple(shape), pieces


class Agreement:
    """Sees that all hosts give their batches the same global shapes, which JAX takes on trust.

    The hosts compare their first batches, and each then holds its own to that. Call it from the
    thread that runs the updates, so that every host starts its collectives in the same order.
    """

    def __init__(self) -> None:
        self._agreed: list[Any] | None = None

    def check(self, batch: Any) -> None:
        arrays = _arrays(batch)
        forms = [(x.shape, x.dtype) for x in arrays]
        if self._agreed is None:
            own = np.array([_digest(repr(forms)), *_part(arrays)])
            shapes, places, values = multihost_utils.process_allgather(own).transpose(1, 0, 2)
            if (shapes != own[0]).any():
                raise InvalidData(
                    "The hosts' batches differ in shape or dtype. This one's would make "
                    f"{_shown(forms)}. Give every host the same batch size and fields, and lists "
                    "a ragged_size."
                )
            if len(np.unique(np.hstack([places, values]), axis=0)) > len(np.unique(places, axis=0)):
                raise InvalidData(
                    "The sharding gives several hosts the same part of a batch, but they have "
                    "drawn different values. Split the batch's axis over all hosts, or have them "
                    "draw alike."
                )
            self._agreed = forms
        elif forms != self._agreed:
            raise InvalidData(
                f"This host's batch would make {_shown(forms)}, but the hosts began with "
                f"{_shown(self._agreed)}. Pad every batch to one shape."
            )


def _arrays(batch: Any) -> list[jax.Array]:
    flat = jax.tree_util.tree_leaves(batch)
    inner = [_arrays(nest.flatten(x, "batch")[1]) if nest.is_dataclass(x) else [x] for x in flat]
    return [x for own in inner for x in own if isinstance(x, jax.Array)]


def _part(arrays: list[jax.Array]) -> list[Any]:
    """Returns digests of where this host's shards lie in the global arrays, and of their values."""
    held = [{repr(s.index): s.data for s in x.addressable_shards} for x in arrays]
    values = [np.asarray(leaves.on_host(own[at])).tobytes() for own in held for at in sorted(own)]
    return [_digest(repr([sorted(own) for own in held])), _digest(b"".join(values))]


def _digest(data: str | bytes) -> Any:
    return np.frombuffer(
        xxhash.xxh64_digest(data.encode() if isinstance(data, str) else data), np.uint32
    )


def _shown(forms: list[Any]) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for shape, dtype in forms)
