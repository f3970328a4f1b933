"""Saving: write what is new, commit by replacing the manifest, then delete what is old."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from rltask import checks
from rltask.checkpoint import compression as codecs
from rltask.checkpoint import files, manifest, parts, paths, pickles
from rltask.checkpoint.capture import Capture, TaskState
from rltask.checkpoint.drafting import Draft
from rltask.checkpoint.files import File, StrPath
from rltask.checkpoint.listing import Listing
from rltask.checkpoint.manifest import Manifest
from rltask.errors import CheckpointError, InvalidFile
from rltask.store.engine import Engine

# Has each shard call `write_shard`, and returns what they do.
WriteShards = Callable[[], Sequence[tuple[Manifest, set[str]]]]


def save(
    engine: Engine,
    path: StrPath | File,
    task: TaskState | None = None,
    *,
    wait: bool = True,
    compression: str | None = None,
    shards: WriteShards | None = None,
) -> Future[None] | None:
    """Saves a store, and beside it a task's plain values. If this raises, the last save stands."""
    target, compression = paths.resolve(path), codecs.checked(compression)
    wait = checks.flag("wait", wait)
    with _turn(engine):
        if earlier := engine.background_save:
            error, engine.background_save = earlier.exception(), None
            if error:
                raise CheckpointError(
                    f"The last save, in the background, failed: {error} "
                    "This call has saved nothing, and the next will try again."
                ) from error
        if wait:
            _save(engine, target, compression, _live(engine, task), shards)
            return None
        with engine.lock:
            capture = Capture.of(engine, task, freeze=True)
        future = engine.background_save = _in_background(
            lambda: _save(engine, target, compression, contextlib.nullcontext(capture))
        )
        return future


@contextlib.contextmanager
def _turn(engine: Engine) -> Iterator[None]:
    with engine.save_lock:
        if engine.is_saving:  # Waiting for the save that it interrupted would never end.
            raise CheckpointError(
                "This thread is saving the store already. In a signal handler, set a flag, "
                "and save once the handler has returned."
            )
        try:
            engine.is_saving = True
            yield
        finally:
            engine.is_saving = False


@contextlib.contextmanager
def _live(engine: Engine, task: TaskState | None) -> Iterator[Capture]:
    with engine.lock:
        yield Capture.of(engine, task, freeze=False)


def _in_background(action: Callable[[], None]) -> Future[None]:
    """The thread is no daemon, so Python waits for it before it exits."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            action()
        except BaseException as error:
            # If no save follows and nobody asks the future, this is all that tells of it.
            logging.getLogger("rltask").error("A save in the background failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="rltask-save", daemon=False).start()
    return future


@contextlib.contextmanager
def _reporting(path: File) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise files.failure(f"Cannot save {path}", error, "Fix that and save again.") from error


def _save(
    engine: Engine,
    path: File,
    compression: str | None,
    capturing: contextlib.AbstractContextManager[Capture],
    shards: WriteShards | None = None,
) -> None:
    with _reporting(path):
        path.make_folder()
    with _reporting(path), path.locked():
        before = _read_old(path)
        # It is given back only by a save that ends well.
        listing, engine.last_save = engine.last_save, None
        if not (listing and listing.manifest == (str(path), before)) or shards:
            listing = Listing.read(path, before)
        draft, data = Draft(path, listing, compression), None
        try:
            with capturing as capture:
                draft.plan(capture)
            contents, named = draft.write(), set[str]()
            if shards:
                written = shards()
                contents["shards"] = [own for own, _ in written]
                named = named.union(*(names for _, names in written))
                if unseen := named - path.names():
                    raise CheckpointError(
                        f"A shard has written {min(unseen)}, but it is not in {path.folder} on "
                        "this machine. Save to a folder that all nodes share, or to a URL."
                    )
            if not path.has_locks:  # `commit` must be able to tell every save from the last.
                contents["nonce"] = secrets.token_hex(8)
            path.commit(data := manifest.dumps(contents), before)
        except BaseException:
            _undo(path, draft, data, has_shards=bool(shards))
            raise
        path.sync_folder()
        others = draft.present - listing.all_names() - named if draft.present else set()
        if _delete(path, draft.old_names - draft.names, others):
            listing.manifest, listing.retired = (str(path), data), set()
            listing.folder_time = None if shards else path.folder_time()
            engine.last_save = listing


def write_shard(
    engine: Engine, path: File, shard: int, compression: str | None
) -> tuple[Manifest, set[str]]:
    """Writes one shard's files during a `save`. Returns its contents, and their names."""
    with _reporting(path):
        path.make_folder()
        listing = Listing.read(path, _read_old(path), shard)
        draft = Draft(path, listing, compression, shard)
        try:
            with _live(engine, None) as capture:
                draft.plan(capture)
            return draft.write(), listing.all_names()
        except BaseException:
            _undo(path, draft, None)
            raise


def _read_old(path: File) -> bytes | None:
    try:
        data = manifest.read(path)
    except (FileNotFoundError, InvalidFile):
        return None
    if data.startswith(pickles.PART_START):
        raise InvalidFile(f"{path} is part of another saved task. Save under another name.")
    return data


def _undo(path: File, draft: Draft, data: bytes | None, has_shards: bool = False) -> None:
    """Gives back the space that a failed save took, unless it failed only after its commit.

    On a server a failed request may yet take effect, so there the next save clears up.
    """
    with contextlib.suppress(OSError):
        if path.has_locks and (data is None or _read_old(path) != data):
            for file in draft.written:
                file.delete()
            if has_shards and draft.present is not None:
                _delete(path, set(), path.names() - draft.present)


def _delete(path: File, dropped: set[str], others: set[str]) -> bool:
    """Deletes the parts that are no longer named, and such other files as a killed save left.

    Returns whether it could. If not, the save is done all the same, and the next tries again.
    """
    pattern, signature = parts.pattern_for(path.name), parts.signature(path.name)
    unfinished = {
        files.TEMPORARY.format(name[0]) for name in filter(None, map(pattern.search, others))
    }
    dropped = {*filter(pattern.fullmatch, dropped), *(unfinished & others)}
    try:
        if candidates := dropped.union(filter(pattern.fullmatch, others)):
            if path.is_being_read():
                return False
            for file in map(path.beside, candidates):
                if file.name in dropped or file.begins_with(signature):
                    file.delete()
    except OSError:
        return False
    return True
