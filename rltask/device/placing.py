"""The way from a batch on the host to its devices."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.experimental
import numpy as np

from rltask.device import hosts, leaves
from rltask.system.memory import ALIGNMENT
from rltask.values import nest

_SMALL_BYTES = 1 << 16  # Copying so many costs a fraction of what `device_put` does for an array.
_GROUP = 8  # XLA hands more copies than this to other threads, which costs more than they do.
_MAX_PLANS = 4  # One takes as long to compile as a hundred batches take to place.
_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


class _Plan(NamedTuple):
    """Which of a batch's leaves go which way."""

    copies: list[tuple[list[int], Any]]  # Some leaves, and the program that copies them.
    others: list[int]


class Placer:
    """Puts batches on devices, as JAX would in the thread that made this.

    On a CPU `device_put` shares an array's memory, but has a high price for each array. So small
    ones whose shapes repeat go through one compiled copy instead.

    Args:
        sharding: A sharding, a device or None.
        is_refilled: Whether the arrays may be written again while JAX still reads them.
    """

    def __init__(self, sharding: Any, is_refilled: bool) -> None:
        if isinstance(sharding, jax.Device):
            sharding = jax.sharding.SingleDeviceSharding(sharding)
        self._sharding, self._is_refilled = sharding, is_refilled
        config: Any = jax.config
        self._default, self._has_x64 = config.jax_default_device, config.jax_enable_x64
        self.is_global = sharding is not None and not sharding.is_fully_addressable
        targets = sharding.device_set if sharding else [self._default or jax.default_backend()]
        self.is_cpu = all(getattr(each, "platform", each) == "cpu" for each in targets)
        self._is_one_cpu = self.is_cpu and len(targets) == 1
        # On several CPU devices a callback beats `device_put`. In old releases it is far slower.
        is_new = jax.__version_info__ >= (0, 10)
        self._is_split_here = self.is_cpu and len(targets) > 1 and is_new and not self.is_global
        self._before: list[Any] = []  # The shape and dtype of each small array of the last batch.
        self._plans: dict[tuple[Any, ...], _Plan | None] = {}

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Gives this thread the default device and the 64-bit mode, which JAX keeps for each."""
        with jax.default_device(self._default), _enable_x64(self._has_x64):
            yield

    def placed(self, batch: Any) -> Any:
        """Returns the batch with JAX's arrays. Text and bytes stay on the host."""
        leaves.check_integers_survive(batch, "batch")
        structure: Any
        flat, structure = jax.tree_util.tree_flatten(batch)
        if self._is_refilled:
            flat = [_copy(x) if isinstance(x, np.ndarray) else x for x in flat]
        rest = []
        for i in self._copy_small(flat) if self._is_one_cpu else range(len(flat)):
            if nest.is_dataclass(flat[i]):  # One that JAX does not know.
                inner, parts = nest.flatten(flat[i], "batch")
                flat[i] = inner.build(iter(self.placed(parts)))
            elif leaves.is_text(x := flat[i]):
                continue
            elif self._is_split_here and type(x) is np.ndarray:
                flat[i] = jax.make_array_from_callback(x.shape, self._sharding, x.__getitem__)
            else:
                rest.append(i)
        if rest:
            put = hosts.joined if self.is_global else jax.device_put
            for i, array in zip(rest, put([flat[i] for i in rest], self._sharding), strict=True):
                flat[i] = array
        return structure.unflatten(flat)

    def _copy_small(self, flat: list[Any]) -> Iterable[int]:
        """Places the small arrays that are like the last batch's. Returns where the others are."""
        now = [
            type(x) is np.ndarray
            and x.nbytes <= _SMALL_BYTES
            and x.dtype.kind not in "OSUT"
            and (x.shape, x.dtype)
            for x in flat
        ]
        before = self._before if len(self._before) == len(now) else [False] * len(now)
        self._before = now
        key = tuple([own == last and own for own, last in zip(now, before, strict=True)])
        try:
            if key not in self._plans and any(key) and len(self._plans) < _MAX_PLANS:
                self._plans[key] = self._plan(flat, key)
            if plan := self._plans.get(key):
                for group, program in plan.copies:
                    for i, array in zip(group, program(*[flat[i] for i in group]), strict=True):
                        flat[i] = array
                return plan.others
        except Exception:  # Such as a transfer guard's or `jax_debug_nans`', which allow a put.
            self._plans[key] = None
        return range(len(flat))

    def _plan(self, flat: list[Any], is_copied: tuple[Any, ...]) -> _Plan:
        small, copy = [i for i, own in enumerate(is_copied) if own], _identity(self._sharding)
        groups = [small[first : first + _GROUP] for first in range(0, len(small), _GROUP)]
        return _Plan(
            [(group, copy.lower(*[flat[i] for i in group]).compile()) for group in groups],
            [i for i, own in enumerate(is_copied) if not own],
        )


@functools.lru_cache(maxsize=64)
def _identity(sharding: Any) -> Any:
    options = {"in_shardings": sharding, "out_shardings": sharding} if sharding else {}
    return jax.jit(lambda *arrays: arrays, **options)


def _copy(array: Any) -> Any:
    """Returns a copy. A large one is aligned, so that a CPU device need not copy it again."""
    if array.nbytes <= _SMALL_BYTES or type(array) is not np.ndarray or leaves.is_text(array):
        return array.copy()
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy
