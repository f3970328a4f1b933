"""Which files a save names. Most of a long list lies in catalogs, which later saves leave alone."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import parts, upgrade
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.format.parts import Entry
from rltask.episodes import stacks
from rltask.store import Snapshot

CATALOG_EPOCHS = 64

Epochs = dict[int, list[Entry]]  # Each epoch's parts.


class Catalog(NamedTuple):
    entry: Entry
    epochs: Epochs


@dataclasses.dataclass
class Listing:
    """The files of a save that a store has written or loaded, and what they hold of it."""

    epochs: Epochs = dataclasses.field(default_factory=dict)
    editions: dict[int, int] = dataclasses.field(default_factory=dict)  # Each epoch's, then.
    clock: int = 0  # They hold all of the steps before this sequence number.
    history: int = 0  # They hold so many frames before each cut.
    values: dict[str, Entry | None] = dataclasses.field(default_factory=dict)
    catalogs: list[Catalog] = dataclasses.field(default_factory=list)
    # Each file's `status_of`, from when it was last known to be sound.
    statuses: dict[str, Hashable] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Listing":
        return cls({}, dict(snapshot.epochs), snapshot.clock, stacks.history(snapshot.stack))

    def names(self) -> set[str]:
        entries = [entry for own in self.epochs.values() for entry in own]
        entries += filter(None, self.values.values())
        return {entry["file"] for entry in [*entries, *(own.entry for own in self.catalogs)]}

    def loose(self) -> Epochs:
        """Returns the epochs that are in no catalog."""
        listed = set[int]().union(*(catalog.epochs for catalog in self.catalogs))
        return {epoch: own for epoch, own in self.epochs.items() if epoch not in listed}

    def due_catalogs(self) -> Iterator[Epochs]:
        """Yields groups of loose epochs, but not the oldest or newest, which soon change."""
        ids, n = sorted(self.loose()), CATALOG_EPOCHS
        for start in range(n, len(ids) - n - n // 8, n):
            yield {epoch: self.epochs[epoch] for epoch in ids[start : start + n]}


def read_catalog(path: File, entry: Entry) -> list[Entry]:
    return upgrade.epochs(parts.read_value(path.beside(entry["file"]), entry, "catalog"))


def epochs_of(path: File, contents: Manifest) -> list[Entry]:
    """Returns all of a manifest's epochs in order, with those in its catalogs."""
    epochs = list(contents["epochs"])
    for entry in {entry["file"]: entry for entry in contents["catalogs"]}.values():
        epochs += read_catalog(path, entry)
    return sorted(epochs, key=lambda epoch: epoch["id"])


def as_plain(epochs: Epochs) -> list[Entry]:
    return [{"id": epoch, "parts": own} for epoch, own in epochs.items()]
