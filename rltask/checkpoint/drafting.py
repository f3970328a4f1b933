"""The first half of a save: writing the files that a manifest is then to name."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from rltask.checkpoint import threads
from rltask.checkpoint.capture import Capture
from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import listing, part_writing, parts, patches, tables
from rltask.checkpoint.format.listing import Listing
from rltask.checkpoint.format.manifest import PATCHED, Manifest
from rltask.checkpoint.format.parts import Entry
from rltask.checkpoint.planning import Plan
from rltask.errors import CheckpointError, InvalidFile
from rltask.store import NO_RANGES, Frozen, Mark, shared, united
from rltask.values.fields import Array

_THREADS, THREADED_FROM = 4, 4 << 20  # So that one file is written while others are synced.
PATCHED_FROM = 32 << 10  # Fewer bytes of priorities or annotations are written whole.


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
        new, capture, values = self.listing, self._capture, dict[str, Any].fromkeys(PATCHED)
        for name, frozen in capture.frozen.items():  # First, since they slow the store's updates.
            new.values[name], new.marks[name] = self._write_patch(name, frozen), frozen.mark
            values[name] = frozen.description | {"files": new.values[name]}
            frozen.release()
        self._write_parts()
        for name, encoded in capture.values.items():
            values[name] = encoded and self._write_value(name, encoded)
            new.values[name] = listing.files_of(values, name)
        self._path.sync_folder()
        new.statuses |= {name: self._path.status_of(name) for name in self.written}
        return {
            **capture.contents,
            **values,
            "history": new.history,
            "amendments": tables.amendments(capture.snapshot.trajectories, new.history),
            "epochs": listing.as_plain(new.epochs),
            "packs": new.packs,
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

    def _write_parts(self) -> None:
        snapshot, new = self._capture.snapshot, self.listing
        form = part_writing.layout_of(snapshot.columns), self._compression, new.history

        def may_stay(entry: Entry) -> bool:
            is_fit = (entry["layout"], entry["compression"], self._old.history) == form
            return is_fit and self._is_sound(entry)

        about = {name: self._capture.contents[name] for name in ("settings", "schema")}
        jobs, steps = [], 0
        for epochs, runs, entry in Plan(snapshot, self._old, new, may_stay).new_parts():
            entry["compression"], steps = self._compression, steps + entry["steps"]
            chunks = part_writing.epoch_chunks(
                *(self._path.name, snapshot.columns, tables.pieces_of(snapshot, runs)),
                *(runs, entry, {"epoch": epochs[0], **about}),
            )
            label = f"epoch{epochs[0]}" + f"to{epochs[-1]}" * ("epochs" in entry)
            jobs.append(self._job(label, chunks, entry))
        is_large = steps * snapshot.columns.schema.row_bytes >= THREADED_FROM
        threads.share(jobs, _THREADS if is_large else 1)

    def _write_value(self, name: str, encoded: Any) -> Entry:
        entry: Entry = {}
        chunks = list(parts.measured(parts.value_chunks(self._path.name, name, encoded), entry))
        for old in self._old.values.get(name, ()):
            if old["checksum"] == entry["checksum"] and self._is_sound(old):
                return old
        self._job(name, chunks, entry)()
        return entry

    def _write_patch(self, name: str, frozen: Frozen) -> list[Entry]:
        """Returns all the files that the priorities or the annotations then have."""
        columns, since = range(len(frozen.examples)), self._old.marks.get(name)
        if since and (found := self._patched(self._old.values[name], frozen, since)):
            files, changed = found
        else:
            files, since = [], None
            changed = [
                NO_RANGES if len(frozen.blank(at, None)) else frozen.held(at) for at in columns
            ]
        groups = itertools.chain.from_iterable(
            patches.groups_of(frozen, at, changed[at], frozen.blank(at, since)) for at in columns
        )
        if first := list(itertools.islice(groups, 1)):
            entry: Entry = {"compression": self._compression}
            chunks = patches.chunks(self._path.name, itertools.chain(first, groups), entry)
            self._job(name, chunks, entry)()
            return [*files, entry]
        return files

    def _patched(
        self, files: list[Entry], frozen: Frozen, since: Mark
    ) -> tuple[list[Entry], list[Array]] | None:
        """Returns the old patches that stay, and the ranges for a new one, or None to start anew.

        That is due once the patches would have twice the bytes that the values do.
        """
        changed = frozen.changed(since)
        if changed is None or not all(
            entry["compression"] == self._compression and self._is_sound(entry) for entry in files
        ):
            return None
        held = [frozen.held(at) for at in range(len(changed))]
        whole, new = patches.size_of(frozen, held), patches.size_of(frozen, changed)
        if not new and not any(len(frozen.blank(at, since)) for at in range(len(changed))):
            return files, changed
        if whole < PATCHED_FROM or new + sum(entry["bytes"] for entry in files) > 2 * whole:
            return None
        start, found = listing.due([entry["bytes"] for entry in files]), [[own] for own in changed]
        with contextlib.suppress(InvalidFile):
            for entry in files[start:]:
                path = self._path.beside(entry["file"])
                patches.read(
                    path, entry, frozen.examples, lambda at, own, _: found[at].append(own.copy())
                )
            merged = (united(*own) for own in found)
            return files[:start], list(map(shared, held, merged))
        return None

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
        """Says whether no file has a name, nor a killed save's temporary one, which may be kept."""
        file = self._path.beside(name)
        return not (name in self._taken or file.exists() or file.temporary.exists())
