"""Saving: write what is new, commit by replacing the manifest, then delete what is old."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from rltask.checkpoint import ownership, saver
from rltask.checkpoint.capture import Capture
from rltask.checkpoint.drafting import Draft
from rltask.checkpoint.files import file as files
from rltask.checkpoint.files import paths
from rltask.checkpoint.files.file import File, StrPath
from rltask.checkpoint.format import compression as codecs
from rltask.checkpoint.format import manifest, pickles
from rltask.checkpoint.format.listing import Listing
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.ownership import Replacement
from rltask.errors import CheckpointError, InvalidFile
from rltask.store import Lineage, Store
from rltask.values import checks


class Order(NamedTuple):
    """What each shard is to do in a save."""

    path: File
    compression: str | None
    may_reuse: bool  # Whether it may name its old files again.
    number: int  # For the names of its new ones.


Share = tuple[Manifest, set[str]]  # What a shard has saved, and the names of its files.


class Shards(Protocol):
    def save(self, order: Order, wait: bool) -> Callable[[], Sequence[Share]]:
        """Has each shard do its `shard_save`. Returns a function that awaits their shares."""

    def committed(self, path: File, contents: Manifest) -> None: ...


def save(
    store: Store,
    path: StrPath | File,
    *,
    wait: bool = True,
    compression: str | None = None,
    overwrite: bool = False,
    shards: Shards | None = None,
    capture: Capture | None = None,
) -> Future[None] | None:
    """Saves a store, with its task's plain values. If this fails, the last save stands.

    `capture` is one that was taken earlier, in place of the store as it is now. It serves once.
    """
    target, compression = paths.resolve(path), codecs.checked(compression) or store.compression
    wait, overwrite = checks.flag("wait", wait), checks.flag("overwrite", overwrite)

    def prepare() -> saver.Action:
        written = _Written(shards, target, compression, store, wait) if shards else None
        taken = capture or Capture.of(store)
        return functools.partial(_save, taken, target, compression, overwrite, written)

    return saver.of(store).save(str(target), prepare, wait)


@contextlib.contextmanager
def _reporting(path: File) -> Iterator[None]:
    try:
        path.make_folder()
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise files.failure(f"Cannot save {path}", error, "Fix that and save again.") from error


class _Written:
    """The shards' files. They are written first, and the saver's thread leaves Ray alone.

    A signal handler may have interrupted Ray, whose locks no other thread could then get.
    """

    def __init__(
        self, shards: Shards, path: File, compression: str | None, store: Store, wait: bool
    ) -> None:
        with _reporting(path):
            claim = Lineage.of(store).saves.get(str(path))
            may_reuse = path.has_locks or bool(claim and claim.has(_read_old(path)))
            self.order = Order(
                path.as_private_as(path), compression, may_reuse, secrets.randbits(60)
            )
        self.shards, self._error = shards, None
        try:
            self._awaited = shards.save(self.order, wait)
        except Exception as error:  # The saver raises it, and gives back what the others wrote.
            self._error = error

    def wait(self) -> None:
        """Returns once no shard is writing any more."""
        try:
            self._answers = () if self._error else self._awaited()
        except Exception as error:
            self._error = error

    def checked(self, present: set[str], may_reuse: bool) -> tuple[list[Manifest], set[str]]:
        """Returns each shard's contents, and the names of all their files."""
        if self._error:
            raise self._error
        if self.order.may_reuse and not may_reuse:
            raise files.overtaken(self.order.path)
        names = set[str]().union(*(own for _, own in self._answers))
        if unseen := names - present:
            raise CheckpointError(
                f"A shard has written {min(unseen)}, but it is not in {self.order.path.folder} on "
                "this machine. Save to a folder that all nodes share and no other store saves to, "
                "or to a URL."
            )
        return [own for own, _ in self._answers], names


def _save(
    capture: Capture,
    path: File,
    compression: str | None,
    overwrite: bool,
    written: _Written | None,
    say: saver.Say,
) -> None:
    with contextlib.ExitStack() as stack:
        for frozen in capture.frozen.values():  # A failure's traceback may keep the capture.
            stack.callback(frozen.release)
        if written:
            written.wait()
        stack.enter_context(_reporting(path))
        stack.enter_context(path.locked())
        before, path = _read_old(path), path.as_private_as(path)
        if capture.is_forked and not overwrite:
            ownership.check_not_outdated(path, before, capture.contents)
        claim = ownership.claim_on(capture.saves, path, before)
        old = Replacement(path, before, claim, overwrite)
        # With no lock, whoever has saved here meanwhile may be deleting this store's files.
        may_reuse = old.is_owned or path.has_locks
        draft = Draft(path, capture, claim.listing if may_reuse else Listing(), compression)
        by_shards = {name for name in old.present if written and f".{written.order.number}" in name}
        data = aside = None
        try:
            contents, wanted = draft.write(), draft.listing.names()
            if written:
                contents["shards"], theirs = written.checked(old.present, may_reuse)
                wanted |= theirs
            if not path.has_locks:  # `commit` must be able to tell every save from the last.
                contents["nonce"] = secrets.token_hex(8)
            aside = old.set_aside(outdated := old.outdated(wanted), but=by_shards)
            claim.add(data := manifest.dumps(contents))
            path.commit(data, before)
        except BaseException:
            claim.unnamed.update(draft.written, by_shards)
            if _is_known_undone(path, data):  # Then its space is given back.
                with contextlib.suppress(OSError):
                    _delete(path, [*draft.written, *by_shards])
                    if aside:
                        aside.delete_folder()
                aside = None
            raise
        finally:
            if aside and before is None:
                say(f"Parts of another save lay beside {path}. They are now in {aside.folder}.")
            elif aside:
                say(f"What was at {path} was not this store's. It is now at {aside}.")
        if written:
            written.shards.committed(path, manifest.parse(path, data))
        capture.saves[str(path)] = claim = ownership.Claim(draft.listing)
        claim.add(data)
        path.sync_folder()
        with contextlib.suppress(OSError):  # The save is done, and the next tries again.
            if outdated and not path.is_being_read():
                _delete(path, outdated)


def shard_save(store: Store, order: Order, shard: int) -> Callable[[], Share]:
    """Takes one shard as it is now, during a `save`. Returns a function that writes its files."""
    capture = Capture.of(store)

    def write() -> Share:
        with contextlib.ExitStack() as stack:
            for frozen in capture.frozen.values():
                stack.callback(frozen.release)
            stack.enter_context(_reporting(order.path))
            claim = ownership.claim_on(capture.saves, order.path)
            old = claim.listing if order.may_reuse else Listing()
            draft = Draft(order.path, capture, old, order.compression, shard, order.number)
            contents, claim.listing = draft.write(), draft.listing
            return contents, draft.listing.names()

    return write


def _read_old(path: File) -> bytes | None:
    try:
        data = manifest.read(path)
    except FileNotFoundError:
        return None
    if data.startswith(pickles.PART_START):
        raise InvalidFile(f"{path} is part of another saved task. Save under another name.")
    return data


def _is_known_undone(path: File, data: bytes | None) -> bool:
    """Says whether a commit surely failed. On a server, a failed request may yet take effect."""
    with contextlib.suppress(OSError):
        return path.has_locks and (data is None or _read_old(path) != data)
    return False


def _delete(path: File, names: Iterable[str]) -> None:
    for name in names:
        path.beside(name).delete()
