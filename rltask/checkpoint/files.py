"""The file operations that make a save durable."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rltask import checks
from rltask.errors import CheckpointError, InvalidFile, MissingFile

StrPath = str | os.PathLike[str]

TRAX_FILE = "trajectories.pkl"  # What Trax's agents call their saved task.


def resolve(path: StrPath) -> Path:
    """Follows links, since a task's other files lie beside the real one."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise checks.refuse("path", path, "it must name a file, such as 'run/task.pkl'.")
    if "://" in text:
        raise checks.refuse("path", path, "URLs are not supported. Give a local path.")
    result = Path(os.path.realpath(os.path.expanduser(text)))
    if text.endswith(("/", os.sep)) or os.path.isdir(result):
        example = os.path.join(text, Path(find(text)).name if result.is_dir() else "task.pkl")
        raise InvalidFile(f"{text} is a folder, not a saved task. Name a file: {example}")
    return result


def find(path: StrPath) -> StrPath:
    """Returns the saved task in a run's folder, be it ours or Trax's. Any other path is kept."""
    folder = Path(os.path.expanduser(path))
    if not (os.fspath(path) and folder.is_dir()):
        return path
    ours, theirs = folder / "task.pkl", folder / TRAX_FILE
    return theirs if theirs.exists() and not ours.exists() else ours


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Opens a file, and reports any failure by its name."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise InvalidFile(f"{path} is not a regular file, so it is not a saved task.")
        with open(path, "rb") as file:
            yield file
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise MissingFile(
            f"{path} is missing. Check the path; a saved task needs all of its files."
        ) from None
    except OSError as error:
        raise CheckpointError(error.errno, f"Cannot read {path}: {error.strerror}") from error


def temporary_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.rltask-tmp")


def publish(path: Path, chunks: Iterable[Any], temporary: Path | None = None) -> None:
    """Writes and syncs a file, and only then gives it its name."""
    temporary = temporary or temporary_for(path)
    temporary.unlink(missing_ok=True)
    try:
        with open(temporary, "xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def sync_folder(folder: Path) -> None:
    """Makes the names in a folder durable."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


@contextlib.contextmanager
def locked(path: Path, seconds: float, refusal: str) -> Iterator[None]:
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
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise CheckpointError(refusal) from None
                time.sleep(0.01)
                continue
            except OSError:
                pass  # Some network file systems have no such lock. Saving matters more.
            break
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child would keep the lock past `close`.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
