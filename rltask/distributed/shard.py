"""The actor that holds one shard: a ReplayStore with no limits of its own.

The ShardedStore decides what goes where and what leaves. Every call is harmless to repeat.
A write is two calls: all that may fail is in `stage`, and nothing shows until `commit`.
"""

from collections.abc import Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from rltask.checkpoint import Access, File, blaming, loading, restoring, saving
from rltask.checkpoint.format import manifest
from rltask.checkpoint.format.manifest import Manifest
from rltask.distributed import parcels, register
from rltask.distributed.parcels import Parcel
from rltask.distributed.serving import Restarted, Serving
from rltask.episodes.stacks import Stack
from rltask.replay import ReplayStore, core_of
from rltask.store import Piece, Schema, Sharding, ShardWriter, Tier
from rltask.values.dtypes import Dtypes
from rltask.values.fields import Array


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
    lines: Array  # As the register has them.
    epochs: list[int]
    schema: Schema
    rows_used: int


class Staged(NamedTuple):
    lost: list[int]  # Which of the parcels have gone with their runners.
    wider: Schema | None  # The schema that the rest need, if it is another.


class Commit(NamedTuple):
    """One shard's part in a change of the whole store."""

    epoch: int
    numbers: list[int]  # Of the pieces that it has staged, if it has any.
    schema: Schema | None
    dropped: Sequence[int]
    max_steps: int  # Its share of those that stay.


class Shard(Serving):
    def __init__(self) -> None:
        super().__init__()
        self._staged: list[Piece] = []
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[saving.Share] | None = None

    @property
    def _writer(self) -> ShardWriter:
        if self._held is None:
            raise Restarted
        return self._held_writer

    def is_started(self) -> bool:
        return self._held is not None

    def start(self, origin: Origin, at: int) -> Report:
        self._held, path, contents = None, origin.path, origin.contents
        notes = {}
        if path is None or contents is None:
            core = core_of(ReplayStore(gamma=origin.gamma, stack=origin.stack, seed=0))
            core.set_tier(origin.tier)
        else:
            with blaming(path):
                if len(contents.get("shards", ())) == origin.n_shards:
                    own = manifest.stores_of(contents)[at]
                    core = restoring.restore(path, own, Access.READ, lambda _: origin.tier)
                    notes = core.metadata
                    saved = [own["priorities"] for own in contents["shards"]]
                    if any(saved) and not saved[at]:  # Its steps came before any update.
                        Sharding(core).prioritize_new_steps(0)
                else:
                    core = loading.share_of(
                        path, contents, at, origin.n_shards, lambda _: origin.tier
                    )
        core.configure(None, None, origin.stack)
        core.fix_dtypes(origin.dtypes)
        self._held_writer, self._at, self._staged = ShardWriter(core, notes), at, []
        core.metadata, core.saved_task, self._held = {}, None, core
        return self.report()

    def resume(self, origin: Origin, at: int, schema: Schema, lines: Array, rows: int) -> Report:
        """Starts, less what has been pruned or evicted since the save. `lines` are still held."""
        saved = self.start(origin, at)
        lines = lines[np.isin(lines[:, register.NUMBER], saved.lines[:, register.NUMBER])]
        pruned = sorted(set(saved.epochs) - set(lines[:, register.EPOCH].tolist()))
        self._writer.trim(pruned, int(lines[:, register.STEPS].sum()))
        self._own.fit(schema)
        self._writer.skip_rows(rows)
        return self.report()

    def report(self) -> Report:
        writer = self._writer
        lines = np.insert(writer.lines(), register.SHARD, self._at, axis=1)
        return Report(lines, writer.store.epochs(), writer.store.schema, writer.rows_used)

    def stage(
        self,
        epoch: int,
        given: list[tuple[str | None, Parcel]],
        schema: Schema | None,
        narrowed: Container[str],
    ) -> Staged:
        """Fetches each source's parcel, checks the pieces and makes room for them."""
        writer, self._staged = self._writer, []
        found = parcels.opened(given)
        pieces = [piece for own in found for piece in own or ()]
        writer.store.allow_narrowing(narrowed)
        wider, self._staged = writer.reserve(epoch, pieces, schema), pieces
        return Staged([at for at, own in enumerate(found) if own is None], wider)

    def unstage(self) -> None:
        if self._held:
            self._staged = []
            self._writer.release()

    def commit(self, change: Commit) -> None:
        """A shard that has died since it staged its pieces has lost them, with its other steps."""
        writer, pieces, self._staged = self._writer, self._staged, []
        if change.schema:
            self._own.fit(change.schema)
        if pieces and change.numbers:
            writer.write(change.epoch, pieces, change.numbers)
        writer.trim(change.dropped, change.max_steps)

    def leave(self, sources: list[str]) -> None:
        if self._held:
            self._writer.leave(sources)

    def save(self, order: saving.Order, wait: bool) -> saving.Share | None:
        """Saves the steps as they are now. Unless it is to `wait`, it serves on meanwhile."""
        store = self._writer.store
        store.metadata = self._writer.saved()
        self._saving = self._saver.submit(saving.shard_save(store, order, self._at))
        return self._saving.result() if wait else None

    def saved(self) -> saving.Share | None:
        """Returns its share of the last save, or None while it is writing that."""
        if self._saving is None:
            raise Restarted
        return self._saving.result() if self._saving.done() else None
