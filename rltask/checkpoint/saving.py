"""Saving: write what is new, commit by replacing the manifest, then delete what is old."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rltask.checkpoint import files, manifest, metadata, parts, pickles, tables
from rltask.checkpoint.parts import Entry
from rltask.errors import CheckpointError, InvalidFile
from rltask.store import annotations
from rltask.store.engine import Engine
from rltask.store.epochs import Epoch

TaskState = Callable[[], dict[str, Any]]  # Called under the lock, so that it matches the steps.

_LOCK_SECONDS = 600


def save(engine: Engine, path: files.StrPath, task: TaskState | None = None) -> None:
    """Saves a store, and beside it a task's plain values. If this raises, the last save stands."""
    target = files.resolve(path)
    try:
        files.make_folder(target.parent)
        refusal = f"Another save in {target.parent} has taken {_LOCK_SECONDS} s. Try again later."
        with files.locked(target.parent, _LOCK_SECONDS, refusal):
            _Save(target).run(engine, task)
    except CheckpointError:
        raise
    except OSError as error:
        reason = f"Cannot save {target}: {error.strerror or error}. Fix that and save again."
        raise CheckpointError(*filter(None, [error.errno, reason])) from error


class _Save:
    def __init__(self, path: Path) -> None:
        if _begins_with(path, pickles.PART_START):
            raise InvalidFile(f"{path} is part of another saved task. Save under another name.")
        self._path = path
        stem, suffix = re.escape(path.stem), re.escape(path.suffix)
        self._pattern = re.compile(
            rf"{stem}_(epoch\d+|metadata|priorities|annotations)(\.\d+)?{suffix}"
        )
        self._old_parts: dict[int, list[Entry]] = {}
        self._old_values: dict[str, Entry | None] = {}
        self._old_names: set[str] = set()
        # Whatever else is at the path gives nothing to reuse, and is replaced.
        with contextlib.suppress(CheckpointError, LookupError, TypeError):
            old = manifest.read(path)
            self._old_names = {entry["file"] for entry in manifest.file_entries(old)}
            self._old_parts = {epoch["id"]: epoch["parts"] for epoch in old["epochs"]}
            self._old_values = {name: old.get(name) for name in manifest.VALUE_FILES}
        self._present = os.listdir(path.parent)
        self._taken = self._old_names.union(self._present)
        self._written: list[Path] = []

    def run(self, engine: Engine, task: TaskState | None) -> None:
        with engine.lock:  # Steps never change, so the writing below needs no lock.
            storage = engine.storage
            values = {
                "metadata": metadata.encode(engine.metadata) if engine.metadata else None,
                "priorities": engine.priorities
                and metadata.encode(tuple(engine.priorities.saved())),
                "annotations": metadata.encode(annotations.saved(storage)),
            }
            tape, oldest, work = storage.tape, storage.arrivals.oldest, []
            layout = parts.layout_of(tape)
            for epoch in storage.epochs.choose(()):
                kept = self._reusable(epoch, oldest, layout)
                start, stop = kept[-1]["stamps"][1] if kept else 0, epoch.last_stamp + 1
                new = tables.new_pieces(storage, epoch, start) if start < stop else None
                work.append((epoch, kept, new, (start, stop), epoch.saved))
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
                "stamps": (oldest, storage.arrivals.clock),
                "amendments": tables.amendments(storage),
                "schema": manifest.schema_to_plain(tape.schema),
                "task": task and task(),
                "epochs": [{"id": epoch.id, "parts": kept} for epoch, kept, *_ in work],
            }
        data = None
        try:
            for epoch, kept, new, stamps, known in work:
                if new is not None:
                    entry: Entry = {"stamps": stamps}
                    chunks = parts.epoch_chunks(self._path.name, epoch.id, tape, *new, entry)
                    written = self._write(f"epoch{epoch.id}", chunks, entry)
                    known.add(parts.fingerprint(written, entry))
                    kept.append(entry)
            for name, encoded in values.items():
                contents[name] = encoded and self._save_value(name, encoded)
            data = manifest.dumps(contents)
            files.sync_folder(self._path.parent)
            files.publish(self._path, [data])
        except BaseException:
            self._undo(data)
            raise
        files.sync_folder(self._path.parent)
        self._delete_unnamed({entry["file"] for entry in manifest.file_entries(contents)})

    def _reusable(self, epoch: Epoch, oldest: int, layout: str) -> list[Entry]:
        """Returns the leading parts that this store wrote or loaded, and nothing has touched.

        Those whose steps have all been evicted are left out.
        """

        def is_good(entry: Entry) -> bool:
            if not self._pattern.fullmatch(entry["file"]):  # The manifest is a renamed copy.
                return False
            if entry.get("layout") != layout:
                return False
            try:
                return parts.fingerprint(self._path.with_name(entry["file"]), entry) in epoch.saved
            except OSError:
                return False

        good = itertools.takewhile(is_good, self._old_parts.get(epoch.id, []))
        kept = [entry for entry in good if entry["stamps"][1] > oldest]
        # Another store that was loaded from the same save may have evicted more than this one.
        return kept if kept and kept[0]["stamps"][0] <= oldest else []

    def _save_value(self, name: str, encoded: Any) -> Entry:
        entry: Entry = {}
        chunks = list(parts.measured(parts.value_chunks(self._path.name, name, encoded), entry))
        old = self._old_values.get(name)
        if old and old["checksum"] == entry["checksum"] and self._pattern.fullmatch(old["file"]):
            with contextlib.suppress(CheckpointError):
                parts.read_value(self._path.with_name(old["file"]), old, name)
                return old
        self._write(name, chunks, entry)
        return entry

    def _write(self, label: str, chunks: Iterable[Any], entry: Entry) -> Path:
        stem, suffix = f"{self._path.stem}_{label}", self._path.suffix
        names = (f"{stem}.{n}{suffix}" if n else stem + suffix for n in itertools.count())
        entry["file"] = next(name for name in names if name not in self._taken)
        path = self._path.with_name(entry["file"])
        self._written.append(path)
        files.publish(path, parts.measured(chunks, entry), files.temporary_for(self._path))
        return path

    def _undo(self, data: bytes | None) -> None:
        """Gives back the space that a failed save took, unless it failed only after its commit."""
        with contextlib.suppress(OSError):
            if data is None or not self._path.is_file() or self._path.read_bytes() != data:
                for path in self._written:
                    path.unlink(missing_ok=True)

    def _delete_unnamed(self, names: set[str]) -> None:
        """Deletes our parts that are no longer named, also any that a killed save left."""
        signature = parts.signature(self._path.name)
        for name in self._present:
            if name in names or not self._pattern.fullmatch(name):
                continue
            path = self._path.with_name(name)
            if name in self._old_names or _begins_with(path, signature):
                with contextlib.suppress(OSError):  # The save is done. The next will try again.
                    path.unlink()


def _begins_with(path: Path, start: bytes) -> bool:
    try:
        with files.reading(path) as file:
            return file.read(len(start)) == start
    except OSError:
        return False
