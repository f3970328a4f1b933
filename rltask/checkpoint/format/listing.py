"""Which files a save names, and which of them have piled up and are due to be merged."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import manifest, part_reading, parts, tables, upgrade
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.format.part_reading import Part
from rltask.checkpoint.format.parts import Entry
from rltask.episodes import stacks
from rltask.store import Mark, Snapshot, ranges_of
from rltask.values.fields import Array

SMALL = 8 << 20  # A file of so many bytes is left as it is.
MERGED_AT_ONCE = 8
LOOSE_EPOCHS = 64  # So many of the newest small epochs keep files of their own.

Epochs = dict[int, list[Entry]]  # Each epoch's parts.


@dataclasses.dataclass
class Listing:
    """The files of a save that a store has written or loaded, and what they hold of it."""

    epochs: Epochs = dataclasses.field(default_factory=dict)  # Those that are in no pack.
    editions: dict[int, int] = dataclasses.field(default_factory=dict)  # Each epoch's, then.
    clock: int = 0  # They hold all of the steps before this sequence number.
    history: int = 0  # They hold so many frames before each cut.
    packs: list[Entry] = dataclasses.field(default_factory=list)  # Parts of several whole epochs.
    # The files of the metadata, the priorities and the annotations, and the last two's moment.
    values: dict[str, list[Entry]] = dataclasses.field(default_factory=dict)
    marks: dict[str, Mark] = dataclasses.field(default_factory=dict)
    # Each file's `status_of`, from when it was last known to be sound.
    statuses: dict[str, Hashable] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Listing":
        return cls({}, dict(snapshot.epochs), snapshot.clock, stacks.history(snapshot.stack))

    def names(self) -> set[str]:
        lists = [*self.epochs.values(), self.packs, *self.values.values()]
        return {entry["file"] for own in lists for entry in own}


def due(sizes: Sequence[int], is_growing: bool = True) -> int:
    """Returns where in a list of files, by their sizes, the last ones begin that are to be merged.

    A merge makes a file at least four times as large as any that it takes in, so a byte is written
    a few times only. If no more files will come, it settles for a third larger.
    """
    fewest, share = (MERGED_AT_ONCE, 0.25) if is_growing else (3, 0.75)
    start, total, largest = len(sizes), 0, 0
    for at in reversed(range(len(sizes))):
        total, largest = total + sizes[at], max(largest, sizes[at])
        if largest >= SMALL:
            break
        if len(sizes) - at >= fewest and largest <= share * total:
            start = at
    return start


def epochs_in(pack: Entry) -> list[int]:
    """Returns the epochs that a pack serves. It may also have some that have left or changed."""
    most = min(pack["trajectories"], pack["size"] // tables.PIECE.itemsize)
    if not 0 < sum(len(range(*own)) for own in pack["epochs"]) <= most:
        raise ValueError("the epochs of a pack are not valid")
    return [epoch for own in pack["epochs"] for epoch in range(*own)]


def serving(pack: Entry, epochs: Sequence[int]) -> Entry:
    """Returns a pack's entry for these epochs."""
    return pack | {"epochs": ranges_of(np.array(epochs, np.int64)).tolist()}


def files_of(contents: Manifest, name: str) -> list[Entry]:
    """Returns those of the metadata, the priorities or the annotations, oldest first."""
    if not contents[name]:
        return []
    return [contents[name]] if name not in manifest.PATCHED else list(contents[name]["files"])


def read_catalog(path: File, entry: Entry) -> list[Entry]:
    return upgrade.epochs(parts.read_value(path.beside(entry["file"]), entry, "catalog"))


def epochs_of(path: File, contents: Manifest) -> list[Entry]:
    """Returns a manifest's epochs that are in no pack, in order, with those in its catalogs."""
    epochs = list(contents["epochs"])
    for entry in {entry["file"]: entry for entry in contents["catalogs"]}.values():
        epochs += read_catalog(path, entry)
    return sorted(epochs, key=lambda epoch: epoch["id"])


def parts_of(path: File, epochs: list[Entry], packs: list[Entry]) -> list[Part]:
    """Reads the tables of some epochs' parts, and of some packs."""
    packed = [{"id": pack["epochs"][0][0], "parts": [pack]} for pack in packs]
    return part_reading.parts_of(path, [*epochs, *packed])


def tables_of(found: list[Part]) -> tuple[Array, Array]:
    """Returns the parts' pieces and runs, less those of the epochs that a pack no longer serves."""
    pieces, runs = [], []
    for part in found:
        is_pack, own = "epochs" in part.entry, part.pieces["epoch"]
        is_served = np.isin(own, epochs_in(part.entry)) if is_pack else own == part.epoch
        if is_served.all():
            pieces.append(part.pieces)
            runs.append(part.runs)
        elif is_pack:
            pieces.append(part.pieces[is_served])
            runs.append(part.runs[np.isin(part.runs["id"], pieces[-1]["id"])])
        else:
            raise ValueError(f"{part.path.name} does not belong to epoch {part.epoch}")
    return tables.joined(pieces, tables.PIECE), tables.joined(runs, tables.RUN)


def as_plain(epochs: Epochs) -> list[Entry]:
    return [{"id": epoch, "parts": own} for epoch, own in sorted(epochs.items())]
