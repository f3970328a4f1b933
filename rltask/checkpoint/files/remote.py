"""Files at an fsspec URL. Object stores have no rename and no lock, so this does without both."""

import contextlib
import io
import posixpath
import re
import secrets
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, BinaryIO, Self

from rltask.checkpoint.files.file import File, overtaken
from rltask.errors import CheckpointError, Error, MissingExtra
from rltask.system import urls
from rltask.values import checks

COMMIT_SECONDS = 20.0  # A claim to commit that stays for longer was left by a killed process.
_SMALL_READ, _BULK = 64 << 10, 16 << 20  # Left to itself, fsspec fetches tens of MB at a time.
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "GenerationMismatchError")
# fsspec would end a name at any two colons, and not only at those that chain another URL.
_COLONS, _HIDDEN = re.compile(r"::(?!(\w+::)*\w+://)"), "\0"
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "created")  # As file systems call it.
# What a file's contents, and our reading of them, can raise. A client has exceptions of its own.
_PLAIN_MODULES = ("builtins", "gzip", "zlib", "struct", "pickle", "_pickle", "numpy", "rltask")


class RemoteFile(File):
    has_locks = False

    def __init__(self, url: str, system: Any, path: str) -> None:
        self._url, self._system, (self._folder, name) = url, system, posixpath.split(path)
        self._statuses: dict[str, Hashable] = {}  # One listing, which `beside` shares.
        super().__init__(urls.masked(url).rpartition("/")[0], name)

    @classmethod
    def at(cls, url: str) -> "RemoteFile":
        try:
            import fsspec
            from fsspec.implementations.cached import CachingFileSystem

            protocols, _, rest = url.partition("://")
            system, path = fsspec.url_to_fs(f"{protocols}://{_COLONS.sub(_HIDDEN, rest)}")
            while isinstance(system, CachingFileSystem):  # It would give an older save.
                system = system.fs
            return cls(url, system, path.replace(_HIDDEN, "::"))
        except ImportError as error:
            missing = MissingExtra.of("cloud", f"A {url.partition('://')[0]}:// path")
            raise MissingExtra(f"{missing} ({error})") from None
        except Exception as error:
            reason = urls.masked_as_in(url, str(error))
            raise checks.refuse("path", url, f"fsspec cannot open it: {reason}") from None

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"

    def within(self, subfolder: str) -> Self:
        folder = posixpath.join(self._folder, subfolder)
        return super().within(subfolder).changed(_folder=folder, _statuses={})

    @property
    def key(self) -> str:
        """Its path as its file system spells it."""
        return posixpath.join(self._folder, self.name)

    @contextlib.contextmanager
    def _as_os_errors(self, plain: tuple[str, ...] = ()) -> Iterator[None]:
        """Words a client's errors, without the password. Those of `plain` modules pass."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            kind = type(error)
            if kind.__module__.partition(".")[0] in plain and not isinstance(error, OSError):
                raise
            text = str(error) if isinstance(error, OSError) else f"{kind.__name__}: {error}"
            # s3fs knows this answer only in the words of Amazon's own servers.
            answer = getattr(error.__cause__, "response", None)
            code = answer.get("Error", {}).get("Code") if isinstance(answer, dict) else None
            made: type[OSError] = OSError
            if isinstance(error, FileExistsError) or {code, kind.__name__} & set(_CONFLICTS):
                made = FileExistsError
            elif isinstance(error, FileNotFoundError):
                made = FileNotFoundError
            cause = None if urls.has_secret(self._url) else error
            raise made(urls.masked_as_in(self._url, text or kind.__name__)) from cause

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        with self._as_os_errors():
            self._system.invalidate_cache()  # Or it would miss what other processes have done.
            return getattr(self._system, method)(*arguments, **options)

    @contextlib.contextmanager
    def _open(self, is_bulk: bool) -> Iterator[BinaryIO]:
        file = self._call("open", self.key, "rb", block_size=_BULK if is_bulk else _SMALL_READ)
        if isinstance(file, io.BytesIO):  # memory:// gives all readers one file, with one position.
            file = io.BytesIO(file.getvalue())
        with self._as_os_errors(_PLAIN_MODULES), file:
            yield file

    def _read(self, limit: int) -> bytes:
        info = self._call("info", self.key)
        if info["type"] == "directory":
            raise OSError(f"it is a folder. Name a file, such as {self}/task.pkl")
        # A server refuses any range of an empty file.
        return b"" if info["size"] == 0 else self._call("cat_file", self.key, start=0, end=limit)

    def _type(self) -> str | None:
        """Returns what is there, or None. fsspec's own `exists` takes any failure for a no."""
        try:
            with self._explaining():
                return str(self._call("info", self.key)["type"])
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

    def _is(self, *protocols: str) -> bool:
        own = self._system.protocol
        return not set(protocols).isdisjoint([own] if isinstance(own, str) else own)

    def make_folder(self) -> None:
        """Makes it, but not in an object store: that needs none, and its bucket is not ours."""
        if not self._is("s3", "gs", "abfs"):
            self._call("makedirs", self._folder, exist_ok=True)

    def sync_folder(self) -> None:
        """Does nothing, since an object is durable once its upload has ended."""

    def copy_to(self, target: Self) -> None:
        if self._is("s3", "gs", "abfs"):  # The server copies it.
            self._call("cp_file", self.key, target.key)
        else:
            super().copy_to(target)

    def publish(self, chunks: Iterable[Any]) -> None:
        file = self._call("open", self.key, "wb", block_size=_BULK)
        try:
            for chunk in chunks:
                with self._as_os_errors():
                    file.write(chunk)
            with self._as_os_errors():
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
        except OSError as error:
            if self.begins_with(data):  # The reply was lost, and the client may have asked again.
                return
            if isinstance(error, FileExistsError):
                raise overtaken(self) from None
            raise

    def _replace(self, data: bytes, before: bytes | None) -> None:
        import fsspec

        try:
            info, now = self._call("info", self.key), self._read(len(before or b"?"))
        except FileNotFoundError:
            info = now = None
        if now != before:
            raise FileExistsError
        # With a condition, the server refuses a request that comes late.
        if self._is("s3"):
            condition = {"IfMatch": info["ETag"]} if info else {"mode": "create"}
            self._call("pipe_file", self.key, data, **condition)
        elif self._is("gs"):
            generation = int(info["generation"]) if info else 0
            self._call("pipe_file", self.key, data, if_generation_match=generation)
        elif type(self._system).mv is fsspec.AbstractFileSystem.mv:  # That copies, and globs.
            self._call("pipe_file", self.key, data)
        else:  # With real folders, a write in place would not be atomic.
            self._call("pipe_file", self.temporary.key, data)
            self._call("mv", self.temporary.key, self.key)

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """Lets one process at a time compare and replace the manifest."""
        claim, own = self.beside(f".{self.name}.rltask-lock"), secrets.token_bytes(16)
        holder, since, start = None, 0.0, time.monotonic()
        while holder != own:
            try:
                self._call("pipe_file", claim.key, own, mode="create")
                break
            except FileExistsError:
                if time.monotonic() - start > 3 * COMMIT_SECONDS:
                    raise CheckpointError(f"Other saves keep {self} busy. Save again.") from None
            with contextlib.suppress(FileNotFoundError):
                if (seen := self._call("cat_file", claim.key)) != holder:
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
            self._call("rm_file", self.key)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
