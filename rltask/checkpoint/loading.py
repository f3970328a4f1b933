"""Loading: check every file, and build a new engine from them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rltask import checks
from rltask.checkpoint import files, listing, manifest, metadata, parts, pickles, tables, trax
from rltask.errors import CheckpointError
from rltask.fields import Array
from rltask.stacks import Stack
from rltask.store import annotations, arrivals, generators, priorities
from rltask.store.engine import Engine
from rltask.store.layout import EPOCH
from rltask.store.schema import Schema
from rltask.store.snapshot import Snapshot
from rltask.store.storage import Storage
from rltask.store.table import ranges_of
from rltask.store.tape import Tape


def load(
    path: files.StrPath, unsaved: trax.Unsaved | None = None
) -> tuple[Engine, dict[str, Any] | None]:
    """Returns a saved store, and its task's plain values if a task saved it."""
    source = files.resolve(path)
    if manifest.is_foreign(source):
        return trax.load(source, unsaved or trax.Unsaved())
    contents = manifest.read(source)
    with blaming(source):
        storage, settings = _read_storage(source, contents), contents["settings"]
        engine = Engine(
            storage,
            checks.optional_integer("n_replay_epochs", settings["n_replay_epochs"]),
            checks.optional_integer("max_replay_steps", settings.get("max_replay_steps")),
            generators.restored(contents["generator"]),
        )
        values = {
            name: metadata.decode(parts.read_value(_beside(source, entry), entry, name))
            for name in manifest.VALUE_FILES
            if (entry := contents.get(name))
        }
        engine.metadata = dict(values.get("metadata", {}))
        if "annotations" in values:
            annotations.restore(storage, *values["annotations"])
        if "priorities" in values:
            engine.priorities = priorities.restored(
                priorities.Saved(*values["priorities"]), storage
            )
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


def _read_tables(
    source: Path, contents: manifest.Manifest, entries: list[parts.Entry]
) -> tuple[list[Array], Array, manifest.Manifest]:
    """Returns each part's pieces, all the runs, and the manifest as the newest version has it."""

    def read(name: str, count: str, width: int) -> list[Array]:
        return [parts.read_lines(_beside(source, e), e, name, e[count], width) for e in entries]

    if contents["version"] > 1:
        runs = np.concatenate([np.zeros((0, 4), np.int64), *read("runs", "n_runs", 4)])
        return read("table", "trajectories", tables.PIECE_SIZE), runs, contents
    pieces, runs = tables.from_version_1(read("table", "trajectories", 4))
    clock = int(arrivals.ends_of(runs).max(initial=0))
    added = {"lanes": [contents["next_row"]], "next_id": len(runs) + 1, "stamps": (0, clock)}
    return pieces, runs, contents | added | {"amendments": b""}


def _read_storage(source: Path, contents: manifest.Manifest) -> Storage:
    schema = manifest.schema_from_plain(contents["schema"])
    contents = contents | {"epochs": listing.epochs_of(source, contents)}
    ids = [checks.integer("id", epoch["id"], least=0) for epoch in contents["epochs"]]
    found = [(epoch["id"], entry) for epoch in contents["epochs"] for entry in epoch["parts"]]
    if ids != sorted(set(ids)):
        raise ValueError("its epochs overlap")
    if found and not {"observations", "rewards", "returns"} <= schema.fields.keys():
        raise ValueError("it lacks a field")
    sums = [column for column in schema.columns if column.field in ("rewards", "returns")]
    if any(column.dtype != np.float32 or column.shape for column in sums):
        raise ValueError("its rewards are not float32")
    pieces, runs, contents = _read_tables(source, contents, [entry for _, entry in found])
    for (epoch_id, entry), own in zip(found, pieces, strict=True):
        parts.check_size(_beside(source, entry), entry, own, _row_bytes(schema, entry))
        if (own[:, EPOCH] != epoch_id).any():
            raise ValueError(f"{entry['file']} does not belong to epoch {epoch_id}")

    oldest, clock = (checks.integer("stamps", stamp, 0, 2**61) for stamp in contents["stamps"])
    joined = np.concatenate([np.zeros((0, tables.PIECE_SIZE), np.int64), *pieces])
    entries, runs = tables.assembled(joined, runs, contents["amendments"], oldest, clock)
    lane_ends = [checks.integer("lanes", end, most=2**56) for end in contents["lanes"]]
    next_id = checks.integer("next_id", contents["next_id"], most=2**56)
    tables.check_counters(entries, lane_ends, next_id)
    settings, tape = contents["settings"], Tape.covering(schema, ranges_of(entries))
    gamma = checks.fraction("gamma", settings["gamma"])
    stack = Stack(**settings["stack"]) if settings.get("stack") else None
    storage = Snapshot(gamma, stack, tape, entries, runs, ids, lane_ends, next_id, clock).restored()

    # A later part may hold the step in a row of which an earlier one has only the observation.
    in_order = sorted(
        zip(found, pieces, strict=True), key=lambda p: p[0][1].get("stamps", (0, 0))[1]
    )
    for (epoch_id, entry), own in in_order:
        path = _beside(source, entry)
        parts.read_columns(path, entry, own, tape)
        storage.epochs[epoch_id].saved.add(parts.fingerprint(path, entry))
    return storage
