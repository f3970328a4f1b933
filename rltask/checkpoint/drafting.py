"""The first half of a save: writing the files that a manifest is then to name."""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from rltask.checkpoint import part_writing, parts, tables
from rltask.checkpoint.capture import Capture
from rltask.checkpoint.files import File
from rltask.checkpoint.listing import Epochs, Listing, as_plain, names_of
from rltask.checkpoint.manifest import Manifest
from rltask.checkpoint.parts import Entry
from rltask.errors import CheckpointError
from rltask.fields import Array
from rltask.store.epochs import Epoch
from rltask.store.layout import RUN_STAMP, STEPS

_THREADS, _THREADED_FROM = 4, 4 << 20  # So that one file is written while others are synced.


class _Work(NamedTuple):
    epoch: int
    known: set[Hashable]  # Its `saved`, as at the capture.
    pieces: Array
    runs: Array
    stamps: tuple[int, int]


class Draft:
    """It overwrites and deletes nothing, so the last save stands whatever becomes of it."""

    def __init__(
        self, path: File, listing: Listing, compression: str | None, shard: int | None = None
    ) -> None:
        self._path, self._listing, self._compression = path, listing, compression
        self._prefix = "" if shard is None else f"shard{shard}_"
        self._pattern = parts.pattern_for(path.name)
        self.present = None if listing.folder_time == path.folder_time() else path.names()
        listing.check(path, self.present)
        self.old_names: set[str] = set()  # Those that this save may stop naming.
        self.names: set[str] = set()  # Those that it names, less some in older catalogs.
        self.written: list[File] = []

    def plan(self, capture: Capture) -> None:
        """Leaves in the listing the parts to keep, and finds what is new in each epoch."""
        listing, storage = self._listing, capture.storage
        self._capture, self._tape, self._work = capture, storage.tape, []
        self._unchecked = storage.unchecked
        oldest, layout = storage.arrivals.oldest, part_writing.layout_of(storage.tape)
        form = layout, self._compression
        ids = sorted(
            e for e in listing.loosen(storage, capture.changed, form) if e in storage.epochs
        )
        self.old_names = names_of(listing.loose, listing.values) | listing.retired
        old, listing.loose = listing.loose, {}
        for epoch in map(storage.epochs.__getitem__, ids):
            kept = listing.loose[epoch.id] = self._reusable(
                epoch, old.get(epoch.id, []), oldest, form
            )
            start, stop = kept[-1]["stamps"][1] if kept else 0, epoch.last_stamp + 1
            if start < stop:
                new = tables.new_pieces(storage, epoch, start)
                self._work.append(_Work(epoch.id, epoch.saved, *new, (start, stop)))
        listing.form, listing.stamps = form, capture.contents["stamps"]
        listing.changed = capture.changing

    def _is_good(self, epoch: Epoch, entry: Entry, form: Hashable) -> bool:
        """Says whether this store wrote or loaded a part, and nothing has touched it."""
        if (entry.get("layout"), entry.get("compression")) != form:
            return False
        if not self._pattern.fullmatch(entry["file"]):  # The manifest is a renamed copy.
            return False
        if self.present is not None and entry["file"] not in self.present:
            return False
        try:
            return parts.fingerprint(self._path, entry) in epoch.saved
        except OSError:
            return False

    def _reusable(self, epoch: Epoch, old: list[Entry], oldest: int, form: Hashable) -> list[Entry]:
        """Returns the leading parts that are good, less those whose steps have all been evicted."""
        good = itertools.takewhile(lambda entry: self._is_good(epoch, entry, form), old)
        kept = [entry for entry in good if entry["stamps"][1] > oldest]
        # Another store that was loaded from the same save may have evicted more than this one.
        return kept if kept and kept[0]["stamps"][0] <= oldest else []

    def write(self) -> Manifest:
        """Returns what the manifest is to say of the store. It needs no lock."""
        listing, contents = self._listing, self._capture.contents
        self._check_mapped_parts()
        about = {name: contents[name] for name in ("settings", "schema")}
        jobs = []
        for epoch, _, pieces, runs, stamps in self._work:
            entry: Entry = {"stamps": stamps}
            entry |= {"compression": self._compression} if self._compression else {}
            chunks = part_writing.epoch_chunks(
                self._path.name, self._tape, pieces, runs, entry, {"epoch": epoch, **about}
            )
            jobs.append(self._job(f"epoch{epoch}", chunks, entry))
            listing.loose[epoch].append(entry)
        steps = sum(int(work.pieces[:, STEPS].sum()) for work in self._work)
        _run(jobs, _THREADS if steps * self._tape.schema.row_bytes >= _THREADED_FROM else 1)
        for work in self._work:  # Only now, so that one listing of a bucket serves them all.
            work.known.add(parts.fingerprint(self._path, listing.loose[work.epoch][-1]))
        values = self._capture.values.items()
        listing.values = {name: value and self._write_value(name, value) for name, value in values}
        self.names = names_of(listing.loose, listing.values)
        listing.seal(self._path, self._write_catalog)
        self._path.sync_folder()
        catalogs = [catalog.entry for catalog in listing.catalogs.values()]
        return contents | {"epochs": as_plain(listing.loose), "catalogs": catalogs} | listing.values

    def _check_mapped_parts(self) -> None:
        """Damage that a mapped load did not look for must not get a new, valid checksum."""
        first = min((work.runs[0, RUN_STAMP] for work in self._work), default=2**62)
        for mapped in self._unchecked:
            if mapped.last_stamp > first:
                mapped.check()

    def _write_catalog(self, epochs: Epochs) -> Entry:
        chunks = parts.value_chunks(self._path.name, "catalog", as_plain(epochs))
        return self._write(f"catalog{min(epochs)}", chunks, {})

    def _write_value(self, name: str, encoded: Any) -> Entry:
        entry: Entry = {}
        chunks = list(parts.measured(parts.value_chunks(self._path.name, name, encoded), entry))
        old = self._listing.values.get(name)
        if old and old["checksum"] == entry["checksum"] and self._pattern.fullmatch(old["file"]):
            with contextlib.suppress(CheckpointError):
                parts.check(self._path.beside(old["file"]), old)
                return old
        return self._write(name, chunks, entry)

    def _write(self, label: str, chunks: Iterable[Any], entry: Entry) -> Entry:
        self._job(label, chunks, entry)()
        return entry

    def _job(self, label: str, chunks: Iterable[Any], entry: Entry) -> Callable[[], None]:
        """Names a file, and returns an action that writes it and completes its entry."""
        owner, label = self._path.name, self._prefix + label
        if self._path.has_locks and not self._prefix:
            names = (parts.name_for(owner, label, n) for n in itertools.count())
            entry["file"] = next(filter(self._is_free, names))
        else:  # No lock of this process's own keeps others from choosing a name at the same time.
            entry["file"] = parts.name_for(owner, label, secrets.randbits(60))
        self.written.append(file := self._path.beside(entry["file"]))
        return lambda: file.publish(parts.measured(chunks, entry))

    def _is_free(self, name: str) -> bool:
        is_named = name in self.old_names or name in self._listing.catalogs
        return not is_named and not self._path.beside(name).exists()


def _run(jobs: list[Callable[[], None]], threads: int) -> None:
    """Stops at the first error, and raises it once no job is running.

    A ThreadPoolExecutor would refuse to work for a save that goes on while Python exits.
    """
    waiting, errors, helpers = iter(jobs), list[BaseException](), []

    def work() -> None:
        try:
            while not errors and (job := next(waiting, None)):
                job()
        except BaseException as error:
            errors.append(error)

    with contextlib.suppress(RuntimeError):  # If no thread can be started, this one does all.
        for _ in range(min(threads, len(jobs)) - 1):
            (helper := threading.Thread(target=work, name="rltask-save")).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
