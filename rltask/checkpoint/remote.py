"""Files at an fsspec URL. Object stores have no rename and no lock, so this does without both."""

import contextlib
import io
import posixpath
import re
import secrets
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, BinaryIO

from rltask import checks
from rltask.checkpoint.files import TEMPORARY, File, How
from rltask.errors import CheckpointError, Error, MissingExtra

COMMIT_SECONDS = 20.0  # A claim to commit that stays for longer was left by a killed process.
_READ_SECONDS = 3600  # For so long can a load have deletions put off.
_SMALL_READ, _BULK = 64 << 10, 16 << 20
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict")
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "created")  # As file systems call it.


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each file system's client has exceptions of its own."""
    try:
        yield
    except OSError as error:  # s3fs knows this answer only in the words of Amazon's own servers.
        answer = getattr(error.__cause__, "response", None)
        if isinstance(answer, dict) and answer.get("Error", {}).get("Code") in _CONFLICTS:
            raise FileExistsError(*error.args) from error
        raise
    except Error:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


class RemoteFile(File):
    has_locks = False

    def __init__(self, url: str, system: Any, path: str) -> None:
        shown = re.sub(r"(?<=://)[^/@]*@", "", url)  # Without a password.
        self._system, (self._folder, name) = system, posixpath.split(path)
        self._statuses: dict[str, Hashable] = {}  # One listing, which `beside` shares.
        super().__init__(shown.rpartition("/")[0], name)

    @classmethod
    def at(cls, url: str) -> "RemoteFile":
        try:
            import fsspec

            return cls(url, *fsspec.url_to_fs(url))
        except ImportError as error:
            missing = MissingExtra.of("cloud", f"A {url.partition('://')[0]}:// path")
            raise MissingExtra(f"{missing} ({error})") from None
        except Exception as error:
            raise checks.refuse("path", url, f"fsspec cannot open it: {error}") from None

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def _path(self) -> str:
        return posixpath.join(self._folder, self.name)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        with _as_os_errors():
            self._system.invalidate_cache()  # Or it would miss what other processes have done.
            return getattr(self._system, method)(*arguments, **options)

    def _open(self, how: How) -> BinaryIO:
        if how == "at once":
            return io.BytesIO(self._call("cat_file", self._path))
        info = self._call("info", self._path)
        if info["type"] == "directory":
            raise OSError(f"it is a folder. Name a file, such as {self}/task.pkl")
        return io.BufferedReader(
            _Ranges(self, info["size"]), _BULK if how == "bulk" else _SMALL_READ
        )

    def _type(self) -> str | None:
        """fsspec's own `exists` takes any failure for a no."""
        try:
            return str(self._call("info", self._path)["type"])
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_folder(self) -> bool:
        return self._type() == "directory"

    def names(self) -> set[str]:
        self._statuses.clear()
        with contextlib.suppress(FileNotFoundError):
            for info in self._call("ls", self._folder, detail=True):
                version = next(filter(None, map(info.get, _VERSION_KEYS)), None)
                self._statuses[posixpath.basename(info["name"])] = info["size"], version
        return set(self._statuses)

    def status_of(self, name: str) -> Hashable:
        if name not in self._statuses and name not in self.names():
            raise FileNotFoundError(name)
        return self._statuses[name]

    def folder_time(self) -> Hashable:
        return object()  # There is none, so every save lists the folder.

    def make_folder(self) -> None:
        """An object store needs no folder, and its bucket is not ours to make."""
        if not {"s3", "gs", "gcs", "abfs"} & self._protocols():
            self._call("makedirs", self._folder, exist_ok=True)

    def _protocols(self) -> set[str]:
        own = self._system.protocol
        return {own} if isinstance(own, str) else set(own)

    def sync_folder(self) -> None:
        """An object is durable once its upload has ended."""

    def publish(self, chunks: Iterable[Any]) -> None:
        file = self._call("open", self._path, "wb", block_size=_BULK)
        try:
            for chunk in chunks:
                with _as_os_errors():
                    file.write(chunk)
            with _as_os_errors():
                file.close()
        except BaseException:
            with contextlib.suppress(Exception):  # Closing it would publish what there is of it.
                file.closed = True
                file.discard()
            raise

    def commit(self, data: bytes, before: bytes | None) -> None:
        try:
            with self._claimed():
                self._replace(data, before)
        except FileExistsError:
            raise CheckpointError(
                f"Another process saved to {self} during this save, which is given up. "
                "Give each a path of its own, or save again to replace what that one saved."
            ) from None

    def _replace(self, data: bytes, before: bytes | None) -> None:
        try:
            tag, now = (
                self._call("info", self._path).get("ETag"),
                self._call("cat_file", self._path),
            )
        except FileNotFoundError:
            tag = now = None
        # Of a file that is not a manifest, only the start has been read.
        if now != before and not (now and before and now.startswith(before)):
            raise FileExistsError
        if "s3" in self._protocols():  # The server then refuses a request that comes late.
            condition = {"IfMatch": tag} if tag else {"mode": "create"}
            self._call("pipe_file", self._path, data, **condition)
        else:  # This is atomic with real folders too, as a write in place would not be.
            temporary = self.beside(TEMPORARY.format(self.name))._path
            self._call("pipe_file", temporary, data)
            self._call("mv", temporary, self._path)

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """Lets one process at a time compare and replace the manifest."""
        claim, own = self.beside(f".{self.name}.rltask-lock"), secrets.token_bytes(16)
        holder, since, start = None, 0.0, time.monotonic()
        while holder != own:
            try:
                self._call("pipe_file", claim._path, own, mode="create")
                break
            except FileExistsError:
                if time.monotonic() - start > 3 * COMMIT_SECONDS:
                    raise CheckpointError(f"Other saves keep {self} busy. Save again.") from None
            with contextlib.suppress(FileNotFoundError):
                if (seen := self._call("cat_file", claim._path)) != holder:
                    holder, since = seen, time.monotonic()
                elif time.monotonic() - since > COMMIT_SECONDS:
                    claim.delete()
            time.sleep(0.05)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                claim.delete()

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", self._path)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        until = int(time.time()) + _READ_SECONDS
        notice = self.beside(f".{self.name}.rltask-read.{until}.{secrets.token_hex(4)}")
        with contextlib.suppress(OSError):  # One who may only read has to take their chance.
            self._call("pipe_file", notice._path, b"")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                notice.delete()

    def is_being_read(self) -> bool:
        pattern = re.compile(rf"\.{re.escape(self.name)}\.rltask-read\.(\d+)\.\w+")
        for notice in filter(None, map(pattern.fullmatch, self.names())):
            if int(notice[1]) > time.time():
                return True
            self.beside(notice[0]).delete()
        return False


class _Ranges(io.RawIOBase):
    """Reads just the bytes that are asked for, where fsspec's own files fetch tens of MB."""

    def __init__(self, file: RemoteFile, size: int) -> None:
        self._file, self._size, self._at = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        if (end := min(self._at + len(buffer), self._size)) <= self._at:
            return 0
        data = self._file._call("cat_file", self._file._path, start=self._at, end=end)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
