"""What a store does as one shard of a larger one, whose head decides IDs, schema and evictions."""

from collections.abc import Sequence

import numpy as np

from rltask.episodes.trajectory import Record
from rltask.kernel.layout import EPOCH, FLAGS, GONE, ID, LANE_END, STEPS
from rltask.store import removal
from rltask.store.columns.schema import Schema
from rltask.store.store import Store
from rltask.store.writing import adding
from rltask.values.fields import Array


class Sharding:
    """It takes no lock, since an actor has one thread. Each change is harmless to repeat."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def lines(self) -> Array:
        """Returns int64[n, 3]: each trajectory's ID, epoch and steps."""
        return self.store.storage.table.held()[:, [ID, EPOCH, STEPS]]

    def completed(self, records: Sequence[Record]) -> list[Record]:
        """Returns the head's records as they are sent to a shard. Or it refuses their returns."""
        return [adding.completed(self.store.kernel, own, self.store.gamma) for own in records]

    def schema_for(self, records: Sequence[Record]) -> Schema:
        """Returns the head's schema, or a wider one that takes these too. Or it refuses them."""
        storage, given = self.store.storage, [record.fields for record in records]
        return storage.columns.admitting(given, list, storage.narrowed)[0].schema

    def fit(self, schema: Schema, is_decided: bool = True) -> None:
        """Takes on the schema of all shards, or only sees whether it can."""
        storage = self.store.storage
        storage.columns.check_fits(schema, storage.ranges())
        if is_decided:
            storage.columns = storage.columns.fitted(schema)

    def drop(self, epochs: Sequence[int]) -> None:
        removal.drop(self.store.storage, self.store.storage.epochs.choose(epochs))

    def add(self, epoch: int, records: list[Record], ids: list[int]) -> None:
        if ids and self.store.storage.table.find(ids[-1]) < 0:
            adding.prepare(
                self.store.kernel, self.store.storage, {epoch: records}, (), ids
            ).commit()

    def evict(self, oldest_id: int, steps_left: int) -> None:
        """Removes the trajectories before an ID, and all but the last so many steps of that one."""
        storage = self.store.storage
        span = storage.table.between(0, oldest_id)
        old = storage.table.array[span.start : span.stop]
        old = old[old[:, FLAGS] & GONE == 0]
        if excess := int(old[:, STEPS].sum()) - steps_left * np.isin(oldest_id, old[-1:, ID]):
            removal.evict(self.store.kernel, storage, storage.n_steps - int(excess))

    def skip_rows(self, n: int) -> None:
        """Leaves row numbers unused, so that the keys of lost steps never name others."""
        self.store.storage.lanes.array[:, LANE_END] += n

    def highest_priority(self) -> float:
        return self.store.ensure_priorities().highest(self.store.kernel, self.store.storage)

    def prioritize_new_steps(self, highest: float) -> None:
        """Gives them the highest priority of all shards. With 0 it is this shard's own."""
        self.store.ensure_priorities().catch_up(self.store.kernel, self.store.storage, highest)
