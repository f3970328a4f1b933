"""Saving: write what is new, commit by replacing the manifest, then delete what is old."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

from rltask.checkpoint import files, manifest, metadata, parts, pickles, tables
from rltask.checkpoint.listing import Epochs, Listing, as_plain, names_of
from rltask.checkpoint.parts import Entry
from rltask.errors import CheckpointError, InvalidFile
from rltask.store import annotations
from rltask.store.engine import Engine
from rltask.store.epochs import Epoch
from rltask.store.storage import Storage

TaskState = Callable[[], dict[str, Any]]  # Called under the lock, so that it matches the steps.

_LOCK_SECONDS = 600


def save(engine: Engine, path: files.StrPath, task: TaskState | None = None) -> None:
    """Saves a store, and beside it a task's plain values. If this raises, the last save stands."""
    target = files.resolve(path)
    try:
        files.make_folder(target.parent)
        refusal = f"Another save in {target.parent} has taken {_LOCK_SECONDS} s. Try again later."
        with files.locked(target.parent, _LOCK_SECONDS, refusal):
            _Save(target, engine).run(task)
    except CheckpointError:
        raise
    except OSError as error:
        reason = f"Cannot save {target}: {error.strerror or error}. Fix that and save again."
        raise CheckpointError(*filter(None, [error.errno, reason])) from error


