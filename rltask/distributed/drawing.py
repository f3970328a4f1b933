"""Streams over all shards. Each shard gives some rows of a batch, and these streams join them."""

import collections
import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from rltask.distributed import cluster
from rltask.distributed.joining import joined, split
from rltask.distributed.serving import Request, Tiled
from rltask.distributed.shards import Shards
from rltask.distributed.updating import Updates, call, check_open
from rltask.errors import NotEnoughData
from rltask.samplers import Keys, Passes, Prioritized, Uniform
from rltask.samplers.passes import Pass
from rltask.store import explain_shortage
from rltask.system import ahead
from rltask.values import keys as row_keys
from rltask.values.fields import Array
from rltask.views.hindsight import Relabelled
from rltask.views.interleaving import Interleaver
from rltask.views.states import Facts
from rltask.views.streams import Stream

_LONGEST_STRIDE = 64  # Of the numbers that a generator gives between two of one stream's seeds.
_GET_SECONDS = 60  # For an answer that Ray has said is there.


def rows_by_shard(homes: Array) -> dict[int, Array]:
    return {at: np.flatnonzero(homes == at) for at in np.unique(homes).tolist()}


def routed(shards: Shards, keys: Array) -> tuple[dict[int, Array], Array]:
    """Returns which of the keys [N, 2] go to each shard, and the keys as it knows them."""
    sizes, (homes, keys) = np.array(shards.register.steps), row_keys.by_shard(keys)
    # Any shard that has steps can make the padding for a key that names none.
    is_stray = ~np.isin(homes, np.flatnonzero(sizes))
    homes[is_stray], keys[is_stray] = sizes.argmax(), 0
    return rows_by_shard(homes), keys


class ShardedStream(Stream[Any]):
    """`checked` is the same stream of the head, which has refused any bad argument.

    Its reader draws nothing, but has the generator, and the place among the keys or in a pass.
    """

    def __init__(
        self, shards: Shards, updates: Updates, request: Request, checked: Stream[Any]
    ) -> None:
        vars(self).update(vars(checked))
        self._shards, self._updates, self._request = shards, updates, request
        self._checked, self._n = checked, self._reader.n
        self._interleaver = Interleaver((), self._reader.recipe.shape, 1)

    def __next__(self) -> Any:
        with (lock := (head := self._shards.head).entered()):
            if (limit := head.ratio_limit) and not self._reader.source.is_over():
                return limit.draw(self._n, self._take)
            while True:
                try:
                    return self._take()
                except NotEnoughData:
                    if not ahead.wait_until_asked(lock):
                        raise

    def _take(self) -> Any:
        check_open(self._shards)
        self._before = self._place()
        try:
            try:
                return self._batch()
            finally:
                self._shards.report_losses()
        except BaseException:  # A failed draw changes nothing.
            self._go_to(self._before)
            raise

    def _batch(self) -> Any:
        """Returns the next batch, and moves on."""
        raise NotImplementedError

    def _undo(self) -> None:
        with (head := self._shards.head).transaction():
            self._go_to(self._before)
            if limit := head.ratio_limit:
                limit.undo(self._n)

    def _facts(self) -> Facts:
        return self._checked._facts()  # noqa: SLF001  It stands in for that stream.

    def _prioritize(self, keys: Array, values: Array) -> None:
        with self._shards.head.entered():
            self._updates.add(keys, values)

    def __repr__(self) -> str:
        return repr(self._checked)

    def _seed(self) -> int:
        return int(self._reader.generator.bit_generator.random_raw())

    def _now(self) -> Request:
        """Returns the request with the ids that its epochs stand for now."""
        head, query = self._shards.head, self._reader.query
        if not (chosen := head.epochs(query.epochs)):
            raise NotEnoughData(explain_shortage(head, query))
        return self._request._replace(epochs=None if query.epochs is None else chosen)

    def _nothing(self) -> NotEnoughData:
        at = self._shards.register.home_of_longest((request := self._now()).epochs)
        return NotEnoughData(self._shards.ask("shortage", {at: (request,)})[at])


