"""Which parts a save names. Most of a long list lies in catalogs, which later saves leave alone."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from rltask.checkpoint import files, manifest, parts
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
    paths: list[str]  # Its own, and its parts'.
    statuses: object  # Theirs, when it was written.


def _statuses(paths: list[str]) -> object:
    """Returns what changes if one of the files is touched."""
    try:
        return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, paths)]
    except OSError:
        return object()


def epochs_of(path: Path, contents: manifest.Manifest) -> list[Entry]:
    """Returns all of a manifest's epochs in order, with those in its catalogs."""
    epochs = list(contents["epochs"])
    for entry in contents.get("catalogs", ()):
        epochs += parts.read_value(path.with_name(entry["file"]), entry, "catalog")
    return sorted(epochs, key=lambda epoch: epoch["id"])


def as_plain(epochs: Epochs) -> list[Entry]:
    return [{"id": epoch, "parts": own} for epoch, own in epochs.items()]


class Listing:
    """What is saved at a path. A store keeps that of its last save, to spare the next a read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.loose: Epochs = {}  # Those that are in no catalog.
        self.values: dict[str, Entry | None] = {}
        self.catalogs: dict[str, Catalog] = {}  # By file, the one checked longest ago first.
        self._homes: dict[int, str] = {}
        self.retired: set[str] = set()  # The files of catalogs that have been dissolved.
        # As the save that made it left things:
        self.manifest, self.layout, self.stamps = b"", "", (0, 0)
        self.folder_time: int | None = None
        self.changed: set[int] | None = None

    @classmethod
    def read(cls, path: Path) -> "Listing":
        """Whatever else than a save is at the path gives nothing to reuse, and is replaced."""
        listing = cls(path)
        with contextlib.suppress(CheckpointError, LookupError, TypeError, ValueError):
            old = manifest.read(path)
            retired = {entry["file"] for entry in old.get("catalogs", ())}
            values = {name: old.get(name) for name in manifest.VALUE_FILES}
            loose = {epoch["id"]: epoch["parts"] for epoch in epochs_of(path, old)}
            names_of(loose, values)  # Raises if they make no sense.
            listing.loose, listing.values, listing.retired = loose, values, retired
        return listing

    def is_at(self, path: Path) -> bool:
        """Says whether the manifest that it describes is still the one there."""
        with contextlib.suppress(OSError), files.reading(path) as file:
            return path == self.path and file.read(len(self.manifest) + 1) == self.manifest
        return False

    def is_alone_in_folder(self) -> bool:
        """Says whether no file has come or gone since."""
        return os.stat(self.path.parent).st_mtime_ns == self.folder_time

    def loosen(self, storage: Storage, layout: str) -> Iterable[int]:
        """Dissolves the catalogs that may be out of date. Returns the epochs to look at."""
        arrivals, table = storage.arrivals, storage.table
        if (
            self.changed is None
            or self.changed is not storage.epochs.changed
            or layout != self.layout
        ):
            self._dissolve(list(self.catalogs))
            return storage.epochs.ids
        runs = [arrivals.between(self.stamps[1], arrivals.clock)]
        runs += [arrivals.held()[:1]] * (arrivals.oldest != self.stamps[0])
        changed = self.changed.union(
            *(table.array[table.find_all(own[:, RUN_ID]), EPOCH].tolist() for own in runs)
        )
        self._dissolve({self._homes[epoch] for epoch in changed if epoch in self._homes})
        return changed | self.loose.keys()

    def check(self, present: set[str] | None) -> None:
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
            if _statuses(catalog.paths) != catalog.statuses:
                self._dissolve([name])
            if (left := left - len(catalog.paths)) <= 0:
                break

    def _dissolve(self, names: Iterable[str]) -> None:
        for name in names:
            for epoch, own in self.catalogs.pop(name).epochs.items():
                self.loose[epoch] = own
                del self._homes[epoch]
            self.retired.add(name)

    def seal(self, write: Callable[[Epochs], Entry]) -> None:
        """Moves loose epochs into new catalogs, but not the oldest or newest, which soon change."""
        ids, n = sorted(self.loose), CATALOG_EPOCHS
        for start in range(n, len(ids) - n - n // 8, n):
            epochs = {epoch: self.loose.pop(epoch) for epoch in ids[start : start + n]}
            entry = write(epochs)
            paths = [f"{self.path.parent}/{name}" for name in names_of(epochs, {"": entry})]
            self.catalogs[entry["file"]] = Catalog(entry, epochs, paths, _statuses(paths))
            self._homes.update(dict.fromkeys(epochs, str(entry["file"])))

    def all_names(self) -> set[str]:
        sealed = (names_of(catalog.epochs, {}) for catalog in self.catalogs.values())
        return names_of(self.loose, self.values).union(self.catalogs, *sealed)


def names_of(epochs: Epochs, values: dict[str, Entry | None]) -> set[str]:
    entries = [*(part for own in epochs.values() for part in own), *values.values()]
    return {entry["file"] for entry in entries if entry}
