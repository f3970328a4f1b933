"""Several batches travel as one, which is much quicker. This joins batches, and splits them."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from rltask.values import keys, nest
from rltask.values.fields import Array
from rltask.values.ragged import RaggedBatch
from rltask.views.interleaving import Interleaver

Part = tuple[Array, Any]  # Some flat indexes into a whole, and a batch of those rows.


def joined(interleaver: Interleaver, parts: Iterable[Part], n: int) -> Any:
    """Returns a batch of n rows, of which those that no part has are padding."""
    rows, batches = zip(*parts, strict=True)
    kind = type(batches[0])
    if sum(map(len, rows)) < n:
        rows += (np.setdiff1d(np.arange(n), np.concatenate(rows), assume_unique=True),)
        batches += ((None,) * len(kind._fields),)
    interleaver.rows = rows
    whole = tuple.__new__(kind, interleaver.members(batches, kind._fields))
    return whole._replace(keys=whole.keys.view(keys.DTYPE))  # Fast paths know it by its identity.


def chained(parts: list[Part]) -> Part:
    """Returns one part with the rows of all."""
    if len(parts) == 1:
        return parts[0]
    rows, batches = zip(*parts, strict=True)
    n, ends = len(flat := np.concatenate(rows)), np.cumsum([len(own) for own in rows])
    places = np.split(np.arange(n), ends[:-1])
    return flat, joined(Interleaver((), (n,), 1), zip(places, batches, strict=True), n)


def split(whole: Any, k: int) -> list[Any]:
    """Returns views of a batch, or of a member, at each of the k indexes of its first axis."""
    if whole is None:
        return [None] * k
    if isinstance(whole, np.ndarray):
        return [whole[i, ...] for i in range(k)]
    if isinstance(whole, RaggedBatch):
        offsets, values, scores = whole
        edges = [*offsets.reshape(k, -1)[:, 0], len(values)] if offsets.size else [0] * (k + 1)
        return [
            RaggedBatch(np.asarray(own - a), values[a:b], None if scores is None else scores[a:b])
            for own, (a, b) in zip(split(offsets, k), itertools.pairwise(edges), strict=True)
        ]
    if isinstance(whole, dict):
        return [type(whole)(zip(whole, own, strict=True)) for own in _each(whole.values(), k)]
    if isinstance(whole, tuple):
        return [tuple.__new__(type(whole), own) for own in _each(whole, k)]
    make = nest.Maker.of(whole)
    return [make(*own) for own in _each([getattr(whole, name) for name in make.names], k)]


def _each(members: Iterable[Any], k: int) -> list[tuple[Any, ...]]:
    return [*zip(*(split(member, k) for member in members), strict=True)] or [()] * k
