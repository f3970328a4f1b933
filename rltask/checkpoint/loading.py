"""Loading: one whole version of a save, whatever other processes are doing to it."""

import contextlib
import sys
from collections.abc import Callable
from typing import TypeVar

from rltask.checkpoint import ownership, restoring, trax
from rltask.checkpoint.files import paths
from rltask.checkpoint.files.file import File, StrPath
from rltask.checkpoint.format import manifest
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.restoring import Access, Unmappable
from rltask.errors import CheckpointError, Unfit
from rltask.store import Lineage, Store, merge, restored, tier

Result = TypeVar("Result")

_ATTEMPTS = 5


def load(
    path: StrPath | File,
    access: Access = Access.READ,
    seed: int = 0,
    choice: tier.Choice = tier.checked,
) -> Store:
    """Returns a saved store, which may then save over it. `seed` is for Trax's, which have none."""
    source = paths.resolve(path)
    if access is Access.MAP and sys.platform == "win32":
        raise Unfit("mmap=True, but Windows is not supported. Load it without mmap.", "mmap")

    def read(data: bytes) -> Store:
        if not manifest.is_foreign(data):
            return owning(whole(source, manifest.parse(source, data), access, choice), source, data)
        if access is Access.MAP:
            raise Unmappable(source, "is not in rltask's format")
        (store := trax.load(source, seed)).set_tier(choice(None))
        return owning(store, source, data)

    # Until its bytes are checked, a mapped part could be a later one of the same name.
    return consistently(source, read, is_sound=lambda _: access is not Access.MAP)


def owning(store: Store, source: File, data: bytes) -> Store:
    """Notes that a store was loaded from this manifest."""
    ownership.claim_on(Lineage.of(store).saves, source).add(data)
    return store


def whole(
    source: File, contents: Manifest, access: Access, choice: tier.Choice = tier.checked
) -> Store:
    if "shards" not in contents:
        return restoring.restore(source, contents, access, choice)
    if access is Access.MAP:
        raise Unmappable(source, "was saved in shards")
    return share_of(source, contents, 0, 1, choice)


def share_of(
    source: File, contents: Manifest, at: int, of: int, choice: tier.Choice = tier.checked
) -> Store:
    """Returns one of so many shares of a save's trajectories, under new keys."""
    store = restored(*restoring.without_steps(source, contents, choice))
    sources = [restoring.restore(source, own, Access.SCAN) for own in manifest.stores_of(contents)]
    merge(store, sources, at, of)
    return store


def head_of(source: File, contents: Manifest) -> Store:
    """Returns a store with all of a save but its steps."""
    return restored(*restoring.without_steps(source, contents))


def consistently(
    source: File,
    read: Callable[[bytes], Result],
    is_sound: Callable[[Result], bool] = lambda _: True,
) -> Result:
    """Reads a save by its manifest's bytes, and again if a failure may be due to a later save.

    After the first try, it has saves put off their deletions.
    """
    for attempt in range(_ATTEMPTS):
        with source.undisturbed() if attempt else contextlib.nullcontext():
            data = manifest.read(source)
            try:
                with manifest.blaming(source):
                    result = read(data)
            except CheckpointError:
                if manifest.read(source) == data:
                    raise
                continue
            if is_sound(result) or manifest.read(source) == data:
                return result
    raise CheckpointError(
        f"{source} was saved anew during each of {_ATTEMPTS} tries to read it. "
        "Pause the process that saves, or give this one the right to write there."
    )
