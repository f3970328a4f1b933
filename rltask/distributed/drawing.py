"""Streams over all shards. The shards' masses decide how many rows of a batch each one draws."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from rltask.distributed.shard import Request
from rltask.distributed.shards import Shards
from rltask.errors import NotEnoughData
from rltask.samplers import Keys, Passes, Prioritized, Uniform
from rltask.samplers.passes import Passing
from rltask.store import explain_shortage
from rltask.system import ahead
from rltask.values import keys as row_keys
from rltask.values.fields import Array
from rltask.views.interleaving import Interleaver
from rltask.views.streams import Stream

Drawn = dict[int, tuple[Any, Array]]  # Each shard's batch, and which rows of the whole it is.


class ShardedStream(Stream[Any]):
    """`checked` is the same stream of the head, which has refused any bad argument.

    Its reader's source draws nothing, but keeps the place among the keys or in a pass.
    """

    def __init__(
        self,
        shards: Shards,
        request: Request,
        checked: Stream[Any],
        prioritize: Callable[[Array, Array], None],
    ) -> None:
        vars(self).update(vars(checked), _prioritize=prioritize)
        self._shards, self._request, self._checked = shards, request, checked
        self._n = self._reader.n
        self._masses: tuple[int, dict[int, Request], Array] | None = None  # As at a version.

    def __next__(self) -> Any:
        with (lock := self._shards.head.transaction()):
            self._before = self._place()
            try:
                return self._next()
            except BaseException as error:  # A failed draw changes nothing.
                self._undo()
                if isinstance(error, NotEnoughData) and ahead.wait_until_asked(lock):
                    return next(self)
                raise

    def _undo(self) -> None:
        self._go_to(self._before)

    def _next(self) -> Any:
        shards, is_listed = self._shards, isinstance(self._request.sampler, Keys | Passes)
        try:
            version, listed = None, self._take_listed() if is_listed else None
            while version != shards.version:  # A shard that died has changed the odds.
                version = shards.version
                drawn = self._next_random() if listed is None else self._next_listed(listed)
        finally:
            shards.report_losses()
        batches = [b._replace(keys=row_keys.on_shard(b.keys, at)) for at, (b, _) in drawn.items()]
        rows, names = [own for _, own in drawn.values()], batches[0]._fields
        padding = np.setdiff1d(np.arange(self._n), np.concatenate(rows), assume_unique=True)
        whole = Interleaver([*rows, padding], self._reader.recipe.shape, 1)
        return batches[0]._make(whole.members((*batches, (None,) * len(names)), names))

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

    def _take_listed(self) -> Array:
        """Returns the next batch's keys as int64, and moves on."""
        sampler, source = self._request.sampler, self._reader.source
        if isinstance(sampler, Keys):
            source.set_state((done := source.get_state()) + self._n)
            if done >= len(sampler.rows):
                raise StopIteration
            return sampler.rows[done : done + self._n]
        assert isinstance(source, Passing)
        while (now := source.current) is None or source.done >= len(now.order):
            if source.is_last:
                raise StopIteration
            source.begin_pass(self._tiles(self._now()), self._reader.generator)
        source.done += self._n
        return np.asarray(now.covered[1, now.order[source.done - self._n : source.done]])

    def _next_listed(self, listed: Array) -> Drawn:
        request, sizes = self._now(), np.array(self._shards.register.steps)
        if not sizes.any():
            raise self._nothing(request)
        homes, keys = row_keys.by_shard(listed.view(row_keys.DTYPE))
        # Any shard that has steps can make the padding for a key that names none.
        is_stray = ~np.isin(homes, np.flatnonzero(sizes))
        homes[is_stray], keys[is_stray] = sizes.argmax(), 0
        rows = _rows_by_shard(homes)
        calls = {
            at: (request._replace(sampler=Keys(keys[own])), len(own), 0) for at, own in rows.items()
        }
        return self._draw(calls, rows)

    def _tiles(self, request: Request) -> Array:
        """Returns the IDs and the keys of a pass's items, oldest first."""
        tiles = self._shards.ask_all("tiles", request)
        ids = np.concatenate([own for own, _ in tiles.values()])
        keys = [
            row_keys.on_shard(rows.view(row_keys.DTYPE).reshape(-1, 2), at)
            for at, (_, rows) in tiles.items()
        ]
        if not len(ids):
            raise self._nothing(request)
        return np.array([ids, row_keys.rows_of(np.concatenate(keys))])[
            :, ids.argsort(kind="stable")
        ]


def _rows_by_shard(homes: Array) -> dict[int, Array]:
    return {at: np.flatnonzero(homes == at) for at in np.unique(homes).tolist()}
