"""The manifest: the one file that names all the others, and whose replacement commits a save."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import pickles, unpickling, upgrade
from rltask.errors import CheckpointError, InvalidFile, Unfit
from rltask.store import Schema
from rltask.values import checks, dtypes, nest
from rltask.values.fields import GAPS, MARKS, NAMES, Field, marked
from rltask.values.keys import MAX_SHARDS

Manifest = dict[str, Any]

VALUE_FILES = ("metadata", "priorities", "annotations", "writers")
PATCHED = ("priorities", "annotations")  # The other values are rewritten whenever they change.
MAX_BYTES = 256 << 20
# What code raises when it takes a file's contents for something that they are not.
NONSENSE = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError

_ONE_NUMBER = {"rewards": "float32", "returns": "float32", GAPS: "float64"} | dict.fromkeys(
    MARKS.values(), "bool"
)
_HEAD, _FIRST_READ, _DIGITS = 256, 64 << 10, 16
# The checksum is the pickle's last string. After it come MEMOIZE, SETITEMS and STOP.
_CHECKSUM = slice(-3 - _DIGITS, -3)


class TooNew(InvalidFile):
    """A sound manifest of a later release."""


def dumps(contents: Manifest) -> bytes:
    head = {"format": "rltask", "version": pickles.FORMAT_VERSION}
    data = bytearray(pickle.dumps({**head, **contents, "checksum": "?" * _DIGITS}, protocol=5))
    data[_CHECKSUM] = _checksum(bytes(data))
    if len(data) > unpickling.MAX_OPCODES:  # Only then can a load find it beyond its limits.
        try:
            unpickling.loads(bytes(data[:MAX_BYTES]))
        except ValueError:
            raise CheckpointError(
                f"The list of saved files would take {len(data):,} bytes, too many to load. "
                "Save to a new path, which makes one part of each epoch."
            ) from None
    return bytes(data)


def _checksum(data: bytes) -> bytes:
    digest = xxhash.xxh3_64(memoryview(data)[: _CHECKSUM.start])
    digest.update(data[_CHECKSUM.stop :])
    return digest.hexdigest().encode()


def is_foreign(data: bytes) -> bool:
    return b"rltask" not in data[:_HEAD]


def read(path: File) -> bytes:
    """Returns a manifest's bytes, or the start of any other file."""
    data = path.read(_FIRST_READ)
    is_all = len(data) < _FIRST_READ or is_foreign(data) or data.startswith(pickles.PART_START)
    return data if is_all else path.read(MAX_BYTES)


def parse(path: File, data: bytes) -> Manifest:
    """Returns what it says, in the form of the newest version."""
    if data.startswith(pickles.PART_START):
        raise InvalidFile(
            f"{path} is not a saved task, but one part of one. "
            "Give the path that was saved to, such as task.pkl."
        )
    if is_foreign(data):
        raise InvalidFile(f"{path} is not in rltask's format.")
    is_intact = data[_CHECKSUM] == _checksum(data)
    try:
        manifest: Manifest = unpickling.loads(data)
        if manifest["format"] != "rltask":
            raise ValueError("its format is not rltask's")
        version = checks.integer("version", manifest["version"])
    except (ValueError, LookupError, TypeError) as error:
        raise InvalidFile(f"{path} is damaged, or is not a saved task ({error}).") from None
    if version > pickles.FORMAT_VERSION:
        raise (TooNew if is_intact else InvalidFile)(
            f"{path} has format version {version}, and this rltask reads up to version "
            f"{pickles.FORMAT_VERSION}. Upgrade rltask to open it"
            + ("." if is_intact else ", unless it is damaged, as its checksum suggests.")
        )
    if not is_intact:
        raise damaged(path, "its checksum is wrong")
    with blaming(path):
        return upgrade.manifest(manifest)


def stores_of(contents: Manifest) -> list[Manifest]:
    """Returns what a manifest says of each shard, or of its one store."""
    if "shards" not in contents:
        return [contents]
    checks.integer("shards", len(contents["shards"]), most=MAX_SHARDS)
    return list(contents["shards"])


def clock_of(described: dict[str, Any]) -> int:
    """Returns the sequence number after the steps of a manifest, or of a part's entry."""
    _, clock = described["stamps"]
    return int(clock)


def damaged(path: object, reason: object) -> InvalidFile:
    return InvalidFile(
        f"{path} is damaged: {reason}. Restore it from a copy, or see what `rltask recover` saves."
    )


@contextlib.contextmanager
def blaming(path: object) -> Iterator[None]:
    """Reports by name a manifest whose checksum is right, but whose contents make no sense."""
    try:
        yield
    except (CheckpointError, Unfit):
        raise
    except MemoryError as error:
        raise CheckpointError(
            f"{path} does not fit in memory: {str(error) or 'an allocation failed'}. Give "
            "ReplayStore.load one of mmap=True, compression='zstd' and directory='some/folder'."
        ) from None
    except NONSENSE as error:
        raise damaged(path, f"its contents are not valid ({checks.brief(error)})") from error


def schema_to_plain(schema: Schema) -> dict[str, Any]:
    return {
        name: {
            "structure": field.structure.to_plain(),
            "columns": [(pickles.dtype_name(c.dtype), c.shape[1:]) for c in field.columns],
        }
        for name, field in schema.fields.items()
    }


def schema_of(contents: Manifest) -> Schema:
    examples = {}
    for name, field in contents["schema"].items():
        structure = nest.from_plain(field["structure"])
        columns = [np.zeros((0, *shape), pickles.dtype_named(d)) for d, shape in field["columns"]]
        if name not in NAMES or not columns or len(structure.paths(name)) != len(columns):
            raise ValueError(f"the field {name!r} is not valid")
        dtype = _ONE_NUMBER.get(name)
        if dtype and (structure, columns[0].dtype, columns[0].ndim) != (nest.LEAF, dtype, 1):
            raise ValueError(f"its {name} are not {dtype}")
        examples[name] = Field(structure, tuple(columns))
    schema = Schema(marked(examples), dtypes.checked(contents["settings"]["dtypes"]))
    if [c.dtype for c in schema.columns] != [c.dtype for c in Schema(marked(examples)).columns]:
        raise ValueError("its columns do not have its dtypes")
    return schema
