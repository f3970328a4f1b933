"""The actor that holds one shard: a ReplayStore with no limits of its own.

The ShardedStore decides what goes where and what leaves. Every call is harmless to repeat.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rltask.checkpoint import Access, File, blaming, loading, restoring, saving
from rltask.checkpoint.format import manifest
from rltask.checkpoint.format.manifest import Manifest
from rltask.distributed.register import Front
from rltask.distributed.serving import Request as Request
from rltask.distributed.serving import Serving
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Record
from rltask.replay import ReplayStore, core_of
from rltask.store import Schema, Sharding, Tier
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
    lines: Array  # Each trajectory's ID, epoch and steps.
    epochs: list[int]
    schema: Schema


class Shard(Serving):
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

    def save(self, order: saving.Order, at: int) -> tuple[Manifest, set[str]]:
        return saving.write_shard(self._own.store, order, at)
