"""Whether a side's batch holds the workload's data, which spells out where it came from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from workloads import PERIOD, STACK, origin_of

# A peer that ignores the ends of episodes still has most of a batch within one.
_MOSTLY = 0.8


def _holds(is_right: np.ndarray, is_strict: bool) -> None:
    assert is_right.mean() >= (1 if is_strict else _MOSTLY), f"{is_right.mean():.0%} is right"


def slices(batch: Mapping[str, Any], shape: tuple[int, int], is_strict: bool) -> None:
    episode, t = origin_of(np.asarray(batch["observations"]))
    is_real = np.asarray(batch.get("mask", np.ones(shape))) == 1
    assert t.shape == shape == np.shape(batch["returns"])[:2] == np.shape(batch["actions"])[:2]
    assert len(np.unique(episode[:, 0] + 1j * t[:, 0])) > shape[0] / 4
    assert (np.reshape(batch["rewards"], shape) == t).all()
    assert not episode[~is_real].any()
    _holds(((np.diff(t) == 1) & (np.diff(episode) == 0))[is_real[:, 1:]], is_strict)


def transitions(batch: Mapping[str, Any], size: int, is_strict: bool, axis: int = 0) -> None:
    """`axis` is that of the stack, if there is one."""
    pair = [np.asarray(batch[name]) for name in ("observations", "next_observations")]
    stacked = (np.moveaxis(each, axis, 1) if axis else each[:, None] for each in pair)
    (episode, t), (next_episode, next_t) = map(origin_of, stacked)
    assert t.shape == (size, STACK if axis else 1)
    assert len(batch["actions"]) == len(batch["terminated"]) == size
    assert len(np.unique(t)) >= PERIOD
    assert (np.reshape(batch["rewards"], size) == t[:, -1]).all()
    back = np.arange(1 - t.shape[1], 1)
    is_right = t == np.maximum(t[:, -1:] + back, 0)
    is_right &= (next_t - np.maximum(t[:, -1:] + back + 1, 0)) % PERIOD == 0
    _holds(is_right & (episode == next_episode), is_strict)


def rows(batch: Mapping[str, Any], table: Mapping[str, np.ndarray]) -> None:
    """Each step that is not padding must have the table's whole observation and action."""
    episode, t = origin_of(np.asarray(batch["observations"]))
    is_real = episode > 0
    starts = np.append(0, np.flatnonzero(table["terminated"]) + 1)
    at = starts[episode[is_real].astype(int) - 1] + t[is_real].astype(int)
    for name in ("observations", "actions"):
        assert (np.asarray(batch[name])[is_real].ravel() == table[name][at].ravel()).all(), name


def has_new_steps(batches: list[Mapping[str, Any]]) -> None:
    assert any((origin_of(np.asarray(b["observations"]))[0] == -1).any() for b in batches)
