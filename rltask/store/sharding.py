"""What a store does as one shard of a larger one, whose head decides order, schema and evictions.

Nothing here takes the lock, since an actor has one thread.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltask.episodes.trajectory import Record
from rltask.kernel.layout import EPOCH, ID, LANE_END, LANE_ROWS, START, STEPS
from rltask.store import removal
from rltask.store.columns.schema import Schema
from rltask.store.store import Store
from rltask.store.writing import adding
from rltask.store.writing.pieces import Joiner, Piece
from rltask.values import checks
from rltask.values.fields import Array


class Sharding:
    """The schema and the priorities, which are those of all shards."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def completed(self, records: Sequence[Record]) -> list[Record]:
        """Returns the head's records as they are sent to a shard. Or it refuses their returns."""
        return [adding.completed(self.store.kernel, own, self.store.gamma) for own in records]

    def fit(self, schema: Schema) -> None:
        """Takes on the schema of all shards, or refuses it."""
        storage = self.store.storage
        storage.columns.check_fits(schema, storage.ranges())
        storage.columns = storage.columns.fitted(schema)

    def highest_priority(self) -> float:
        return self.store.ensure_priorities().highest(self.store.kernel, self.store.storage)

    def prioritize_new_steps(self, highest: float) -> None:
        """Gives them the highest priority of all shards. With 0 it is this shard's own."""
        self.store.ensure_priorities().catch_up(self.store.kernel, self.store.storage, highest)


class ShardWriter(Joiner):
    """Writes a shard's pieces. The head numbers them, in the order in which all shards got theirs.

    A piece that begins a trajectory gives it its number as an ID. Each other one is a join: its
    number, its trajectory's ID, and its first step's number in the episode.
    """

    def __init__(self, store: Store, saved: Mapping[str, Any]) -> None:
        super().__init__(store)
        joins = np.asarray(saved.get("joins", ()), np.int64)
        self._joins: list[list[int]] = joins.reshape(-1, 3).tolist()
        first_row = checks.integer("first_row", saved.get("first_row", 1), most=LANE_ROWS // 2)
        store.storage.lanes.first_row = first_row
        self._pruned = len(self._joins)  # How many there were when all were of held steps.

    def reserve(self, epoch: int, pieces: Sequence[Piece], schema: Schema | None) -> Schema | None:
        """Refuses what `write` would under a new schema or its own, and gets the memory for it.

        Returns a wider schema if the pieces need one. No step and no schema has changed.
        """
        storage = self.store.storage
        kept = storage.columns
        try:
            if schema:
                Sharding(self.store).fit(schema)
            agreed, storage.columns = storage.columns.schema, self.admitting(pieces)
            roomy = self.prepare(epoch, (piece for piece in pieces if piece.is_whole)).columns
            kept = roomy if roomy.schema is kept.schema else kept
            return None if roomy.schema is agreed else roomy.schema
        finally:
            storage.columns = kept

    def release(self) -> None:
        """Gives back the memory for a write that will not come."""
        storage = self.store.storage
        storage.columns = storage.columns.only(storage.ranges())

    def extend(self, epoch: int, piece: Piece, new_id: int) -> int:
        if (trajectory := super().extend(epoch, piece, new_id)) != new_id:
            self._joins.append([new_id, trajectory, piece.record.first_step])
        if len(self._joins) > 2 * self._pruned + self.store.storage.n_trajectories:
            self._held_joins()
        return trajectory

    def saved(self) -> dict[str, Any]:
        """Returns what a save of the store lacks, if anything, for the writer after a load."""
        joins, first_row = self._held_joins(), self.store.storage.lanes.first_row
        return {"joins": joins, "first_row": first_row} if len(joins) or first_row > 1 else {}

    def _held_joins(self) -> Array:
        """Returns int64[n, 3], and forgets those of steps that have left."""
        joins = np.array(self._joins, np.int64).reshape(-1, 3)
        joins = joins[np.isin(joins[:, 0], self.lines()[:, 0])]
        self._joins, self._pruned = joins.tolist(), len(joins)
        return joins

    def lines(self) -> Array:
        """Returns int64[n, 4]: each held piece's number, trajectory ID, epoch and steps."""
        entries = self.store.storage.table.held()
        joins = np.array(self._joins, np.int64).reshape(-1, 3)
        firsts = np.stack([entries[:, ID], entries[:, ID], entries[:, START]], 1)
        pieces = np.concatenate([firsts, joins[np.isin(joins[:, 1], entries[:, ID])]])
        numbers, ids, starts = pieces[np.lexsort(pieces.T[:2])].T
        own = entries[entries[:, ID].searchsorted(ids)]
        is_last = np.diff(ids, append=-1) != 0
        stops = np.where(is_last, own[:, START] + own[:, STEPS], np.roll(starts, -1))
        steps = stops - np.maximum(starts, own[:, START])
        lines = np.stack([numbers, ids, own[:, EPOCH], steps], 1)
        return np.asarray(lines[(steps > 0) | (own[:, STEPS] == 0)])

    def trim(self, epochs: Sequence[int], max_steps: int) -> None:
        """Removes some epochs, and then all but the newest so many steps."""
        storage = self.store.storage
        removal.drop(storage, storage.epochs.choose(epochs))
        removal.evict(self.store.kernel, storage, max_steps)

    @property
    def rows_used(self) -> int:
        """The most row numbers that any lane has used up."""
        return int((self.store.storage.lanes.array[:, LANE_END] % LANE_ROWS).max())

    def skip_rows(self, n: int) -> None:
        """Leaves the first n row numbers of every lane unused, also of the lanes yet to be made.

        So the keys of lost steps never name others.
        """
        lanes = self.store.storage.lanes
        lanes.first_row = max(n, self.rows_used)
        lanes.array[:, LANE_END] = np.arange(len(lanes.array)) * LANE_ROWS + lanes.first_row
