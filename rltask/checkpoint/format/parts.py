"""What all the files beside a manifest share: their names, their start and their checksums."""

import contextlib
import io
import pickle
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, BinaryIO

import xxhash

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import manifest, pickles, unpickling
from rltask.checkpoint.format.compression import CHUNK
from rltask.errors import InvalidFile, MissingFile

Entry = dict[str, Any]  # What the manifest says of a file.


def name_for(owner: str, label: str, number: int) -> str:
    path = PurePath(owner)
    return f"{path.stem}_{label}{f'.{number}' if number else ''}{path.suffix}"


def pattern_for(owner: str) -> re.Pattern[str]:
    """Matches the names that a save to the manifest with this file name may give."""
    stem, suffix = re.escape(PurePath(owner).stem), re.escape(PurePath(owner).suffix)
    values = "|".join(manifest.VALUE_FILES)
    labels = rf"epoch(?P<epoch>\d+)(to(?P<last>\d+))?|catalog\d+|{values}"
    return re.compile(rf"{stem}_(shard(?P<shard>\d+)_)?({labels})(\.\d+)?{suffix}")


def signature(owner: str) -> bytes:
    """Returns the bytes that begin every part of the manifest with this file name."""
    return pickles.PART_START + pickles.items(owner=owner)


def measured(chunks: Iterable[Any], entry: Entry) -> Iterator[Any]:
    """Passes chunks on, keeping the entry's size and checksum current."""
    digest = xxhash.xxh3_64()
    entry["size"] = 0
    for chunk in chunks:
        digest.update(chunk)
        entry["size"] += len(chunk)
        entry["checksum"] = digest.hexdigest()
        yield chunk


def value_chunks(owner: str, name: str, encoded: Any) -> list[bytes]:
    head = signature(owner) + pickles.items(version=pickles.FORMAT_VERSION) + pickles.push(name)
    return [head, *pickles.pieces(encoded), pickle.SETITEM + pickle.STOP]


@contextlib.contextmanager
def reading(path: File, is_bulk: bool) -> Iterator[BinaryIO]:
    """Opens a file that a save needs. If that is missing, the save is there but damaged."""
    try:
        with path.reading(is_bulk) as file:
            yield file
    except MissingFile as error:
        raise InvalidFile(str(error)) from None


@contextlib.contextmanager
def opened(path: File, entry: Entry, is_bulk: bool = False) -> Iterator[BinaryIO]:
    """Opens a file of the right size, and blames it for any ValueError."""
    with reading(path, is_bulk) as file:
        try:
            file.seek(0, io.SEEK_END)
            if (size := file.tell()) != entry["size"]:
                raise ValueError(f"it has {size} bytes, and was saved with {entry['size']}")
            file.seek(0)
            yield file
        except InvalidFile:
            raise
        except ValueError as error:
            raise manifest.damaged(path, error) from None


def check(path: File, entry: Entry) -> None:
    """Reads a file through, and refuses it unless it is as it was saved."""
    with opened(path, entry, is_bulk=True) as file:
        check_chunks(iter(lambda: file.read(CHUNK), b""), entry["checksum"])


def check_chunks(chunks: Iterable[Any], checksum: str) -> None:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    if digest.hexdigest() != checksum:
        raise ValueError("its checksum is wrong")


def read_value(path: File, entry: Entry, name: str) -> Any:
    """Returns a catalog, or a value such as the metadata, still encoded."""
    with opened(path, entry, is_bulk=True) as file:
        check_chunks([data := file.read(entry["size"])], entry["checksum"])
        return unpickling.loads(data)[name]
