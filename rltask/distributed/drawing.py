"""Streams over all shards. The shards' masses decide how many rows of a batch each one draws."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rltask.distributed.shard import Request
from rltask.distributed.shards import Shards
from rltask.errors import NotEnoughData
from rltask.samplers import Keys, Passes, Prioritized, Uniform
from rltask.store import explain_shortage
from rltask.system import ahead
from rltask.system.memory import ALIGNMENT
from rltask.values import keys as row_keys
from rltask.values import nest
from rltask.values.fields import Array, expand
from rltask.values.ragged import RaggedBatch
from rltask.views.streams import Stream, reader_of

Drawn = dict[int, tuple[Any, Array]]  # Each shard's batch, and which rows of the whole it is.


class ShardedStream(Iterator[Any]):
    """`checked` is the same stream of the head, which has refused any bad argument."""

    def __init__(self, shards: Shards, request: Request, checked: Stream[Any]) -> None:
        self._shards, self._request, self._checked = shards, request, checked
        self._reader = reader_of(checked)
        self._n, sampler = self._reader.n, request.sampler
        self._masses: tuple[int, dict[int, Request], Array] | None = None  # As at a version.
        self._listed = sampler.rows if isinstance(sampler, Keys) else np.zeros(0, np.int64)
        self._passes_left = sampler.n if isinstance(sampler, Passes) else 0

    def __next__(self) -> Any:
        shards, bits = self._shards, self._reader.generator.bit_generator
        with shards.head.transaction():
            before = bits.state, self._listed, self._passes_left
            try:
                return self._next()
            except BaseException as error:  # A failed draw changes nothing.
                bits.state, self._listed, self._passes_left = before
                if isinstance(error, NotEnoughData) and ahead.wait_until_asked(
                    shards.head.transaction()
                ):
                    return next(self)
                raise

    def _next(self) -> Any:
        shards, is_listed = self._shards, isinstance(self._request.sampler, Keys | Passes)
        try:
            version = None
            while version != shards.version:  # A shard that died has changed the odds.
                version = shards.version
                drawn = self._next_listed() if is_listed else self._next_random()
        finally:
            shards.report_losses()
        self._listed = self._listed[self._n :]
        batches = [b._replace(keys=row_keys.on_shard(b.keys, at)) for at, (b, _) in drawn.items()]
        return _merged(batches, [rows for _, rows in drawn.values()], self._reader.recipe.shape)

    def __repr__(self) -> str:
        return repr(self._checked)

    def _now(self) -> Request:
        """Returns the request with the ids that its epochs stand for now."""
        head, query = self._shards.head, self._reader.query
        if not (chosen := head.epochs(query.epochs)):
            raise NotEnoughData(explain_shortage(head, query))
        options = self._request.options | {"epochs": query.epochs and chosen}
        return self._request._replace(options=options)

    def _nothing(self, request: Request) -> NotEnoughData:
        at = self._shards.register.home_of_longest(request.options["epochs"])
        reason = self._shards.ask("draw", {at: (request, 1, 0)})[at]
        return NotEnoughData(reason if isinstance(reason, str) else "No item is complete.")

    def _weigh(self) -> tuple[dict[int, Request], Array]:
        shards = self._shards
        if self._masses is None or self._masses[0] != shards.version:
            version, request = shards.version, self._now()
            requests = dict.fromkeys(range(shards.n), request)
            if isinstance(sampler := request.sampler, Uniform) and sampler.newest:
                requests = {
                    at: request._replace(sampler=dataclasses.replace(sampler, newest=n))
                    for at, n in enumerate(shards.register.newest(sampler.newest))
                    if n
                }
            if isinstance(sampler, Prioritized):
                shards.catch_up()
            masses = np.zeros((shards.n, 2))
            for at, own in shards.ask("mass", {at: (r,) for at, r in requests.items()}).items():
                masses[at] = own
            self._masses = version, requests, masses.T
        return self._masses[1:]

    def _next_random(self) -> Drawn:
        requests, (totals, least) = self._weigh()
        if not totals.any():
            raise self._nothing(self._now())
        generator, sampler = self._reader.generator, self._request.sampler
        homes = generator.choice(len(totals), self._n, p=totals / totals.sum())
        rows = _rows_by_shard(homes)
        calls = {
            at: (requests[at], len(own), int(generator.integers(2**63))) for at, own in rows.items()
        }
        drawn = self._draw(calls, rows)
        if isinstance(sampler, Prioritized):  # Each shard has gone by its own least mass.
            for at, (batch, own) in drawn.items():
                scale = (least[totals > 0].min() / least[at]) ** sampler.beta
                drawn[at] = batch._replace(weights=(batch.weights * scale).astype(np.float32)), own
        return drawn

    def _draw(self, calls: dict[int, tuple[Any, ...]], rows: dict[int, Array]) -> Drawn:
        batches = self._shards.ask("draw", calls).items()
        return {at: (batch, rows[at]) for at, batch in batches if not isinstance(batch, str)}

    def _next_listed(self) -> Drawn:
        if not len(self._listed) and not self._passes_left:
            raise StopIteration
        request, sizes = self._now(), np.array(self._shards.register.steps)
        if not sizes.any():
            raise self._nothing(request)
        if not len(self._listed):
            self._begin_pass(request)
            return self._next_listed()  # Its share of that pass may be empty.
        homes, keys = row_keys.by_shard(self._listed[: self._n].view(row_keys.DTYPE))
        # Any shard that has steps can make the padding for a key that names none.
        is_stray = ~np.isin(homes, np.flatnonzero(sizes))
        homes[is_stray], keys[is_stray] = sizes.argmax(), 0
        rows = _rows_by_shard(homes)
        calls = {
            at: (request._replace(sampler=Keys(keys[own])), len(own), 0) for at, own in rows.items()
        }
        return self._draw(calls, rows)

    def _begin_pass(self, request: Request) -> None:
        tiles = self._shards.ask_all("tiles", request)
        ids = np.concatenate([own for own, _ in tiles.values()])
        keys = [
            row_keys.on_shard(rows.view(row_keys.DTYPE).reshape(-1, 2), at)
            for at, (_, rows) in tiles.items()
        ]
        if not len(ids):
            raise self._nothing(request)
        listed = row_keys.rows_of(np.concatenate(keys))[np.argsort(ids, kind="stable")]
        assert isinstance(request.sampler, Passes)
        generator, left = self._reader.generator, self._passes_left
        self._listed = listed[request.sampler.order(len(listed), generator, left)]
        self._passes_left -= 1


def _rows_by_shard(homes: Array) -> dict[int, Array]:
    return {at: np.flatnonzero(homes == at) for at in np.unique(homes).tolist()}


def _merged(parts: Sequence[Any], rows: Sequence[Array], n: Any) -> Any:
    """Returns a fresh batch of shape n, with each part at its rows and padding at any others."""
    first = parts[0]
    if isinstance(first, RaggedBatch):
        return _merged_lists(parts, rows, n)
    if isinstance(first, dict):
        return type(first)((key, _merged([part[key] for part in parts], rows, n)) for key in first)
    if isinstance(first, tuple):
        members = [_merged(own, rows, n) for own in zip(*parts, strict=True)]
        return type(first)(*members) if hasattr(first, "_fields") else tuple(members)
    if nest.is_dataclass(first):
        maker = nest.Maker.of(first)
        return maker(*(_merged([getattr(p, k) for p in parts], rows, n) for k in maker.names))
    if first is None:
        return None
    shape = (math.prod(n), *first.shape[1:])
    if first.dtype.hasobject:
        whole = np.full(shape, next(first.flat, "")[:0], object)  # Empty text, or empty bytes.
    else:  # JAX takes an aligned array without a copy.
        memory = np.zeros(shape[0] * first[:1].nbytes + ALIGNMENT, np.uint8)
        whole = np.ndarray(shape, first.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    for part, own in zip(parts, rows, strict=True):
        whole[own] = part
    return whole.reshape(n + shape[1:])


def _merged_lists(parts: Sequence[RaggedBatch], rows: Sequence[Array], n: Any) -> RaggedBatch:
    sizes = [
        np.diff(p.offsets.ravel(), append=len(p.values)).reshape(p.offsets.shape) for p in parts
    ]
    before = np.cumsum([0, *(len(part.values) for part in parts)])
    starts = _merged([part.offsets + at for part, at in zip(parts, before, strict=False)], rows, n)
    lengths = _merged(sizes, rows, n).ravel()
    taken = expand(starts.ravel(), lengths)
    values, scores = (
        None if own[0] is None else np.concatenate(own)[taken]
        for own in ([part.values for part in parts], [part.scores for part in parts])
    )
    offsets = (lengths.cumsum() - lengths).astype(np.int32).reshape(starts.shape)
    return RaggedBatch(offsets, values, scores)
