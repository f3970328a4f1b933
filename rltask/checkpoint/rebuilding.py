"""Rebuilding a lost manifest, or a lost list of epochs, from what the parts say of themselves."""

import collections
import contextlib
from typing import Any

import numpy as np

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import listing, manifest, part_reading, parts, tables
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.format.tables import LANE_ROWS, MAX_LANES
from rltask.errors import InvalidFile
from rltask.values import generators
from rltask.values.fields import Array

Damaged = dict[tuple[int, int], list[str]]  # The faults of parts, by their first and last epoch.


def without_remedy(error: Exception) -> str:
    """Returns what an error says is wrong with a file, without its advice to recover."""
    return str(error).partition(" Restore it")[0].partition(" Check the path")[0]


def described_parts(source: File, damaged: Damaged) -> dict[int | None, list[dict[str, Any]]]:
    """Returns what the folder's sound parts say of themselves, by shard, newest last.

    It adds what is wrong with the others to `damaged`, by epoch.
    """
    found, signature = collections.defaultdict(list), parts.signature(source.name)
    with contextlib.suppress(FileNotFoundError):
        for name in filter(None, map(parts.pattern_for(source.name).fullmatch, source.names())):
            if not name["epoch"]:
                continue
            try:
                about = part_reading.read_about(file := source.beside(name[0]))
            except InvalidFile as error:
                ids = int(name["epoch"]), int(name["last"] or name["epoch"])
                damaged.setdefault(ids, []).append(without_remedy(error))
                continue
            if file.begins_with(signature):
                found[int(name["shard"]) if name["shard"] else None].append(about)
    for own in found.values():
        own.sort(key=lambda about: _order(**about["entry"]))
    return dict(found)


def _order(stamps: tuple[int, int], file: str, **_: Any) -> tuple[int, int, str]:
    """Returns a part's sort key, by which a merged one comes after those that it replaced."""
    return stamps[1], -stamps[0], file


def newest_parts(described: list[dict[str, Any]]) -> listing.Epochs:
    """Returns for each epoch its newest part, after those that lead up to it without a gap."""
    epochs: listing.Epochs = {}
    for about in reversed(described):
        entry = about["entry"]
        for epoch in listing.epochs_in(entry) if "epochs" in entry else [about["epoch"]]:
            own = epochs.setdefault(epoch, [])
            leads_up = "epochs" not in entry and own and entry["stamps"][1] == own[0]["stamps"][0]
            if entry["layout"] == described[-1]["entry"]["layout"] and (leads_up or not own):
                own.insert(0, entry)
    return {epoch: own for epoch, own in sorted(epochs.items()) if own}


def manifest_of(source: File, found: dict[int | None, list[dict[str, Any]]]) -> Manifest:
    """Returns a manifest for what `described_parts` has found."""
    stores = {shard: _store_of(source, described) for shard, described in found.items()}
    if None in stores:
        return stores[None]
    shards = list(stores.values())
    return shards[0] | {"epochs": [], "packs": [], "shards": shards}


def _store_of(source: File, described: list[dict[str, Any]]) -> Manifest:
    newest, served = newest_parts(described), collections.defaultdict(list)
    for epoch, own in newest.items():
        served[own[0]["file"]].append(epoch)
    packs = [
        listing.serving(e, ids) for ids in served.values() if "epochs" in (e := newest[ids[0]][0])
    ]
    epochs = listing.as_plain({e: own for e, own in newest.items() if "epochs" not in own[0]})
    pieces, runs = listing.tables_of(listing.parts_of(source, epochs, packs))
    tables.check(pieces)
    ends = pieces["row"] + pieces["steps"] + 1
    lanes = np.arange(min(ends.max() // LANE_ROWS + 1, MAX_LANES)) * LANE_ROWS + 1
    np.maximum.at(lanes, ends // LANE_ROWS, ends)
    return {
        **dict.fromkeys(manifest.VALUE_FILES),
        "catalogs": [],
        **{name: described[-1][name] for name in ("settings", "schema")},
        "generator": generators.seeded(0).bit_generator.state,
        "lanes": lanes.tolist(),
        "next_id": int(max(pieces["id"].max(), pieces["episode"].max())) + 1,
        "stamps": (0, int(tables.ends_of(runs).max())),
        "amendments": _amendments(pieces),
        "history": None,
        "epochs": epochs,
        "packs": packs,
        "task": None,
    }


def _amendments(pieces: Array) -> bytes:
    """Gives each trajectory the frames saved before it. One that another goes on from was cut."""
    pieces = pieces[np.lexsort((pieces["row"], pieces["id"]))]
    _, firsts = np.unique(pieces["id"], return_index=True)
    first, last = pieces[firsts], pieces[np.append(firsts[1:], len(pieces)) - 1]
    is_cut = np.isin(last["row"] + last["steps"], first["row"])
    first["flags"] = np.where(is_cut, last["flags"] & ~tables.FLAGS["is_open"], last["flags"])
    return first[list(tables.AMENDMENT.names or ())].astype(tables.AMENDMENT).tobytes()
