"""The manifest: the one file that names all the others, and whose replacement commits a save."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rltask import nest
from rltask.checkpoint import files, pickles
from rltask.errors import InvalidFile
from rltask.fields import NAMES, Field
from rltask.store.schema import Schema

Manifest = dict[str, Any]

VALUE_FILES = ("metadata", "priorities", "annotations")  # Rewritten whenever they change.

_MAX_BYTES = 256 << 20
_DIGITS = 16
# The checksum is the pickle's last string. After it come MEMOIZE, SETITEMS and STOP.
_CHECKSUM = slice(-3 - _DIGITS, -3)


def dumps(contents: Manifest) -> bytes:
    head = {"format": "rltask", "version": pickles.FORMAT_VERSION}
    data = bytearray(pickle.dumps({**head, **contents, "checksum": "?" * _DIGITS}, protocol=5))
    data[_CHECKSUM] = _checksum(bytes(data))
    return bytes(data)


def _checksum(data: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(data[: _CHECKSUM.start] + data[_CHECKSUM.stop :]).encode()


def is_foreign(path: Path) -> bool:
    with files.reading(path) as file:
        return b"rltask" not in file.read(256)


def read(path: Path) -> Manifest:
    with files.reading(path) as file:
        data = file.read(256)
        if data.startswith(pickles.PART_START):
            raise InvalidFile(
                f"{path} is not a saved task, but one part of one. "
                "Give the path that was saved to, such as task.pkl."
            )
        if b"rltask" not in data:
            raise InvalidFile(f"{path} is not in rltask's format.")
        data += file.read(_MAX_BYTES)
    try:
        manifest: Manifest = pickles.loads(data)
        if manifest["format"] != "rltask":
            raise ValueError("its format is not rltask's")
        is_newer = manifest["version"] > pickles.FORMAT_VERSION
    except (ValueError, LookupError, TypeError) as error:
        raise InvalidFile(f"{path} is damaged, or is not a saved task ({error}).") from None
    if is_newer:
        raise InvalidFile(
            f"{path} has format version {manifest['version']}, and this rltask reads up to "
            f"version {pickles.FORMAT_VERSION}. Upgrade rltask to open it."
        )
    if data[_CHECKSUM] != _checksum(data):
        raise damaged(path, "its checksum is wrong")
    return manifest


def damaged(path: Path, reason: object) -> InvalidFile:
    return InvalidFile(f"{path} is damaged: {reason}. Restore it from a copy.")


def schema_to_plain(schema: Schema) -> dict[str, Any]:
    return {
        name: {
            "structure": field.structure.to_plain(),
            "columns": [(pickles.dtype_name(c.dtype), c.shape[1:]) for c in field.columns],
        }
        for name, field in schema.fields.items()
    }


def schema_from_plain(plain: dict[str, Any]) -> Schema:
    examples = {}
    for name, field in plain.items():
        structure = nest.from_plain(field["structure"])
        columns = [np.zeros((0, *shape), pickles.dtype_named(d)) for d, shape in field["columns"]]
        if name not in NAMES or not columns or len(structure.paths(name)) != len(columns):
            raise ValueError(f"the field {name!r} is not valid")
        examples[name] = Field(structure, tuple(columns))
    return Schema(examples)
