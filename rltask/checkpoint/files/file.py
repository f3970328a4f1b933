"""A file of a saved task, wherever it lies: all that saving and loading ask of a file system."""

import abc
import contextlib
import os
import re
import secrets
import time
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, BinaryIO, Self

from rltask.checkpoint.format.compression import CHUNK
from rltask.errors import CheckpointError, MissingFile

StrPath = str | os.PathLike[str]

TEMPORARY = ".{}.rltask-tmp"  # What a file is called while it is written.
TRAX_FILE = "trajectories.pkl"  # What Trax's agents call their saved task.
_READ_SECONDS = 3600  # For so long can a load have deletions put off.


class File(abc.ABC):
    """A name in a folder. Every failure is an OSError."""

    # Whether `locked` keeps other savers out. If not, `commit` refuses the second of two.
    has_locks: bool

    def __init__(self, folder: str, name: str) -> None:
        self.folder, self.name = folder, name

    def __str__(self) -> str:
        return os.path.join(self.folder, self.name)

    def changed(self, **attributes: Any) -> Self:
        """Returns a copy with these attributes."""
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | attributes
        return other

    def beside(self, name: str) -> Self:
        """Returns another file of the folder.

        The name may come from a manifest. Raises ValueError if it leads out of the folder, or could
        drive a terminal.
        """
        is_odd = "Cc" in map(unicodedata.category, set(name) - set(self.name))
        if is_odd or name in ("", ".", "..") or name != os.path.basename(name):
            raise ValueError(f"{name[:200]!r} is not a file's name")
        return self.changed(name=name)

    @property
    def temporary(self) -> Self:
        return self.beside(TEMPORARY.format(self.name))

    def within(self, subfolder: str) -> Self:
        """Returns the file of this name in a folder beside it."""
        return self.changed(folder=str(self.beside(subfolder)))

    def as_private_as(self, model: "File") -> Self:
        """Returns this file, such that new ones here get another's permissions, if that has any."""
        return self

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except FileNotFoundError:
            raise MissingFile(
                f"{self} is missing. Check the path. If a save has lost a file, see what "
                "`rltask recover` gets out of the rest."
            ) from None
        except OSError as error:
            raise failure(f"Cannot read {self}", error) from error

    @contextlib.contextmanager
    def reading(self, is_bulk: bool = False) -> Iterator[BinaryIO]:
        """Opens it, to read a little or all of it, and reports any failure by its name."""
        with self._explaining(), self._open(is_bulk) as file:
            yield file

    def read(self, limit: int) -> bytes:
        """Returns up to so many bytes, all of one version of a file that may be replaced."""
        with self._explaining():
            return self._read(limit)

    def begins_with(self, start: bytes) -> bool:
        with contextlib.suppress(OSError):
            return self.read(len(start)) == start
        return False

    def copy_to(self, target: Self) -> None:
        with self.reading(is_bulk=True) as file:
            target.as_private_as(self).publish(iter(lambda: file.read(CHUNK), b""))

    @abc.abstractmethod
    def _open(self, is_bulk: bool) -> contextlib.AbstractContextManager[BinaryIO]: ...

    @abc.abstractmethod
    def _read(self, limit: int) -> bytes: ...

    @abc.abstractmethod
    def exists(self) -> bool: ...

    @abc.abstractmethod
    def names(self) -> set[str]:
        """Returns those of all the folder's files."""

    @abc.abstractmethod
    def status_of(self, name: str) -> Hashable:
        """Returns something that changes if that file of the folder is touched."""

    @abc.abstractmethod
    def make_folder(self) -> None: ...

    @abc.abstractmethod
    def sync_folder(self) -> None:
        """Makes the names in the folder durable."""

    def delete_folder(self) -> None:
        for name in self.names():
            self.beside(name).delete()

    @abc.abstractmethod
    def publish(self, chunks: Iterable[Any]) -> None:
        """Writes it durably."""

    @abc.abstractmethod
    def commit(self, data: bytes, before: bytes | None) -> None:
        """Replaces it in one step. Call it while `locked`, having read `before` from its start."""

    @abc.abstractmethod
    def delete(self) -> None: ...

    @abc.abstractmethod
    def locked(self) -> contextlib.AbstractContextManager[None]:
        """For a save: keeps others from saving to this path, if it `has_locks`."""

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """For a load: keeps saves from deleting what the manifest names. It holds up none."""
        until = int(time.time()) + _READ_SECONDS
        notice = self.beside(f".{self.name}.rltask-read.{until}.{secrets.token_hex(4)}")
        try:
            with contextlib.suppress(OSError):  # One who may only read has to take their chance.
                notice.publish([])
            yield
        finally:
            with contextlib.suppress(OSError):
                notice.delete()

    def is_being_read(self) -> bool:
        """Says whether a load has asked to be `undisturbed`, and this save should delete later."""
        pattern = re.compile(rf"\.{re.escape(self.name)}\.rltask-read\.(\d+)\.\w+")
        for notice in filter(None, map(pattern.fullmatch, self.names())):
            if int(notice[1]) > time.time():
                return True
            self.beside(notice[0]).delete()
        return False


def failure(doing: str, error: OSError, remedy: str = "") -> CheckpointError:
    message = f"{doing}: {str(error.strerror or error).rstrip('.')}.{remedy and ' '}{remedy}"
    return CheckpointError(*filter(None, [error.errno, message]))


def overtaken(path: File) -> CheckpointError:
    return CheckpointError(
        f"Another process saved to {path} during this save, which is given up. "
        "Give each a path of its own, or save again to set that one's save aside."
    )
