"""A store's whole episodes at one moment, and new stores that hold copies of them."""

import copy
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from rltask import kernel
from rltask.episodes import stacks, trajectory
from rltask.episodes.trajectory import Trajectory
from rltask.store import reading
from rltask.store.snapshots import Runs, Snapshot, TrajectoryTable
from rltask.store.store import Store
from rltask.store.tables.priorities import Priorities
from rltask.values import fields, generators, joining
from rltask.values.fields import Array


class WholeEpisodes:
    """Each episode that has a step, with its pieces joined: by epoch, then in the order added.

    Where a piece is missing, the steps after it count as another episode, of the same id.
    """

    def __init__(self, store: Store) -> None:
        with store.entered():
            # While these trajectories live, `annotate` leaves the snapshot's columns alone.
            self.trajectories, self.snapshot = store.storage.trajectories(None), store.snapshot()
            self._limits = store.n_replay_epochs, store.max_replay_steps
            self._generator, self._metadata = store.generator, store.metadata
            self._priorities = store.priorities and store.priorities.saved()
        table = self.snapshot.trajectories
        order = np.lexsort((table.id, table.start, table.episode))
        ids, starts, steps = table.episode[order], table.start[order], table.steps[order]
        is_first = (np.diff(ids, prepend=-1) != 0) | (starts != np.roll(starts + steps, 1))
        firsts = np.flatnonzero(is_first)
        shown = np.lexsort((table.id[order[firsts]], table.epoch[order[firsts]]))
        shown = shown[np.add.reduceat(steps, firsts)[shown] > 0]
        self._counts = np.diff(firsts, append=len(order))[shown]  # Of each episode's pieces, ...
        self._pieces = order[fields.expand(firsts[shown], self._counts)]  # ... and their entries.
        self.ids: Array = ids[firsts[shown]]

    def _each(self) -> Iterator[list[int]]:
        pieces = iter(self._pieces.tolist())
        return (list(itertools.islice(pieces, count)) for count in self._counts.tolist())

    def __iter__(self) -> Iterator[Trajectory]:
        snapshot = self.snapshot
        columns, entries, gamma = snapshot.columns, snapshot.entries, snapshot.gamma
        for pieces in self._each():
            own = [reading.whole_record(columns, entries[i].tolist(), gamma, None) for i in pieces]
            whole, last = own[0], own[-1]
            if len(own) > 1:
                held = {
                    name: joining.concatenated(
                        name, [*(r.fields[name].rows(0, r.steps) for r in own[:-1]), final]
                    )
                    for name, final in last.fields.items()
                }
                held["returns"] = reading.returns_of(kernel.select(), held, gamma)
                steps = sum(record.steps for record in own)
                whole = whole._replace(fields=held, steps=steps, ending=last.ending)
            yield trajectory.from_record(whole)

    def chosen(self, is_kept: Array) -> Store:
        """Returns a new store of some episodes, on the same rows. Shape: bool[episodes]."""
        whole, at = self.snapshot, np.sort(self._pieces[is_kept.repeat(self._counts)])
        table = TrajectoryTable(*(column[at] for column in whole.trajectories))
        is_own = np.isin(whole.runs.id, table.id)
        runs = Runs(*(column[is_own] for column in whole.runs))
        epochs = {epoch: whole.epochs[epoch] for epoch in np.unique(table.epoch).tolist()}
        return self._store_of(_copied(whole._replace(trajectories=table, runs=runs, epochs=epochs)))

    def relabelled(self, rewards: Iterable[Array] | None, gamma: float) -> Store:
        """Returns a copy with new returns, and perhaps new rewards: float32[T] for each episode."""
        snapshot = _copied(self.snapshot._replace(gamma=gamma))
        table = snapshot.trajectories
        spans = snapshot.columns.schema.spans
        ranges = snapshot.ranges()
        if not len(ranges):
            return self._store_of(snapshot)
        rows = snapshot.columns.places_of(ranges)
        own, *gaps = (rows.whole(spans[name][0]) for name in reading.SUMMED if name in spans)
        skipped = ranges[:, 1] - np.diff(ranges)[:, 0].cumsum()  # Before each range.
        firsts = (table.row - skipped[ranges[:, 0].searchsorted(table.row, "right") - 1]).tolist()
        steps, leads = table.steps.tolist(), (table.row - table.floor).tolist()
        for new, pieces in zip(() if rewards is None else rewards, self._each(), strict=False):
            done = 0
            for i in pieces:  # A stack may read the rows before a piece's first.
                lead = min(leads[i], done, stacks.history(snapshot.stack))
                own[firsts[i] - lead : firsts[i] + steps[i]] = new[done - lead : done + steps[i]]
                done += steps[i]
        returns, discount = np.zeros_like(own), kernel.select().discount
        for at in (slice(first, first + n) for first, n in zip(firsts, steps, strict=True)):
            discount(own[at], returns[at], gamma, *(column[at] for column in gaps))
        rows.write(spans["returns"][0], fields.as_float32("returns", returns))
        rows.write(spans["rewards"][0], own)
        table = table._replace(is_lazy=np.zeros_like(table.is_lazy))
        return self._store_of(snapshot._replace(trajectories=table))

    def _store_of(self, snapshot: Snapshot) -> Store:
        """Returns a store of these steps, with all else of the old one but its task and writers."""
        generator = generators.copied(self._generator)
        snapshot = snapshot._replace(kept=snapshot.kept.intersection(snapshot.epochs))
        store = Store(snapshot.gamma, snapshot.stack, *self._limits, generator, snapshot)
        store.metadata = copy.deepcopy(self._metadata)
        store.priorities = self._priorities and Priorities(self._priorities)
        return store


def _copied(snapshot: Snapshot) -> Snapshot:
    """Returns it with columns of its own, which have just the rows that it needs."""
    return snapshot._replace(columns=snapshot.columns.copied(snapshot.ranges()))