class _Save:
    def __init__(self, path: Path, engine: Engine) -> None:
        if _begins_with(path, pickles.PART_START):
            raise InvalidFile(f"{path} is part of another saved task. Save under another name.")
        self._path, self._engine = path, engine
        stem, suffix = re.escape(path.stem), re.escape(path.suffix)
        self._pattern = re.compile(
            rf"{stem}_((epoch|catalog)\d+|metadata|priorities|annotations)(\.\d+)?{suffix}"
        )
        with engine.lock:  # It is given back only by a save that ends well.
            last, engine.storage.last_save = engine.storage.last_save, None
        self._listing: Listing = last if last and last.is_at(path) else Listing.read(path)
        self._present = None if self._listing.is_alone_in_folder() else set(os.listdir(path.parent))
        self._old_names: set[str] = set()  # Those that this save may stop naming.
        self._written: list[Path] = []

    def run(self, task: TaskState | None) -> None:
        engine, listing = self._engine, self._listing
        with engine.lock:  # Steps never change, so the writing below needs no lock.
            storage = engine.storage
            values = {
                "metadata": metadata.encode(engine.metadata) if engine.metadata else None,
                "priorities": engine.priorities
                and metadata.encode(tuple(engine.priorities.saved())),
                "annotations": metadata.encode(annotations.saved(storage)),
            }
            tape, work = storage.tape, self._plan(storage)
            contents = {
                "settings": {
                    "gamma": storage.gamma,
                    "n_replay_epochs": engine.n_replay_epochs,
                    "max_replay_steps": engine.max_replay_steps,
                    "stack": storage.stack and dataclasses.asdict(storage.stack),
                },
                "generator": engine.generator.bit_generator.state,
                "lanes": storage.lanes.ends,
                "next_id": storage.next_id,
                "stamps": listing.stamps,
                "amendments": tables.amendments(storage),
                "schema": manifest.schema_to_plain(tape.schema),
                "task": task and task(),
            }
        data = None
        try:
            for epoch, known, (pieces, runs), stamps in work:
                entry: Entry = {"stamps": stamps}
                chunks = parts.epoch_chunks(self._path.name, epoch, tape, pieces, runs, entry)
                known.add(parts.fingerprint(self._write(f"epoch{epoch}", chunks, entry), entry))
                listing.loose[epoch].append(entry)
            listing.values = {
                n: value and self._save_value(n, value) for n, value in values.items()
            }
            names = names_of(listing.loose, listing.values)
            listing.seal(self._save_catalog)
            catalogs = [catalog.entry for catalog in listing.catalogs.values()]
            contents |= {"epochs": as_plain(listing.loose), "catalogs": catalogs}
            data = manifest.dumps(contents | listing.values)
            files.sync_folder(self._path.parent)
            files.publish(self._path, [data])
        except BaseException:
            self._undo(data)
            raise
        files.sync_folder(self._path.parent)
        if self._delete_unnamed(names):
            listing.manifest, listing.retired = data, set()
            listing.folder_time = os.stat(self._path.parent).st_mtime_ns
            storage.last_save = listing

    def _plan(self, storage: Storage) -> list[tuple[int, set[Hashable], Any, tuple[int, int]]]:
        """Leaves in the listing the parts to keep, and returns what is new in each epoch."""
        listing, epochs = self._listing, storage.epochs
        oldest, layout = storage.arrivals.oldest, parts.layout_of(storage.tape)
        listing.check(self._present)
        ids = sorted(epoch for epoch in listing.loosen(storage, layout) if epoch in epochs)
        self._old_names = names_of(listing.loose, listing.values) | listing.retired
        old, listing.loose, work = listing.loose, {}, []
        for epoch in map(epochs.__getitem__, ids):
            kept = self._reusable(epoch, old.get(epoch.id, []), oldest, layout)
            listing.loose[epoch.id] = kept
            start, stop = kept[-1]["stamps"][1] if kept else 0, epoch.last_stamp + 1
            if start < stop:
                new = tables.new_pieces(storage, epoch, start)
                work.append((epoch.id, epoch.saved, new, (start, stop)))
        listing.layout, listing.stamps = layout, (oldest, storage.arrivals.clock)
        listing.changed = epochs.changed = set()
        return work

    def _is_good(self, epoch: Epoch, entry: Entry, layout: str) -> bool:
        """Says whether this store wrote or loaded a part, and nothing has touched it."""
        if entry.get("layout") != layout:
            return False
        if not self._pattern.fullmatch(entry["file"]):  # The manifest is a renamed copy.
            return False
        try:
            return parts.fingerprint(f"{self._path.parent}/{entry['file']}", entry) in epoch.saved
        except OSError:
            return False

    def _reusable(self, epoch: Epoch, old: list[Entry], oldest: int, layout: str) -> list[Entry]:
        """Returns the leading parts that are good, less those whose steps have all been evicted."""
        good = itertools.takewhile(lambda entry: self._is_good(epoch, entry, layout), old)
        kept = [entry for entry in good if entry["stamps"][1] > oldest]
        # Another store that was loaded from the same save may have evicted more than this one.
        return kept if kept and kept[0]["stamps"][0] <= oldest else []

    def _save_catalog(self, epochs: Epochs) -> Entry:
        entry: Entry = {}
        chunks = parts.value_chunks(self._path.name, "catalog", as_plain(epochs))
        self._write(f"catalog{min(epochs)}", chunks, entry)
        return entry

    def _save_value(self, name: str, encoded: Any) -> Entry:
        entry: Entry = {}
        chunks = list(parts.measured(parts.value_chunks(self._path.name, name, encoded), entry))
        old = self._listing.values.get(name)
        if old and old["checksum"] == entry["checksum"] and self._pattern.fullmatch(old["file"]):
            with contextlib.suppress(CheckpointError):
                parts.read_value(self._path.with_name(old["file"]), old, name)
                return old
        self._write(name, chunks, entry)
        return entry

    def _write(self, label: str, chunks: Iterable[Any], entry: Entry) -> Path:
        stem, suffix = f"{self._path.stem}_{label}", self._path.suffix
        names = (f"{stem}.{n}{suffix}" if n else stem + suffix for n in itertools.count())
        entry["file"] = next(filter(self._is_free, names))
        path = self._path.with_name(entry["file"])
        self._written.append(path)
        files.publish(path, parts.measured(chunks, entry), files.temporary_for(self._path))
        return path

    def _is_free(self, name: str) -> bool:
        is_named = name in self._old_names or name in self._listing.catalogs
        return not is_named and not os.path.lexists(self._path.with_name(name))

    def _undo(self, data: bytes | None) -> None:
        """Gives back the space that a failed save took, unless it failed only after its commit."""
        with contextlib.suppress(OSError):
            if data is None or not self._path.is_file() or self._path.read_bytes() != data:
                for path in self._written:
                    path.unlink(missing_ok=True)

    def _delete_unnamed(self, names: set[str]) -> bool:
        """Deletes our parts that are no longer named, also any that a killed save left.

        Returns whether it could. If not, the save is done all the same, and the next tries again.
        """
        signature, is_tidy = parts.signature(self._path.name), True
        others = self._present - self._listing.all_names() if self._present else set()
        for name in filter(self._pattern.fullmatch, self._old_names - names | others):
            path = self._path.with_name(name)
            if name in self._old_names or _begins_with(path, signature):
                try:
                    path.unlink(missing_ok=True)
                except OSError:
                    is_tidy = False
        return is_tidy


def _begins_with(path: Path, start: bytes) -> bool:
    try:
        with files.reading(path) as file:
            return file.read(len(start)) == start
    except OSError:
        return False
