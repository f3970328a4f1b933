"""Files on a disk, and the system calls that make them durable."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, BinaryIO

from rltask.checkpoint.files import TEMPORARY, File, How, StrPath
from rltask.errors import CheckpointError, InvalidFile

LOCK_SECONDS = 600


class LocalFile(File):
    has_locks = True

    def _open(self, how: How) -> BinaryIO:
        if not stat.S_ISREG(os.stat(str(self)).st_mode):  # Opening a pipe would wait for ever.
            raise InvalidFile(f"{self} is not a regular file, so it is not a saved task.")
        return open(str(self), "rb")

    def exists(self) -> bool:
        return os.path.lexists(str(self))

    def names(self) -> set[str]:
        return set(os.listdir(self.folder))

    def status_of(self, name: str) -> Hashable:
        status = os.stat(f"{self.folder}/{name}")
        return status.st_size, status.st_mtime_ns

    def folder_time(self) -> Hashable:
        return os.stat(self.folder).st_mtime_ns

    def make_folder(self) -> None:
        if not os.path.isdir(self.folder):
            folder = LocalFile(*os.path.split(self.folder))
            folder.make_folder()
            if os.path.isfile(self.folder):
                raise NotADirectoryError(errno.ENOTDIR, f"{self.folder} is a file, not a folder")
            os.makedirs(self.folder, exist_ok=True)
            folder.sync_folder()

    def sync_folder(self) -> None:
        if sys.platform != "win32":
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def publish(self, chunks: Iterable[Any]) -> None:
        """Writes and syncs it, and only then gives it its name."""
        temporary = LocalFile(self.folder, TEMPORARY.format(self.name))
        temporary.delete()
        try:
            with open(str(temporary), "xb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            os.replace(str(temporary), str(self))
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.delete()
            raise

    def commit(self, data: bytes, before: bytes | None) -> None:
        self.publish([data])

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(str(self))

    def locked(self, is_shared: bool = False) -> contextlib.AbstractContextManager[None]:
        refusal = (
            f"Another save or load in {self.folder} has taken {LOCK_SECONDS} s. Try again later."
        )
        return locked(self.folder, LOCK_SECONDS, refusal, is_shared)

    def undisturbed(self) -> contextlib.AbstractContextManager[None]:
        return self.locked(is_shared=True)


@contextlib.contextmanager
def locked(path: StrPath, seconds: float, refusal: str, is_shared: bool = False) -> Iterator[None]:
    """Keeps other threads and processes out of a file or folder. A kill releases the lock."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        deadline = time.monotonic() + seconds
        while True:
            try:
                fcntl.flock(
                    descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
                )
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise CheckpointError(refusal) from None
                time.sleep(0.002)
                continue
            except OSError:
                pass  # Some network file systems have no such lock. Saving matters more.
            break
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child would keep the lock past `close`.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
