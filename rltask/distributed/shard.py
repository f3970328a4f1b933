"""The actor that holds one shard: a ReplayStore with no limits of its own.

The ShardedStore decides what goes where and what leaves. Every call is harmless to repeat.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.checkpoint import Access, File, blaming, loading, restoring, saving
from rltask.checkpoint.format import manifest
from rltask.checkpoint.format.manifest import Manifest
from rltask.distributed.register import Front
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Record
from rltask.errors import Error, NotEnoughData
from rltask.replay import ReplayStore, around, core_of
from rltask.samplers import Passes
from rltask.samplers.sampler import Sampler
from rltask.store import Schema, Sharding, Store, Tier
from rltask.values.dtypes import Dtypes
from rltask.values.fields import Array
from rltask.views.streams import reader_of


class Restarted(Error):
    """The shard is a new actor, which has to be started."""


class Origin(NamedTuple):
    """What a shard starts from."""

    gamma: float
    stack: Stack | None
    dtypes: Dtypes
    tier: Tier | None
    n_shards: int
    path: File | None = None
    contents: Manifest | None = None


class Report(NamedTuple):
    lines: Array  # Each trajectory's ID, epoch and steps.
    epochs: list[int]
    schema: Schema


class Request(NamedTuple):
    """A stream, but for its batch size and seed."""

    view: str  # "slices" or "transitions".
    options: dict[str, Any]
    sampler: Sampler


class Shard:
    def __init__(self) -> None:
        self._held: Store | None = None

    @property
    def _own(self) -> Sharding:
        if self._held is None:
            raise Restarted
        return Sharding(self._held)

    def is_started(self) -> bool:
        return self._held is not None

    def start(self, origin: Origin, at: int) -> Report:
        self._held, path, contents = None, origin.path, origin.contents
        if path is None or contents is None:
            core = core_of(ReplayStore(gamma=origin.gamma, stack=origin.stack, seed=0))
            core.set_tier(origin.tier)
        else:
            with blaming(path):
                if len(contents.get("shards", ())) == origin.n_shards:
                    own = manifest.stores_of(contents)[at]
                    core = restoring.restore(path, own, Access.READ, lambda _: origin.tier)
                    saved = [own["priorities"] for own in contents["shards"]]
                    if any(saved) and not saved[at]:  # Its steps came before any update.
                        Sharding(core).prioritize_new_steps(0)
                else:
                    core = loading.share_of(
                        path, contents, at, origin.n_shards, lambda _: origin.tier
                    )
        core.configure(None, None, origin.stack)
        core.fix_dtypes(origin.dtypes)
        core.metadata, core.saved_task, self._held = {}, None, core
        return self.report()

    def resume(
        self, origin: Origin, at: int, schema: Schema, ids: Array, front: Front, rows: int
    ) -> Report:
        """Starts, less what has been pruned or evicted since the save. `ids` are still held."""
        lines = self.start(origin, at).lines
        wanted = set(lines[np.isin(lines[:, 0], ids), 1].tolist())
        self._own.drop([epoch for epoch in self._own.store.epochs() if epoch not in wanted])
        self._own.evict(*front)
        self._own.fit(schema)
        self._own.skip_rows(rows)
        return self.report()

    def report(self) -> Report:
        return Report(self._own.lines(), self._own.store.epochs(), self._own.store.schema)

    def fit(self, schema: Schema, is_decided: bool) -> None:
        self._own.fit(schema, is_decided)

    def write(
        self,
        epoch: int,
        records: list[Record],
        ids: list[int],
        dropped: Sequence[int],
        front: Front,
    ) -> None:
        self._own.drop(dropped)
        self._own.add(epoch, records, ids)
        self._own.evict(*front)

    def _stream(self, request: Request, n: int = 1, seed: int = 0) -> Any:
        view = getattr(around(self._own.store), request.view)
        return view(n, **request.options, sampler=request.sampler, seed=seed)

    def mass(self, request: Request) -> tuple[float, float]:
        """Returns the sum of its items' odds of being drawn, and the least that is not 0."""
        index = self._index(request)
        return index.tree.total, index.tree.least

    def tiles(self, request: Request) -> tuple[Array, Array]:
        """Returns the trajectory's ID and the first row of each item of a pass."""
        tiles = self._index(request._replace(sampler=Passes())).tiles()
        return tiles.ids, tiles.rows

    def _index(self, request: Request) -> Any:
        (index := reader_of(self._stream(request)).source.index).refresh()
        return index

    def draw(self, request: Request, n: int, seed: int) -> Any:
        """Returns a batch, or the reason why there is none."""
        try:
            return next(self._stream(request, n, seed))
        except NotEnoughData as error:
            return str(error)

    def highest(self) -> float:
        return self._own.highest_priority()

    def catch_up(self, highest: float) -> None:
        """Gives its new steps the highest priority of all shards."""
        self._own.prioritize_new_steps(highest)

    def prioritize(self, keys: Array, values: Array) -> None:
        self._own.store.update_priorities(keys.copy(), values.copy())

    def save(self, order: saving.Order, at: int) -> tuple[Manifest, set[str]]:
        return saving.write_shard(self._own.store, order, at)
