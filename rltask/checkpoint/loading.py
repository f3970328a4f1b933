"""Loading: check every file, and build a new engine from them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rltask import checks
from rltask.checkpoint import files, manifest, metadata, parts, pickles
from rltask.errors import CheckpointError
from rltask.store import generators
from rltask.store.engine import Engine
from rltask.store.layout import EPOCH, ROW, STEPS
from rltask.store.schema import Schema
from rltask.store.storage import Storage
from rltask.store.table import ranges_of
from rltask.store.tape import Tape


def load(path: files.StrPath) -> tuple[Engine, dict[str, Any] | None]:
    """Returns a saved store, and its task's plain values if a task saved it."""
    source = files.resolve(path)
    contents = manifest.read(source)
    with blaming(source):
        settings = contents["settings"]
        storage = _read_storage(source, contents, checks.fraction("gamma", settings["gamma"]))
        keep = checks.optional_integer("n_replay_epochs", settings["n_replay_epochs"])
        engine = Engine(storage, keep, generators.restored(contents["generator"]))
        if entry := contents["metadata"]:
            encoded = parts.read_metadata(_beside(source, entry), entry)
            engine.metadata = dict(metadata.decode(encoded))
        return engine, contents["task"]


@contextlib.contextmanager
def blaming(path: files.StrPath) -> Iterator[None]:
    """Reports by name a manifest whose checksum is right, but whose contents make no sense."""
    try:
        yield
    except CheckpointError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as e:
        raise manifest.damaged(Path(path), f"its contents are not valid ({e!r})") from e


def _beside(source: Path, entry: parts.Entry) -> Path:
    return source.with_name(entry["file"])  # Refuses a name that leads to another folder.


def _row_bytes(schema: Schema, entry: parts.Entry) -> int:
    """Returns the size of a row in a part, which has the columns that the store had then."""
    return sum(
        schema.columns[schema.spans[field][leaf]]._replace(dtype=pickles.dtype_named(d)).row_bytes
        for field, leaf, d, _ in entry["columns"]
    )


def _read_storage(source: Path, contents: manifest.Manifest, gamma: float) -> Storage:
    schema = manifest.schema_from_plain(contents["schema"])
    next_row = checks.integer("next_row", contents["next_row"], most=2**60)
    ids = [checks.integer("id", epoch["id"], least=0) for epoch in contents["epochs"]]
    found = []
    for epoch in contents["epochs"]:
        for entry in epoch["parts"]:
            table = parts.read_table(_beside(source, entry), entry, _row_bytes(schema, entry))
            if (table[:, EPOCH] != epoch["id"]).any() or (np.diff(table[:, ROW]) <= 0).any():
                raise ValueError(f"{entry['file']} does not belong to epoch {epoch['id']}")
            found.append((epoch["id"], entry, table))
    entries = np.concatenate([np.zeros((0, 4), np.int64), *(table for _, _, table in found)])
    entries = entries[np.argsort(entries[:, ROW])]
    room = np.diff(entries[:, ROW], append=next_row)
    if ids != sorted(set(ids)) or (room <= entries[:, STEPS]).any() or 0 in entries[:1, ROW]:
        raise ValueError("its epochs or trajectories overlap")
    if found and not {"observations", "rewards", "returns"} <= schema.fields.keys():
        raise ValueError("it lacks a field")

    storage = Storage(gamma, Tape.covering(schema, ranges_of(entries)), next_row)
    storage.restore(ids, entries)
    for epoch_id, entry, table in found:
        path = _beside(source, entry)
        parts.read_columns(path, entry, table, storage.tape)
        storage.epochs[epoch_id].saved.add(parts.fingerprint(path, entry))
    return storage
