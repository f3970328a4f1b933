"""Files on a disk, and the system calls that make them durable."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, BinaryIO, Self

import filelock

from rltask.checkpoint.files.file import File, StrPath
from rltask.errors import CheckpointError, InvalidFile

LOCK_SECONDS = 600
_BUSY_SECONDS = 10 if sys.platform == "win32" else 0  # For so long may a reader be in the way.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)


class LocalFile(File):
    has_locks = True
    _model: os.stat_result | None = None  # Whose mode and group a new file gets.

    def _open(self, is_bulk: bool) -> BinaryIO:
        if not stat.S_ISREG(os.stat(str(self)).st_mode):  # Opening a pipe would wait for ever.
            raise InvalidFile(f"{self} is not a regular file, so it is not a saved task.")
        return open(str(self), "rb")

    def _read(self, limit: int) -> bytes:
        with self._open(False) as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))

    def exists(self) -> bool:
        return os.path.lexists(str(self))

    def names(self) -> set[str]:
        return set(os.listdir(self.folder))

    def status_of(self, name: str) -> Hashable:
        """Returns its size, times and inode. No program can set back the time of last change."""
        status = os.stat(f"{self.folder}/{name}")
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino

    def make_folder(self) -> None:
        if not os.path.isdir(self.folder):
            if os.path.dirname(self.folder) == self.folder:
                raise FileNotFoundError(errno.ENOENT, f"There is no drive {self.folder}")
            folder = LocalFile(*os.path.split(self.folder))
            folder.make_folder()
            if os.path.isfile(self.folder):
                raise NotADirectoryError(errno.ENOTDIR, f"{self.folder} is a file, not a folder")
            os.makedirs(self.folder, exist_ok=True)
            folder.sync_folder()

    def sync_folder(self) -> None:
        try:
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:  # Windows, and some network and FUSE file systems, offer none.
            if error.errno not in _CANNOT_SYNC:
                raise

    def delete_folder(self) -> None:
        super().delete_folder()
        os.rmdir(self.folder)

    def as_private_as(self, model: File) -> Self:
        if isinstance(model, LocalFile) and sys.platform != "win32":
            with contextlib.suppress(FileNotFoundError):
                return self.changed(_model=os.stat(str(model)))
        return self

    def copy_to(self, target: Self) -> None:
        try:
            os.link(str(self), str(target))
        except OSError:  # Not every file system has links.
            if os.path.isfile(str(self)):
                super().copy_to(target)

    def _create(self, name: str, flags: int) -> int:
        if self._model is None:
            return os.open(name, flags, 0o666)
        descriptor = os.open(name, flags, self._model.st_mode & 0o600)
        mode = self._model.st_mode & 0o777
        try:
            os.fchown(descriptor, -1, self._model.st_gid)
        except OSError:  # Its own group gets no more than everyone does.
            mode &= 0o707 | mode << 3 & 0o070
        with contextlib.suppress(OSError):  # Some file systems have one mode for all.
            os.fchmod(descriptor, mode)
        return descriptor

    def publish(self, chunks: Iterable[Any]) -> None:
        """Writes and syncs it, and only then gives it its name."""
        (temporary := self.temporary).delete()
        try:
            with open(str(temporary), "xb", opener=self._create) as file:
                file.writelines(chunks)
                file.flush()
                _sync(file.fileno())
            _replace(str(temporary), str(self))
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.delete()
            raise

    def commit(self, data: bytes, before: bytes | None) -> None:
        self.publish([data])

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(str(self))

    def locked(self) -> contextlib.AbstractContextManager[None]:
        refusal = f"Another save to {self} has taken {LOCK_SECONDS} s. Try again later."
        return locked(str(self.beside(f".{self.name}.lock")), LOCK_SECONDS, refusal)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, that leaves the bytes in the drive's cache.
        import fcntl

        with contextlib.suppress(OSError):  # Network file systems offer no more.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _replace(source: str, target: str) -> None:
    """Windows replaces no file while it is open, as in a load or a virus scanner."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.01)
    return os.replace(source, target)


@contextlib.contextmanager
def locked(path: StrPath, seconds: float, refusal: str) -> Iterator[None]:
    """Keeps out other threads and processes that lock the same file. A kill releases the lock."""
    if not os.path.exists(path):  # Whoever may write in the folder must be able to lock it.
        writers = os.stat(os.path.dirname(path)).st_mode & 0o022
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            os.chmod(path, 0o600 | writers | writers << 1)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(seconds, poll_interval=0.005)
    except filelock.Timeout:
        raise CheckpointError(refusal) from None
    try:
        yield
    finally:
        lock.release()
