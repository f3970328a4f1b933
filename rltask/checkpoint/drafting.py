"""The first half of a save: writing the files that a manifest is then to name."""

import itertools
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from rltask.checkpoint import threads
from rltask.checkpoint.capture import Capture
from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import manifest, part_writing, parts, tables
from rltask.checkpoint.format.listing import Catalog, Listing, as_plain
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.format.parts import Entry
from rltask.errors import CheckpointError

_THREADS, THREADED_FROM = 4, 4 << 20  # So that one file is written while others are synced.


class Draft:
    """The new files of one save. It overwrites and deletes nothing, so the last save stands.

    Args:
        old: The files that it may name again, where they are still sound.
        shard: Which one this is, if any. Its files' names then have `number`.
    """

    def __init__(
        self,
        path: File,
        capture: Capture,
        old: Listing,
        compression: str | None,
        shard: int | None = None,
        number: int = 0,
    ) -> None:
        self._path, self._capture, self._old, self._compression = path, capture, old, compression
        self._shard, self._number = shard, number
        self._pattern, self._taken = parts.pattern_for(path.name), old.names()
        self.listing = Listing.of(capture.snapshot)
        self.written: list[str] = []

    def write(self) -> Manifest:
        """Returns what the manifest is to say of the store."""
        listing, capture = self.listing, self._capture
        self._write_parts(self._keep_parts())
        listing.values = {
            name: v and self._write_value(name, v) for name, v in capture.values.items()
        }
        listing.catalogs = [
            catalog
            for catalog in self._old.catalogs
            if catalog.epochs.items() <= listing.epochs.items() and self._is_sound(catalog.entry)
        ]
        for epochs in listing.due_catalogs():
            chunks = parts.value_chunks(self._path.name, "catalog", as_plain(epochs))
            self._job(f"catalog{min(epochs)}", chunks, entry := dict[str, Any]())()
            listing.catalogs.append(Catalog(entry, epochs))
        self._path.sync_folder()
        listing.statuses |= {name: self._path.status_of(name) for name in self.written}
        return {
            **capture.contents,
            **listing.values,
            "amendments": tables.amendments(capture.snapshot.trajectories),
            "epochs": as_plain(listing.loose()),
            "catalogs": [catalog.entry for catalog in listing.catalogs],
        }

    def _is_sound(self, entry: Entry) -> bool:
        """Says whether an old file is as it was saved. If it was touched, that takes a read."""
        # The manifest may be a renamed copy, which names another's files.
        if not self._pattern.fullmatch(name := entry["file"]):
            return False
        try:
            if (status := self._path.status_of(name)) != self._old.statuses.get(name):
                parts.check(self._path.beside(name), entry)
        except (FileNotFoundError, CheckpointError):
            return False
        self.listing.statuses[name] = status
        return True

    def _keep_parts(self) -> int:
        """Lists each epoch's good leading parts. Returns a sequence number before the rest."""
        old, new, snapshot = self._old, self.listing, self._capture.snapshot
        form = part_writing.layout_of(snapshot.columns), self._compression, new.history
        oldest, since = snapshot.oldest, old.clock
        for epoch, edition in new.editions.items():
            kept = new.epochs[epoch] = []
            for entry in old.epochs.get(epoch, ()):
                if manifest.clock_of(entry) <= oldest:  # All of its steps have been evicted.
                    continue
                is_fit = (entry["layout"], entry["compression"], old.history) == form
                if not (is_fit and old.editions[epoch] == edition and self._is_sound(entry)):
                    since = min(since, _end_of(kept))
                    break
                kept.append(entry)
        return since

    def _write_parts(self, since: int) -> None:
        snapshot, epochs = self._capture.snapshot, self.listing.epochs
        about = {name: self._capture.contents[name] for name in ("settings", "schema")}
        jobs, steps = [], 0
        for epoch, runs in tables.runs_by_epoch(snapshot, since):
            start = _end_of(epochs[epoch])
            if not len(runs := tables.clipped(runs, start, snapshot.clock)):
                continue
            pieces, stop = tables.pieces_of(snapshot, runs), int(tables.ends_of(runs[-1:])[0])
            entry: Entry = {"stamps": (start, stop), "compression": self._compression}
            chunks = part_writing.epoch_chunks(
                self._path.name, snapshot.columns, pieces, runs, entry, {"epoch": epoch, **about}
            )
            jobs.append(self._job(f"epoch{epoch}", chunks, entry))
            epochs[epoch].append(entry)
            steps += int(pieces["steps"].sum())
        is_large = steps * snapshot.columns.schema.row_bytes >= THREADED_FROM
        threads.share(jobs, _THREADS if is_large else 1)

    def _write_value(self, name: str, encoded: Any) -> Entry:
        entry: Entry = {}
        chunks = list(parts.measured(parts.value_chunks(self._path.name, name, encoded), entry))
        old = self._old.values.get(name)
        if old and old["checksum"] == entry["checksum"] and self._is_sound(old):
            return old
        self._job(name, chunks, entry)()
        return entry

    def _job(self, label: str, chunks: Iterable[Any], entry: Entry) -> Callable[[], None]:
        """Names a file, and returns an action that writes it and completes its entry."""
        owner = self._path.name
        if self._shard is not None:
            entry["file"] = parts.name_for(owner, f"shard{self._shard}_{label}", self._number)
        elif self._path.has_locks:
            names = (parts.name_for(owner, label, n) for n in itertools.count())
            entry["file"] = next(filter(self._is_free, names))
        else:  # No lock keeps others from choosing a name at the same time.
            entry["file"] = parts.name_for(owner, label, secrets.randbits(60))
        self.written.append(entry["file"])
        return lambda: self._path.beside(entry["file"]).publish(parts.measured(chunks, entry))

    def _is_free(self, name: str) -> bool:
        """What a killed save left under a temporary name may yet have to be set aside."""
        file = self._path.beside(name)
        return not (name in self._taken or file.exists() or file.temporary.exists())


def _end_of(own: list[Entry]) -> int:
    """Returns the sequence number up to which an epoch's parts have its steps."""
    return manifest.clock_of(own[-1]) if own else 0
