"""Checking every file of a save, and getting out of a damaged one what is still sound."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rltask.checkpoint import loading, restoring, trax
from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import listing, manifest, part_reading, parts, tables
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.rebuilding import (
    Damaged,
    described_parts,
    manifest_of,
    newest_parts,
    without_remedy,
)
from rltask.checkpoint.restoring import Access
from rltask.errors import InvalidFile, MissingFile
from rltask.store import Columns, Schema, Store


class Survey:
    """What is wrong with a save, found by reading every byte of it, a chunk at a time."""

    def __init__(self, source: File) -> None:
        self._source = source
        self.faults: list[str] = []  # A sentence for each file that is not sound.
        self.lost_epochs: set[int] = set()
        self.other_losses: list[str] = []
        self.n_files, self.n_bytes = 0, 0
        self.compression: str | None = None

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        """Notes damage as a fault. A failure to read, as of a server, still raises."""
        try:
            with manifest.blaming(self._source):
                yield
        except InvalidFile as error:
            self.faults.append(without_remedy(error))

    def _count(self, entry: parts.Entry) -> File:
        self.n_files, self.n_bytes = self.n_files + 1, self.n_bytes + entry["size"]
        return self._source.beside(entry["file"])

    def note_unlisted(self, damaged: Damaged) -> None:
        """Notes, by epoch, the faults of parts that no manifest or catalog lists any more."""
        for (first, last), faults in sorted(damaged.items()):
            self.faults += faults
            which = f"epoch {first}" if first == last else f"epochs {first} to {last}"
            self.other_losses.append(f"some or all of {which}")

    def sound_of(self, contents: Manifest) -> Manifest:
        """Returns a manifest without what is damaged. An epoch goes whole, from every shard."""
        if "shards" not in contents:
            return self._without_lost(self._look(contents, None))
        stores = [self._look(own, at) for at, own in enumerate(manifest.stores_of(contents))]
        return self._look(contents, None) | {"shards": list(map(self._without_lost, stores))}

    def _look(self, contents: Manifest, shard: int | None) -> Manifest:
        schema, epochs = manifest.schema_of(contents), list(contents["epochs"])
        result: Manifest = contents | {"catalogs": []}
        unlisted = []
        for entry in contents["catalogs"]:
            unlisted.append(entry["file"])
            with self._noting():
                epochs += listing.read_catalog(self._count(entry), entry)
                unlisted.pop()
        if unlisted:
            damaged: Damaged = {}
            listed = {epoch["id"] for epoch in epochs}
            described = described_parts(self._source, damaged).get(shard, [])
            clock = manifest.clock_of(contents)
            found = newest_parts([d for d in described if manifest.clock_of(d["entry"]) <= clock])
            epochs += listing.as_plain({e: own for e, own in found.items() if e not in listed})
            self.note_unlisted({e: own for e, own in damaged.items() if e[0] not in listed})
            self.other_losses += [f"any epoch in {name} whose files are gone" for name in unlisted]
        served = [([own["id"]], entry) for own in epochs for entry in own["parts"]]
        for ids, entry in served + [(listing.epochs_in(own), own) for own in contents["packs"]]:
            before, self.compression = len(self.faults), entry["compression"]
            with self._noting():
                self._check_part(self._count(entry), entry, ids[0], schema)
            self.lost_epochs.update(ids * (len(self.faults) > before))
        for name in filter(contents.get, manifest.VALUE_FILES):
            before = len(self.faults)
            for entry in listing.files_of(contents, name):
                with self._noting():
                    parts.check(self._count(entry), entry)
            if len(self.faults) > before:
                result[name] = None
                self.other_losses.append(f"the {name}")
        if not result["annotations"]:  # Or they would read as zeros.
            result["schema"] = {k: v for k, v in result["schema"].items() if k != "annotations"}
        return result | {"epochs": epochs}

    @staticmethod
    def _check_part(path: File, entry: parts.Entry, epoch: int, schema: Schema) -> None:
        if not entry["compression"]:
            parts.check(path, entry)
            return
        part = part_reading.read_tables(path, entry, epoch)
        part.check_size(schema)
        part_reading.read_columns(part, Columns(schema))

    def _without_lost(self, contents: Manifest) -> Manifest:
        epochs = [epoch for epoch in contents["epochs"] if epoch["id"] not in self.lost_epochs]
        left = [(own, set(listing.epochs_in(own)) - self.lost_epochs) for own in contents["packs"]]
        packs = [listing.serving(pack, sorted(ids)) for pack, ids in left if ids]
        if self.faults and contents["amendments"]:
            held = listing.tables_of(listing.parts_of(self._source, epochs, packs))[0]["id"]
            lines = np.frombuffer(contents["amendments"], tables.AMENDMENT)
            contents = contents | {"amendments": lines[np.isin(lines["id"], held)].tobytes()}
        return contents | {"epochs": epochs, "packs": packs}


class Recovered(NamedTuple):
    survey: Survey
    store: Store


def verify(source: File) -> Survey:
    """Returns what is wrong beside a manifest. Raises if that itself cannot be read."""

    def read(data: bytes) -> Survey:
        survey = Survey(source)
        survey.n_files, survey.n_bytes = 1, len(data)
        if manifest.is_foreign(data):
            trax.load(source)
            survey.n_files = 0
            return survey
        survey.sound_of(contents := manifest.parse(source, data))
        if not survey.faults:
            loading.head_of(source, contents)
            for own in manifest.stores_of(contents):
                restoring.restore(source, own, Access.NONE)
        return survey

    return loading.consistently(source, read, is_sound=lambda survey: not survey.faults)


def recover(source: File) -> Recovered:
    """Returns the epochs that are sound. Without a manifest, it goes by what the parts say."""

    def read(contents: Manifest) -> Recovered:
        sound = (survey := Survey(source)).sound_of(contents)
        return Recovered(survey, loading.whole(source, sound, Access.SCAN))

    damaged: Damaged = {}
    try:
        manifest.parse(source, manifest.read(source))
    except (InvalidFile, MissingFile) as error:
        with manifest.blaming(source):
            found = not isinstance(error, manifest.TooNew) and described_parts(source, damaged)
            if not found:
                raise
            recovered = read(manifest_of(source, found))
        recovered.survey.faults.insert(0, without_remedy(error))
        recovered.survey.other_losses += [
            "the counters, generators, metadata, priorities, annotations and named writers",
            "any steps whose files are gone too, which nothing tells of",
        ]
        recovered.survey.note_unlisted(damaged)
        return recovered
    return loading.consistently(
        source,
        lambda data: read(manifest.parse(source, data)),
        is_sound=lambda recovered: not recovered.survey.faults,
    )