class _Weighed(NamedTuple):
    moment: object  # It holds until the steps change, or the priorities that it goes by.
    requests: dict[int, Request]
    masses: list[Any]  # Each shard's, or a reference to it.


class RandomStream(ShardedStream):
    """Draws by `Uniform` or `Prioritized`, with up to `most` batches in flight.

    A batch follows from the steps and from one number of the generator, its seed. A request is for
    the seeds that are to come, and leaves the generator alone. So what is in flight is only a
    cache. It is no part of a state or a save, and a batch that fails there is drawn anew.
    """

    def __init__(
        self, shards: Shards, updates: Updates, request: Request, checked: Stream[Any], most: int
    ) -> None:
        super().__init__(shards, updates, request, checked)
        self._most, self._bits = most, np.random.PCG64(0)
        self._era: object = None
        self._interleavers: dict[int, Interleaver] = {}  # For the last number of batches joined.
        self._start_anew()

    def _start_anew(self) -> None:
        self._drop()
        self._last: Any = None  # The generator's state before the last seed.
        self._stride = 1  # It is more if other streams take turns with this one.

    def _drop(self) -> None:
        self._seeds = collections.deque[int]()  # Of the batches that are ready, and in flight.
        self._ready = collections.deque[Any]()
        self._flight = collections.deque[tuple[int, list[Any]]]()  # Batches, and references.
        self._weighed = _Weighed(None, {}, [])

    def _go_to(self, place: Any) -> None:
        with self._shards.head.transaction():
            self._start_anew()
            super()._go_to(place)

    def _batch(self) -> Any:
        if not self._most:
            return self._drawn_now(self._seed())
        if self._era != (era := (self._updates.era, len(self._shards.losses))):
            self._start_anew()
            self._era = era
        state, *_ = self._before
        seed, last, self._last, is_steady = self._seed(), self._last, state, True
        if self._seeds and self._seeds.popleft() == seed and (self._ready or self._land(True)):
            batch = self._ready.popleft()
        else:
            self._drop()
            batch = self._drawn_now(seed)
            # Nothing is requested for a stream that is used once, or that takes turns irregularly.
            seeds = self._numbers(last, _LONGEST_STRIDE) if last else []
            stride = seeds.index(seed) + 1 if seed in seeds else 0
            is_steady, self._stride = stride == self._stride, stride or 1
        if is_steady and len(self._seeds) <= self._most // 2:
            self._request_more()
        elif self._flight and len(self._ready) <= self._most // 4:
            self._land(wait=False)
        return batch

    def _numbers(self, state: Any, n: int) -> list[int]:
        """Returns the n numbers that follow the one which a generator in this state gives."""
        self._bits.state = state
        return self._bits.random_raw(n + 1)[1:].tolist()  # type: ignore[no-any-return]

    def _drawn_now(self, seed: int) -> Any:
        n_losses = None
        while n_losses != len(self._shards.losses):  # A shard that died has changed the odds.
            n_losses, parts = len(self._shards.losses), self._draw([seed], wait=True)
        if not any(parts):
            raise self._nothing()
        return joined(self._interleaver, filter(None, parts), self._n)

    def _request_more(self) -> None:
        seeds = self._numbers(self._last, self._most * self._stride)
        seeds = seeds[self._stride - 1 :: self._stride][len(self._seeds) :]
        with contextlib.suppress(NotEnoughData):
            self._flight.append((len(seeds), self._draw(seeds, wait=False)))
            self._seeds += seeds

    def _land(self, wait: bool) -> bool:
        """Makes the batches of the oldest request ready, if it has any. Says whether it has."""
        (k, answers), ray = self._flight[0], cluster.ray()
        if wait:
            self._shards.actors.wait(answers)
        elif ray.wait(answers, num_returns=len(answers), timeout=0)[1]:  # It starts to fetch them.
            return False
        try:
            parts = [*filter(None, ray.get(answers, timeout=_GET_SECONDS))]
        except ray.exceptions.RayError:  # The draw in their place revives a shard, or raises this.
            return False
        if parts:
            if k not in self._interleavers:
                self._interleavers = {k: Interleaver((), (k, *self._reader.recipe.shape), 1)}
            self._ready += split(joined(self._interleavers[k], parts, k * self._n), k)
            self._flight.popleft()
        return bool(parts)

    def _draw(self, seeds: list[int], wait: bool) -> list[Any]:
        """Has the shards weigh their items and draw, with no other call to them in between."""
        shards, request = self._shards, self._now()
        is_prioritized = isinstance(request.sampler, Prioritized)
        if self._weighed.moment != (
            now := (shards.version, is_prioritized and self._updates.count)
        ):
            requests = dict.fromkeys(range(shards.n), request)
            if isinstance(sampler := request.sampler, Uniform) and sampler.newest:
                requests = {
                    at: request._replace(sampler=dataclasses.replace(sampler, newest=n))
                    for at, n in enumerate(shards.register.newest(sampler.newest))
                    if n
                }
            if is_prioritized:
                masses = self._updates.weigh(requests, wait)
            else:
                asked = {at: (requests.get(at), None) for at in range(shards.n)}
                masses = [*call(shards, "weigh", asked, wait).values()]
            self._weighed = _Weighed(now, requests, masses)
        _, requests, masses = self._weighed
        calls = {at: (at, requests.get(at), self._n, seeds, *masses) for at in range(shards.n)}
        return [*call(shards, "draw", calls, wait).values()]


