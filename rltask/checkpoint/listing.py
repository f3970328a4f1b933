"""Which parts a save names. Most of a long list lies in catalogs, which later saves leave alone."""

import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from rltask.checkpoint import manifest, parts
from rltask.checkpoint.files import File
from rltask.checkpoint.parts import Entry
from rltask.errors import CheckpointError
from rltask.store.layout import EPOCH, RUN_ID
from rltask.store.storage import Storage

CATALOG_EPOCHS = 64
CHECKED_FILES = 1024  # Of those in catalogs, by each save.

Epochs = dict[int, list[Entry]]  # Each epoch's parts.


class Catalog(NamedTuple):
    entry: Entry
    epochs: Epochs
    names: list[str]  # Its own, and its parts'.
    statuses: object  # Theirs, when it was written.


def _statuses(path: File, names: list[str]) -> object:
    """Returns what changes if one of the files is touched."""
    try:
        return list(map(path.status_of, names))
    except OSError:
        return object()


def epochs_of(path: File, contents: manifest.Manifest) -> list[Entry]:
    """Returns all of a manifest's epochs in order, with those in its catalogs."""
    epochs = list(contents["epochs"])
    for name, entry in {entry["file"]: entry for entry in contents.get("catalogs", ())}.items():
        epochs += parts.read_value(path.beside(name), entry, "catalog")
    return sorted(epochs, key=lambda epoch: epoch["id"])


def as_plain(epochs: Epochs) -> list[Entry]:
    return [{"id": epoch, "parts": own} for epoch, own in epochs.items()]


class Listing:
    """What is saved at a path. A store keeps that of its last save, to spare the next a read."""

    def __init__(self) -> None:
        self.loose: Epochs = {}  # Those that are in no catalog.
        self.values: dict[str, Entry | None] = {}
        self.catalogs: dict[str, Catalog] = {}  # By file, the one checked longest ago first.
        self._homes: dict[int, str] = {}
        self.retired: set[str] = set()  # The files of catalogs that have been dissolved.
        # As the save that made it left things:
        self.manifest, self.stamps = ("", b""), (0, 0)  # The manifest's path and its bytes.
        self.form: Hashable = None  # What all its parts have in common.
        self.folder_time: Hashable = None
        self.changed: set[int] | None = None

    @classmethod
    def read(cls, path: File, data: bytes | None, shard: int | None = None) -> "Listing":
        """Whatever else than a save is at the path gives nothing to reuse, and is replaced."""
        listing = cls()
        with contextlib.suppress(CheckpointError, LookupError, TypeError, ValueError):
            old = manifest.parse(path, data or b"")
            old = old if shard is None else old["shards"][shard]
            retired = {entry["file"] for entry in old.get("catalogs", ())}
            values = {name: old.get(name) for name in manifest.VALUE_FILES}
            loose = {epoch["id"]: epoch["parts"] for epoch in epochs_of(path, old)}
            for name in names_of(loose, values):
                path.beside(name)  # Raises if it makes no sense.
            listing.loose, listing.values, listing.retired = loose, values, retired
        return listing

    def loosen(self, storage: Storage, changed: set[int] | None, form: Hashable) -> Iterable[int]:
        """Dissolves the catalogs that may be out of date. Returns the epochs to look at."""
        arrivals, table = storage.arrivals, storage.table
        if self.changed is None or self.changed is not changed or form != self.form:
            self._dissolve(list(self.catalogs))
            return storage.epochs.ids
        runs = [arrivals.between(self.stamps[1], arrivals.clock)]
        runs += [arrivals.held()[:1]] * (arrivals.oldest != self.stamps[0])
        changed = self.changed.union(
            *(table.array[table.find_all(own[:, RUN_ID]), EPOCH].tolist() for own in runs)
        )
        self._dissolve({self._homes[epoch] for epoch in changed if epoch in self._homes})
        return changed | self.loose.keys()

    def check(self, path: File, present: set[str] | None) -> None:
        """Dissolves catalogs with a file that is not `present`, or that has been touched.

        To look at every file would take as long as the store is large, so in a large one they
        take turns.
        """
        if present is not None:
            lacking = [
                name
                for name, catalog in self.catalogs.items()
                if name not in present or not names_of(catalog.epochs, {}) <= present
            ]
            self._dissolve(lacking)
        left = CHECKED_FILES
        for name in list(self.catalogs):
            catalog = self.catalogs[name] = self.catalogs.pop(name)
            if _statuses(path, catalog.names) != catalog.statuses:
                self._dissolve([name])
            if (left := left - len(catalog.names)) <= 0:
                break

    def _dissolve(self, names: Iterable[str]) -> None:
        for name in names:
            for epoch, own in self.catalogs.pop(name).epochs.items():
                self.loose[epoch] = own
                del self._homes[epoch]
            self.retired.add(name)

    def seal(self, path: File, write: Callable[[Epochs], Entry]) -> None:
        """Moves loose epochs into new catalogs, but not the oldest or newest, which soon change."""
        ids, n = sorted(self.loose), CATALOG_EPOCHS
        for start in range(n, len(ids) - n - n // 8, n):
            epochs = {epoch: self.loose.pop(epoch) for epoch in ids[start : start + n]}
            entry = write(epochs)
            names = list(names_of(epochs, {"": entry}))
            self.catalogs[entry["file"]] = Catalog(entry, epochs, names, _statuses(path, names))
            self._homes.update(dict.fromkeys(epochs, str(entry["file"])))

    def all_names(self) -> set[str]:
        sealed = (names_of(catalog.epochs, {}) for catalog in self.catalogs.values())
        return names_of(self.loose, self.values).union(self.catalogs, *sealed)


def names_of(epochs: Epochs, values: dict[str, Entry | None]) -> set[str]:
    entries = [*(part for own in epochs.values() for part in own), *values.values()]
    return {entry["file"] for entry in entries if entry}
