"""A file of a saved task, wherever it lies: all that saving and loading ask of a file system."""

import abc
import contextlib
import os
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, BinaryIO, Literal, Self

from rltask.errors import CheckpointError, MissingFile

StrPath = str | os.PathLike[str]
# What will be read: a little, all of it, or all of one version of a file that may be replaced.
How = Literal["start", "bulk", "at once"]

TEMPORARY = ".{}.rltask-tmp"  # What a file is called while it is written.
TRAX_FILE = "trajectories.pkl"  # What Trax's agents call their saved task.


class File(abc.ABC):
    """A name in a folder. Every failure is an OSError."""

    # Whether `locked` keeps other savers out. If not, `commit` refuses the second of two.
    has_locks: bool

    def __init__(self, folder: str, name: str) -> None:
        self.folder, self.name = folder, name

    def __str__(self) -> str:
        return os.path.join(self.folder, self.name)

    def beside(self, name: str) -> Self:
        """Returns another file of the folder. Raises ValueError if the name leads out of it."""
        if name in ("", ".", "..") or name != os.path.basename(name) or not name.isprintable():
            raise ValueError(f"{name[:200]!r} is not a file's name")
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | {"name": name}
        return other

    @contextlib.contextmanager
    def reading(self, how: How = "start") -> Iterator[BinaryIO]:
        """Opens it, and reports any failure by its name."""
        try:
            with self._open(how) as file:
                yield file
        except CheckpointError:
            raise
        except FileNotFoundError:
            raise MissingFile(
                f"{self} is missing. Check the path. If a save has lost a file, see what "
                "`rltask recover` gets out of the rest."
            ) from None
        except OSError as error:
            raise failure(f"Cannot read {self}", error) from error

    def begins_with(self, start: bytes) -> bool:
        with contextlib.suppress(OSError), self.reading() as file:
            return file.read(len(start)) == start
        return False

    @abc.abstractmethod
    def _open(self, how: How) -> BinaryIO: ...

    @abc.abstractmethod
    def exists(self) -> bool: ...

    @abc.abstractmethod
    def names(self) -> set[str]:
        """Returns those of all the folder's files."""

    @abc.abstractmethod
    def status_of(self, name: str) -> Hashable:
        """Returns something that changes if that file of the folder is touched."""

    @abc.abstractmethod
    def folder_time(self) -> Hashable:
        """Returns something that changes if a file comes or goes."""

    @abc.abstractmethod
    def make_folder(self) -> None: ...

    @abc.abstractmethod
    def sync_folder(self) -> None:
        """Makes the names in the folder durable."""

    @abc.abstractmethod
    def publish(self, chunks: Iterable[Any]) -> None:
        """Writes it durably."""

    @abc.abstractmethod
    def commit(self, data: bytes, before: bytes | None) -> None:
        """Replaces it in one step. Call it while `locked`, having read `before` from it."""

    @abc.abstractmethod
    def delete(self) -> None: ...

    @abc.abstractmethod
    def locked(self) -> contextlib.AbstractContextManager[None]:
        """For a save: keeps others out of the folder, if it `has_locks`."""

    @abc.abstractmethod
    def undisturbed(self) -> contextlib.AbstractContextManager[None]:
        """For a load: keeps saves from deleting what the manifest names."""

    def is_being_read(self) -> bool:
        """Says whether a load has asked to be `undisturbed`, and this save should delete later."""
        return False


def failure(doing: str, error: OSError, remedy: str = "") -> CheckpointError:
    message = f"{doing}: {str(error.strerror or error).rstrip('.')}.{remedy and ' '}{remedy}"
    return CheckpointError(*filter(None, [error.errno, message]))
