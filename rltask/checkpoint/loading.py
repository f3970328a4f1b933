"""Loading: one whole version of a save, whatever other processes are doing to it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from rltask import checks
from rltask.checkpoint import manifest, paths, restoring, trax
from rltask.checkpoint.files import File, StrPath
from rltask.checkpoint.manifest import Manifest
from rltask.checkpoint.restoring import Access, Unmappable
from rltask.errors import CheckpointError, InvalidFile, MissingFile
from rltask.store import merging
from rltask.store.engine import Engine

Result = TypeVar("Result")

_ATTEMPTS = 5


def load(
    path: StrPath | File, unsaved: trax.Unsaved | None = None, access: Access = Access.READ
) -> tuple[Engine, dict[str, Any] | None]:
    """Returns a saved store, and its task's plain values if a task saved it."""
    source = paths.resolve(path)

    def read(data: bytes) -> tuple[Engine, dict[str, Any] | None]:
        if manifest.is_foreign(data):
            if access is Access.MAP:
                raise Unmappable(source, "is not in rltask's format")
            return trax.load(source, unsaved or trax.Unsaved())
        contents = manifest.parse(source, data)
        return whole(source, contents, access), contents["task"]

    # With no checksum to notice it, a mapped part could be a later one of the same name.
    return consistently(source, read, is_sound=lambda _: access is not Access.MAP)


def whole(source: File, contents: Manifest, access: Access) -> Engine:
    if "shards" not in contents:
        return restoring.restore(source, contents, access)
    if access is Access.MAP:
        raise Unmappable(source, "was saved in shards")
    return share_of(source, contents, 0, 1)


def share_of(source: File, contents: Manifest, at: int, of: int) -> Engine:
    """Returns one of so many shares of a save's trajectories, under new keys."""
    engine = head_of(source, contents)
    sources = [restoring.restore(source, own, Access.SCAN) for own in manifest.stores_of(contents)]
    merging.fill(engine, sources, at, of)
    return engine


def head_of(source: File, contents: Manifest) -> Engine:
    """Returns an engine with all of a save but its steps."""
    engine = restoring.empty_engine(contents)
    engine.metadata = dict(restoring.read_value(source, contents, "metadata") or {})
    engine.storage.next_id = checks.integer("next_id", contents.get("next_id", 1), most=2**56)
    return engine


def consistently(
    source: File,
    read: Callable[[bytes], Result],
    is_sound: Callable[[Result], bool] = lambda _: True,
) -> Result:
    """Reads a save by its manifest's bytes, and again if a failure may be due to a later save.

    The first try holds up nobody. The others have saves wait, or put off their deletions.
    """
    for attempt in range(_ATTEMPTS):
        with source.undisturbed() if attempt else contextlib.nullcontext():
            data = manifest.read(source)
            try:
                with blaming(source):
                    result = read(data)
            except (InvalidFile, MissingFile):
                if manifest.read(source) == data:
                    raise
                continue
            if is_sound(result) or manifest.read(source) == data:
                return result
    raise CheckpointError(
        f"{source} was saved anew during each of {_ATTEMPTS} tries to read it. "
        "Pause the process that saves, or give this one the right to write there."
    )


@contextlib.contextmanager
def blaming(path: object) -> Iterator[None]:
    """Reports by name a manifest whose checksum is right, but whose contents make no sense."""
    try:
        yield
    except (CheckpointError, Unmappable):
        raise
    except MemoryError as error:
        raise CheckpointError(
            f"{path} does not fit in memory: {str(error) or 'an allocation failed'}. If it is "
            "not compressed, draw from it in place: ReplayStore.load(path, mmap=True)."
        ) from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as e:
        raise manifest.damaged(path, f"its contents are not valid ({checks.brief(e)})") from e
