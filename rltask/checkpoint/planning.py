"""Choosing a save's parts: which old ones stay, and which steps go into each new one.

Files are merged by leaving them out, so that their steps are written again with the new ones.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rltask.checkpoint.format import listing, manifest, tables
from rltask.checkpoint.format.listing import Listing
from rltask.checkpoint.format.parts import Entry
from rltask.store import Snapshot
from rltask.values.fields import Array


class NewPart(NamedTuple):
    epochs: list[int]
    runs: Array
    entry: Entry  # It is in the listing already, and its writer completes it.


class Plan:
    """Fills in the parts of a new listing. `may_stay` says whether an old file can serve it."""

    def __init__(
        self, snapshot: Snapshot, old: Listing, new: Listing, may_stay: Callable[[Entry], bool]
    ) -> None:
        self._snapshot, self._old, self._new, self._may_stay = snapshot, old, new, may_stay
        self._row_bytes = snapshot.columns.schema.row_bytes
        self._since = old.clock  # No step before this sequence number is to be written.
        fresh = tables.runs_by_epoch(snapshot, old.clock) if old.editions else ()
        self._grown = {epoch for epoch, _ in fresh if epoch in old.editions}
        self._stale = {epoch for epoch, _ in old.editions.items() - new.editions.items()}

    def new_parts(self) -> Iterator[NewPart]:
        new, snapshot = self._new, self._snapshot
        packed, unpacked = self._keep_packs()
        for epoch in new.editions.keys() - packed - set(unpacked):
            new.epochs[epoch] = self._keep_parts(epoch)
        packing = self._due_for_packs(unpacked)
        unsaved = dict(tables.runs_by_epoch(snapshot, self._since))
        for epoch in sorted(unsaved.keys() & new.epochs.keys()):
            start = _end_of(own := new.epochs[epoch])
            if len(runs := tables.clipped(unsaved[epoch], start, snapshot.clock)):
                own.append(_entry(runs, start))
                yield NewPart([epoch], runs, own[-1])
        sizes = np.cumsum([unsaved[epoch]["steps"].sum() for epoch in packing], dtype=np.int64)
        turns = sizes * self._row_bytes // (listing.MERGED_AT_ONCE * listing.SMALL)
        for _, group in itertools.groupby(zip(turns, packing, strict=True), lambda pair: pair[0]):
            epochs = [epoch for _, epoch in group]
            runs = tables.joined([unsaved[epoch] for epoch in epochs], tables.RUN)
            runs = runs.take(runs["seq"].argsort())
            new.packs.append(listing.serving(_entry(runs, 0) | {"n_epochs": len(epochs)}, epochs))
            yield NewPart(epochs, runs, new.packs[-1])

    def _leave_out(self, entries: list[Entry]) -> None:
        self._since = min([self._since, *(entry["first_stamp"] for entry in entries)])

    def _weight(self, entry: Entry) -> int:
        """Returns a part's size, or more if it would take long to compress it again."""
        return max(int(entry["size"]), entry["steps"] * self._row_bytes // 8)

    def _keep_packs(self) -> tuple[set[int], list[int]]:
        """Lists the packs that stay. Returns their epochs, and those that need another pack.

        An epoch that changes leaves its pack. A pack goes once three quarters have left.
        """
        packed, unpacked, changed = set[int](), [], self._stale | self._grown
        for pack in self._old.packs:
            before = listing.epochs_in(pack)
            left = changed.intersection(before)
            epochs = [epoch for epoch in before if epoch not in left]
            if 4 * len(epochs) >= pack["n_epochs"] and self._may_stay(pack):
                self._new.packs.append(listing.serving(pack, epochs) if left else pack)
                packed.update(epochs)
                self._leave_out([pack] * any(map(self._new.editions.__contains__, left)))
            else:
                unpacked += epochs
                self._leave_out([pack] * any(map(self._new.editions.__contains__, before)))
        return packed, unpacked

    def _keep_parts(self, epoch: int) -> list[Entry]:
        """Returns an epoch's leading parts that are good, and not due to be merged."""
        oldest = self._snapshot.oldest
        held = [e for e in self._old.epochs.get(epoch, ()) if manifest.clock_of(e) > oldest]
        kept = [] if epoch in self._stale else list(itertools.takewhile(self._may_stay, held))
        if len(kept) > 2 and self._old.clock != self._new.clock:
            del kept[listing.due([*map(self._weight, kept)], epoch in self._grown) :]
        self._leave_out(held[len(kept) :])
        return kept

    def _due_for_packs(self, unpacked: list[int]) -> list[int]:
        """Takes older small epochs and small packs out of the listing. Returns all to be packed."""
        new, small = self._new, []
        if len(new.epochs) >= listing.LOOSE_EPOCHS + listing.MERGED_AT_ONCE:
            table = self._snapshot.trajectories
            is_loose = np.isin(table.epoch, list(new.epochs))
            ids, at = np.unique(table.epoch[is_loose], return_inverse=True)
            sizes = np.bincount(at, table.steps[is_loose]) * self._row_bytes
            small = [
                epoch
                for epoch in ids[sizes < listing.SMALL].tolist()[: -listing.LOOSE_EPOCHS]
                if epoch not in self._grown
                and sum(entry["size"] for entry in new.epochs[epoch]) < listing.SMALL
            ]
        if len(small) >= listing.MERGED_AT_ONCE:
            start = listing.due([*map(self._weight, new.packs)])
            self._leave_out([*new.packs[start:], *(e for at in small for e in new.epochs.pop(at))])
            unpacked = [
                *unpacked,
                *small,
                *itertools.chain(*map(listing.epochs_in, new.packs[start:])),
            ]
            del new.packs[start:]
        return sorted(unpacked)


def _entry(runs: Array, start: int) -> Entry:
    stamps = start, int(tables.ends_of(runs[-1:])[0])
    return {"stamps": stamps, "first_stamp": int(runs["seq"][0]), "steps": int(runs["steps"].sum())}


def _end_of(own: list[Entry]) -> int:
    """Returns the sequence number up to which an epoch's parts have its steps."""
    return manifest.clock_of(own[-1]) if own else 0
