"""Saves that each stand alone in a folder, and share their unchanged files by hard links."""

import contextlib
import os
from collections.abc import Hashable, Iterable

from rltask.checkpoint import saving
from rltask.checkpoint.capture import Capture
from rltask.checkpoint.files import paths
from rltask.checkpoint.files.file import File, StrPath
from rltask.checkpoint.files.local import LocalFile
from rltask.checkpoint.format import manifest
from rltask.store import Store


class _Linked(LocalFile):
    """A file that other folders may hold too."""

    def status_of(self, name: str) -> Hashable:
        """Leaves out the time of last change, which making or deleting any link to it sets."""
        status = os.stat(str(self.beside(name)))
        return status.st_size, status.st_mtime_ns, status.st_ino


def inside(folder: StrPath, name: str) -> File:
    """Returns the manifest of such a save."""
    file = paths.inside(folder, name)
    return _Linked(file.folder, file.name) if isinstance(file, LocalFile) else file


class Deferred:
    """A save whose snapshot is taken now, for a folder that does not exist yet."""

    def __init__(self, store: Store, compression: str | None) -> None:
        self._store, self._compression, self._capture = store, compression, Capture.of(store)
        self._claims = list(self._capture.saves.values())  # Those of later saves would be ahead.

    def write(self, target: File, earlier: Iterable[File]) -> None:
        """Saves over links to the first of `earlier` that the store has written or loaded."""
        if self._claims and isinstance(target, LocalFile):
            for source in earlier:
                if names := self._names_of(source):
                    _link(source, target, names)
                    break
        saving.save(self._store, target, compression=self._compression, capture=self._capture)

    def _names_of(self, source: File) -> set[str]:
        with contextlib.suppress(OSError):
            data = manifest.read(source)
            return set[str]().union(*(c.listing.names() for c in self._claims if c.has(data)))
        return set()


def _link(source: File, target: File, names: set[str]) -> None:
    """Links a manifest, which makes the folder the store's own, and then what is left of its files.

    The save writes what is missing, so a file system without links only makes it slower.
    """
    with contextlib.suppress(OSError):
        os.link(str(source), str(target))
        for name in names:
            with contextlib.suppress(OSError):
                os.link(str(source.beside(name)), str(target.beside(name)))