class ListedStream(ShardedStream):
    """Draws by `Keys` or `Passes`."""

    def _batch(self) -> Any:
        rows, samplers = self._keys() if isinstance(self._sampler, Keys) else self._tiles()
        request, n_losses = self._now(), len(self._shards.losses)
        seed = self._seed() if isinstance(self._checked, Relabelled) else 0
        calls = {
            at: (at, request._replace(sampler=samplers[at]), len(own), seed + at)
            for at, own in rows.items()
        }
        batches = self._shards.ask("batch", calls).items()
        if parts := [(rows[at], batch) for at, batch in batches if batch]:
            return joined(self._interleaver, parts, self._n)
        if n_losses == len(self._shards.losses):
            raise self._nothing()
        self._go_to(self._before)  # Their shards have died, and others must make the padding.
        return self._batch()

    def _keys(self) -> tuple[dict[int, Array], dict[int, Any]]:
        source, listed = self._reader.source, self._sampler.rows  # type: ignore[attr-defined]
        if source.is_over():
            raise StopIteration
        source.set_state((done := source.get_state()) + self._n)
        rows, keys = routed(self._shards, listed[done : done + self._n].view(row_keys.DTYPE))
        return rows, {at: Keys(keys[own]) for at, own in rows.items()}

    def _tiles(self) -> tuple[dict[int, Array], dict[int, Any]]:
        shards, sampler, (now, done) = self._shards, self._sampler, self._reader.source.get_state()
        assert isinstance(sampler, Passes)
        while now is None or done >= len(now.order):
            if not (left := now.left - 1 if now else sampler.n):
                raise StopIteration
            request = self._now()
            listed = shards.ask("tiles", {at: (at, request) for at in range(shards.n)})
            if not (tiles := np.hstack([*listed.values()])).size:
                raise self._nothing()
            tiles = tiles[:, tiles[0].argsort(kind="stable")]
            now, done = Pass(sampler, tiles, self._reader.generator, left), 0
        self._reader.source.set_state((now, done + self._n))
        tiles = now.covered[:, now.order[done : done + self._n]]
        rows = rows_by_shard(tiles[2])
        return rows, {at: Tiled(tiles[:, own]) for at, own in rows.items()}

    def _facts(self) -> Facts:
        return super()._facts() | {"n_shards": self._shards.n}  # On others, the keys are new.
