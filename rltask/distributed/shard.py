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
from rltask.kernel.layout import EPOCH, FLAGS, GONE, ID, LANE_END, STEPS
from rltask.replay import ReplayStore, around, core_of
from rltask.samplers import Passes
from rltask.samplers.sampler import Sampler
from rltask.store import removal
from rltask.store.columns.schema import Schema
from rltask.store.store import Store
from rltask.store.writing import adding
from rltask.values.fields import Array


class Restarted(Error):
    """The shard is a new actor, which has to be started."""


class Origin(NamedTuple):
    """What a shard starts from."""

    gamma: float
    stack: Stack | None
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
    def _core(self) -> Store:
        if self._held is None:
            raise Restarted
        return self._held

    def is_started(self) -> bool:
        return self._held is not None

    def start(self, origin: Origin, at: int) -> Report:
        self._held, (path, contents) = None, origin[3:]
        if path is None or contents is None:
            core = core_of(ReplayStore(gamma=origin.gamma, stack=origin.stack, seed=0))
        else:
            with blaming(path):
                if len(contents.get("shards", ())) == origin.n_shards:
                    core = restoring.restore(path, manifest.stores_of(contents)[at], Access.READ)
                    if not core.priorities and any(s["priorities"] for s in contents["shards"]):
                        # Its steps came before any update.
                        core.ensure_priorities().catch_up(core.kernel, core.storage)
                else:
                    core = loading.share_of(path, contents, at, origin.n_shards)
        core.configure(None, None, origin.stack)
        core.metadata, core.saved_task, self._held = {}, None, core
        return self.report()

    def resume(
        self, origin: Origin, at: int, schema: Schema, ids: Array, front: Front, rows: int
    ) -> Report:
        """Starts, less what has been pruned or evicted since the save. `ids` are still held."""
        self.start(origin, at)
        storage = self._core.storage
        unwanted = [
            e
            for e in storage.epochs.values()
            if not np.isin(storage.entries_of(e)[:, ID], ids).any()
        ]
        removal.drop(storage, unwanted)
        self._evict(front)
        self.fit(schema, True)
        # The keys of the steps that were lost must not come to name others.
        storage.lanes.array[:, LANE_END] += rows
        return self.report()

    def report(self) -> Report:
        storage = self._core.storage
        lines = storage.table.held()[:, [ID, EPOCH, STEPS]]
        return Report(lines, storage.epochs.ids, storage.columns.schema)

    def fit(self, schema: Schema, is_decided: bool) -> None:
        """Takes on the schema of all shards, or only sees whether it can."""
        storage = self._core.storage
        storage.columns.check_fits(schema, storage.ranges())
        if is_decided:
            storage.columns = storage.columns.fitted(schema)

    def write(
        self,
        epoch: int,
        records: list[Record],
        ids: list[int],
        dropped: Sequence[int],
        front: Front,
    ) -> None:
        storage = self._core.storage
        removal.drop(storage, storage.epochs.choose(dropped))
        if ids and storage.table.find(ids[-1]) < 0:
            adding.prepare(storage, {epoch: records}, (), ids).commit()
        self._evict(front)

    def _evict(self, front: Front) -> None:
        storage = self._core.storage
        span = storage.table.between(0, front[0])
        old = storage.table.array[span.start : span.stop]
        old = old[old[:, FLAGS] & GONE == 0]
        if excess := int(old[:, STEPS].sum()) - front[1] * (front[0] in old[-1:, ID]):
            removal.evict(self._core.kernel, storage, storage.n_steps - excess)

    def _stream(self, request: Request, n: int = 1, seed: int = 0) -> Any:
        view = getattr(around(self._core), request.view)
        return view(n, **request.options, sampler=request.sampler, seed=seed)

    def mass(self, request: Request) -> tuple[float, float]:
        """Returns the sum of its items' odds of being drawn, and the least that is not 0."""
        index = self._stream(request)._source.index
        index.refresh(self._core)
        return index.tree.total, index.tree.least

    def tiles(self, request: Request) -> tuple[Array, Array]:
        """Returns the trajectory's ID and the first row of each item of a pass."""
        source = self._stream(request._replace(sampler=Passes()))._source
        source.index.refresh(self._core)
        found, rows = source.tiles(self._core)
        return self._core.storage.table.array[found[0], ID], rows

    def draw(self, request: Request, n: int, seed: int) -> Any:
        """Returns a batch, or the reason why there is none."""
        try:
            return next(self._stream(request, n, seed))
        except NotEnoughData as error:
            return str(error)

    def highest(self) -> float:
        core = self._core
        return core.ensure_priorities().highest(core.kernel, core.storage)

    def catch_up(self, highest: float) -> None:
        """Gives its new steps the highest priority of all shards."""
        core = self._core
        core.ensure_priorities().catch_up(core.kernel, core.storage, highest)

    def prioritize(self, keys: Array, values: Array) -> None:
        around(self._core).update_priorities(keys.copy(), values.copy())

    def save(self, order: saving.Order, at: int) -> tuple[Manifest, set[str]]:
        return saving.write_shard(self._core, order, at)
