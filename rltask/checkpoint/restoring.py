"""Building one store from what a manifest says of it."""

import contextlib
import enum
from typing import Any

import numpy as np

from rltask.checkpoint import mapping, ownership
from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import (
    listing,
    manifest,
    metadata,
    part_reading,
    parts,
    patches,
    tables,
)
from rltask.checkpoint.format.listing import Listing
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.format.part_reading import Part
from rltask.checkpoint.format.upgrade import add_marks
from rltask.episodes.stacks import Stack
from rltask.errors import Unfit
from rltask.store import (
    Columns,
    Lineage,
    Schema,
    Snapshot,
    Store,
    StoreState,
    attach_steps,
    marks,
    restored,
    tier,
)
from rltask.system import memory
from rltask.values import checks
from rltask.values.fields import Array


class Access(enum.Enum):
    """How a load gets at the steps."""

    READ = enum.auto()  # Into memory, checking every byte.
    MAP = enum.auto()  # In place, and checked when first read. Other files are refused.
    SCAN = enum.auto()  # In place where that is possible, after checking every byte.
    NONE = enum.auto()  # Not at all, which checks everything else.


class Unmappable(Unfit):
    """A save that `mmap=True` cannot open."""

    def __init__(self, path: File, reason: str) -> None:
        remedy = "Load it without mmap, or make a plain local copy: rltask convert OLD NEW"
        super().__init__(f"mmap=True, but {path} {reason}. {remedy}", "mmap")


def without_steps(
    source: File, contents: Manifest, choice: tier.Choice = tier.checked
) -> tuple[Snapshot, StoreState]:
    """Returns the saved settings, generator, task and metadata, with a snapshot of no steps."""
    settings = contents["settings"]
    stack = Stack(**settings["stack"]) if settings["stack"] else None
    snapshot = Snapshot.empty(checks.fraction("gamma", settings["gamma"]), stack)._replace(
        columns=Columns(manifest.schema_of(contents), tier=choice(settings["compression"])),
        next_id=checks.integer("next_id", contents["next_id"], most=2**56),
        kept=frozenset(checks.epochs(settings["kept_epochs"]) or ()),
    )
    written, excess = contents.get("balance", (0, 0))
    return snapshot, StoreState(
        contents["generator"],
        checks.optional_integer("n_replay_epochs", settings["n_replay_epochs"]),
        checks.optional_integer("max_replay_steps", settings["max_replay_steps"]),
        contents["task"] and dict(contents["task"]),
        _read_value(source, contents, "metadata"),
        balance=(
            checks.integer("written", written, least=0),
            checks.integer("excess", excess, least=None, most=2**128),
        ),
    )


def _read_value(source: File, contents: Manifest, name: str) -> Any:
    entry = contents[name]
    return entry and metadata.decode(parts.read_value(source.beside(entry["file"]), entry, name))


def restore(
    source: File, contents: Manifest, access: Access, choice: tier.Choice = tier.checked
) -> Store:
    """Returns the store that a manifest, or one shard's share of it, describes."""
    snapshot, state = without_steps(source, contents, choice)
    empty, schema = snapshot.columns, snapshot.columns.schema
    epochs = listing.epochs_of(source, contents)
    found = _read_tables(source, epochs, packs := list(contents["packs"]), schema)
    # Only a compressed store saves chunks. Other compressed columns would be copied into memory.
    in_place = empty.tier if contents["settings"]["compression"] else None
    if access is Access.MAP and not all(mapping.can_map(part, in_place) for part in found):
        is_packed = all(map(mapping.is_local, found))
        raise Unmappable(source, "is compressed" if is_packed else "is not on a local disk")
    ids = [own["id"] for own in epochs] + [e for own in packs for e in listing.epochs_in(own)]
    snapshot = _with_tables(snapshot, contents, sorted(ids), found)
    state = state._replace(priorities=patches.loaded(source, contents["priorities"], "priorities"))
    store = restored(snapshot, state)
    ownership.claim_on(Lineage.of(store).saves, source).listing = loaded = Listing.of(snapshot)
    loaded.epochs = {epoch["id"]: epoch["parts"] for epoch in epochs}
    loaded.packs = packs
    loaded.values = {name: listing.files_of(contents, name) for name in manifest.VALUE_FILES}
    if access is not Access.MAP:  # Or the next save has to read them through.
        with contextlib.suppress(OSError):
            loaded.statuses = {name: source.status_of(name) for name in loaded.names()}
    ranges = snapshot.ranges()
    del snapshot, state  # The steps come last, when the memory that the rest took is free again.
    annotations = patches.loaded(source, contents["annotations"], "annotations")
    writers = _read_value(source, contents, "writers")
    attach_steps(store, _read_steps(found, empty, ranges, access), annotations, writers)
    now = marks(store).items()
    loaded.marks = {n: mark for n, mark in now if contents[n] and "is_whole" not in contents[n]}
    return store


def _read_steps(found: list[Part], columns: Columns, ranges: Array, access: Access) -> Columns:
    # A later part may hold the step in a row of which an earlier one has only the observation.
    in_order = sorted(found, key=lambda part: manifest.clock_of(part.entry))
    schema = columns.schema
    if access is Access.READ and columns.tier:
        columns = mapping.copied(in_order, schema, columns.tier, ranges)
    elif access is Access.READ:
        memory.check_room(int(np.diff(ranges).sum()) * schema.row_bytes)
        columns = Columns.covering(schema, ranges)
        for part in in_order:
            part_reading.read_columns(part, columns)
    elif access is not Access.NONE:
        columns, files = mapping.columns_of(in_order, schema, columns.tier)
        columns = columns.only(ranges, may_copy=False)
        for file in files if access is Access.SCAN else ():
            file.check_all()
    for part in in_order:
        add_marks(columns, part.entry, part.pieces)
    return columns


def _read_tables(
    source: File, epochs: list[parts.Entry], packs: list[parts.Entry], schema: Schema
) -> list[Part]:
    names = [entry["file"] for own in (packs, *(e["parts"] for e in epochs)) for entry in own]
    if len(set(names)) < len(names):
        raise ValueError("its epochs overlap")
    if names and not {"observations", "rewards", "returns"} <= schema.fields.keys():
        raise ValueError("it lacks a field")
    for part in (found := listing.parts_of(source, epochs, packs)):
        part.check_size(schema)
    return found


def _with_tables(
    empty: Snapshot, contents: Manifest, ids: list[int], found: list[Part]
) -> Snapshot:
    """Returns the snapshot with its trajectories, whose rows are yet to be read."""
    oldest, clock = (checks.integer("stamps", seq, 0, 2**61) for seq in contents["stamps"])
    pieces, runs = listing.tables_of(found)
    found[:] = [part._replace(runs=np.zeros(0, tables.RUN)) for part in found]  # They may be many.
    history = checks.optional_integer("history", contents["history"], least=0)
    table, held = tables.assembled(pieces, runs, contents["amendments"], history, oldest, clock)
    checks.integer("lanes", len(contents["lanes"]), most=tables.MAX_LANES)
    ends = [checks.integer("lanes", end, most=2**56) for end in contents["lanes"]]
    tables.check_counters(table, ends, empty.next_id)
    editions = {checks.integer("id", epoch, least=0): -1 for epoch in ids}
    if len(editions) < len(ids):
        raise ValueError("its epochs overlap")
    kept = empty.kept.intersection(editions)
    return empty._replace(
        trajectories=table, runs=held, epochs=editions, lane_ends=ends, clock=clock, kept=kept
    )
