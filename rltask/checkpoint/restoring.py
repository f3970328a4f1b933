"""Building one store's engine from what a manifest says of it."""

import contextlib
import enum
from typing import Any

import numpy as np

from rltask.checkpoint import mapping, ownership
from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import listing, manifest, metadata, part_reading, parts, tables
from rltask.checkpoint.format.listing import Listing
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.format.part_reading import Part
from rltask.episodes.stacks import Stack
from rltask.errors import Unfit
from rltask.kernel.layout import EPOCH
from rltask.store import MAX_LANES, Schema, Snapshot, Store, annotations
from rltask.store.columns import marks
from rltask.store.columns.columns import Columns
from rltask.store.storage import Storage
from rltask.store.tables import priorities
from rltask.store.tables.table import ranges_of
from rltask.system import memory
from rltask.values import checks, generators


class Access(enum.Enum):
    """How a load gets at the steps."""

    READ = enum.auto()  # Into memory, checking every byte.
    MAP = (
        enum.auto()
    )  # In place, and checked when first read. Files that cannot be mapped are refused.
    SCAN = enum.auto()  # In place where that is possible, after checking every byte.
    NONE = enum.auto()  # Not at all, which checks everything else.


class Unmappable(Unfit):
    def __init__(self, path: File, reason: str) -> None:
        remedy = "Load it without mmap, or make a plain local copy: rltask convert OLD NEW"
        super().__init__(f"mmap=True, but {path} {reason}. {remedy}", "mmap")


def empty_store(contents: Manifest) -> Store:
    """Returns one with the saved settings, generator and task."""
    settings = contents["settings"]
    stack = Stack(**settings["stack"]) if settings["stack"] else None
    store = Store(
        checks.fraction("gamma", settings["gamma"]),
        stack,
        checks.optional_integer("n_replay_epochs", settings["n_replay_epochs"]),
        checks.optional_integer("max_replay_steps", settings["max_replay_steps"]),
        generators.restored(contents["generator"]),
    )
    store.storage.epochs.kept = frozenset(checks.epochs(settings["kept_epochs"]) or ())
    store.saved_task = contents["task"] and dict(contents["task"])
    return store


def read_value(source: File, contents: Manifest, name: str) -> Any:
    entry = contents[name]
    return entry and metadata.decode(parts.read_value(source.beside(entry["file"]), entry, name))


def restore(source: File, contents: Manifest, access: Access) -> Store:
    store, schema = empty_store(contents), manifest.schema_from_plain(contents["schema"])
    epochs = listing.epochs_of(source, contents)
    found = _read_tables(source, epochs, schema)
    if access is Access.MAP and not all(map(mapping.can_map, found)):
        is_packed = any(part.entry["compression"] for part in found)
        raise Unmappable(source, "is compressed" if is_packed else "is not on a local disk")
    storage = _assemble(store.storage, contents, [e["id"] for e in epochs], found, schema)
    store.storage = storage
    ownership.claim_on(storage.saves, source).listing = loaded = Listing(
        {epoch["id"]: epoch["parts"] for epoch in epochs},
        {epoch.id: epoch.edition for epoch in storage.epochs.values()},
        storage.insertions.clock,
        storage.history,
        {name: contents[name] for name in manifest.VALUE_FILES},
    )
    if access is not Access.MAP:  # Or the next save has to read them through.
        with contextlib.suppress(OSError):
            loaded.statuses = {name: source.status_of(name) for name in loaded.names()}
    # These come first, so that what it takes to decode them is free again for the steps.
    store.metadata = dict(read_value(source, contents, "metadata") or {})
    if saved := read_value(source, contents, "priorities"):
        store.priorities = priorities.restored(priorities.Saved(*saved), storage)
    saved = read_value(source, contents, "annotations")

    # A later part may hold the step in a row of which an earlier one has only the observation.
    found.sort(key=lambda part: part.entry["stamps"][1])
    _attach_steps(storage, found, access)
    if saved:
        annotations.restore(storage, *saved)
    store.configure(store.n_replay_epochs, store.max_replay_steps, storage.stack)
    return store


def _attach_steps(storage: Storage, in_order: list[Part], access: Access) -> None:
    schema, ranges = storage.columns.schema, ranges_of(storage.table.held())
    if access is Access.READ:
        memory.check_room(sum(stop - start for start, stop in ranges) * schema.row_bytes)
        storage.columns = Columns.covering(schema, ranges)
        for part in in_order:
            part_reading.read_columns(part, storage.columns)
    elif access is not Access.NONE:
        columns, files = mapping.columns_of(in_order, schema)
        storage.columns = columns.only(ranges)
        for file in files if access is Access.SCAN else ():
            file.check_all()
    for part in in_order:
        marks.fill(storage.columns, part.pieces, {column[0] for column in part.entry["columns"]})


def _read_tables(source: File, epochs: list[parts.Entry], schema: Schema) -> list[Part]:
    ids = [checks.integer("id", epoch["id"], least=0) for epoch in epochs]
    entries = [(epoch["id"], entry) for epoch in epochs for entry in epoch["parts"]]
    if ids != sorted(set(ids)) or len({entry["file"] for _, entry in entries}) < len(entries):
        raise ValueError("its epochs overlap")
    if entries and not {"observations", "rewards", "returns"} <= schema.fields.keys():
        raise ValueError("it lacks a field")
    found = [part_reading.read_tables(source.beside(e["file"]), e, epoch) for epoch, e in entries]
    for part in found:
        part.check_size(schema)
        if (part.pieces[:, EPOCH] != part.epoch).any():
            raise ValueError(f"{part.path.name} does not belong to epoch {part.epoch}")
    return found


def _assemble(
    empty: Storage, contents: Manifest, ids: list[int], found: list[Part], schema: Schema
) -> Storage:
    """Returns the storage with a tape that has no rows yet."""
    oldest, clock = (checks.integer("stamps", seq, 0, 2**61) for seq in contents["stamps"])
    pieces = part_reading.pieces_of(found)
    runs = np.concatenate([np.zeros((0, 4), np.int64), *(part.runs for part in found)])
    found[:] = [part._replace(runs=runs[:0].copy()) for part in found]  # They may be many.
    entries, runs = tables.assembled(pieces, runs, contents["amendments"], oldest, clock)
    checks.integer("lanes", len(contents["lanes"]), most=MAX_LANES)
    lane_ends = [checks.integer("lanes", end, most=2**56) for end in contents["lanes"]]
    next_id = checks.integer("next_id", contents["next_id"], most=2**56)
    tables.check_counters(entries, lane_ends, next_id)
    held = Columns(schema), entries, runs, ids, lane_ends, next_id, clock
    return Snapshot(empty.gamma, empty.stack, *held, kept=empty.epochs.kept).restored()
