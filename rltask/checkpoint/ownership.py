"""What a save may destroy: only what its store has loaded or written. The rest is set aside."""

import contextlib
import dataclasses
import secrets
import time

import xxhash

from rltask.checkpoint.files import file as files
from rltask.checkpoint.files.file import File
from rltask.checkpoint.format import listing, manifest, parts
from rltask.checkpoint.format.listing import Listing
from rltask.errors import CheckpointError, InvalidFile

_LISTED_PATHS = 8  # A save to a path that was used longer ago writes everything anew.


@dataclasses.dataclass
class Claim:
    """What a store has loaded from one path, or written to it."""

    listing: Listing = dataclasses.field(default_factory=Listing)
    # Its last manifest, and any since whose commit may have taken effect though it raised.
    manifests: set[int] = dataclasses.field(default_factory=set)
    unnamed: set[str] = dataclasses.field(default_factory=set)  # The files of such saves.

    def add(self, data: bytes) -> None:
        self.manifests.add(xxhash.xxh3_128_intdigest(data))

    def has(self, data: bytes | None) -> bool:
        return data is not None and xxhash.xxh3_128_intdigest(data) in self.manifests


Claims = dict[str, Claim]  # By path, the one used last at the end.


def claim_on(claims: Claims, path: File, present: bytes | None = None) -> Claim:
    """Returns a store's claim. One on the `present` manifest holds wherever that was moved to."""
    claim = claims.pop(str(path), None) or Claim()
    if present and not claim.has(present):
        wanted = xxhash.xxh3_128_intdigest(present)
        for other in (other for other in claims.values() if wanted in other.manifests):
            claim = Claim(other.listing, {wanted})
    claims[str(path)] = claim
    for old in list(claims.values())[-_LISTED_PATHS - 1 : -_LISTED_PATHS]:
        old.listing = Listing()
    return claim


class Replacement:
    """The files that lie at a path as a save begins."""

    def __init__(self, path: File, before: bytes | None, claim: Claim, overwrite: bool) -> None:
        self._path, self._has_manifest = path, before is not None
        self.is_owned, self._overwrite = claim.has(before), overwrite
        self.present = path.names()
        self._own = claim.listing.names() | claim.unnamed
        self._named = set() if self.is_owned else _named_by(path, before)

    def outdated(self, wanted: set[str]) -> set[str]:
        """Returns the names of the files that saves to this path made, less those still wanted."""
        path, others = self._path, self.present - wanted
        pattern, signature = parts.pattern_for(path.name), parts.signature(path.name)
        found = filter(None, map(pattern.search, others))
        return others.intersection(files.TEMPORARY.format(name[0]) for name in found) | {
            name
            for name in filter(pattern.fullmatch, others)
            if name in self._own or name in self._named or path.beside(name).begins_with(signature)
        }

    def set_aside(self, outdated: set[str], but: set[str]) -> File | None:
        """Makes a whole copy of the old save in a new folder, unless it is this one's to destroy.

        Call it before the commit: after a kill, the new save's owner deletes what is left over.
        """
        if self.is_owned or self._overwrite or not (self._has_manifest or outdated - self._own):
            return None
        path, moment = self._path, time.strftime("%Y%m%d-%H%M%S")
        aside = path.within(f"{path.name}.replaced-{moment}-{secrets.token_hex(2)}")
        names = filter(parts.pattern_for(path.name).fullmatch, self.present - but)
        aside.make_folder()
        try:
            for name in [*self._named.union(names, outdated), *[path.name] * self._has_manifest]:
                with contextlib.suppress(FileNotFoundError):
                    path.beside(name).copy_to(aside.beside(name))
            aside.sync_folder()
        except BaseException:
            with contextlib.suppress(OSError):
                aside.delete_folder()
            raise
        return aside


def check_not_outdated(path: File, before: bytes | None, contents: manifest.Manifest) -> None:
    """Refuses a fork's copy of a store whose original has gone on, and has saved here since."""
    with contextlib.suppress(InvalidFile):
        present = manifest.parse(path, before or b"")
        is_later = manifest.clock_of(present) > manifest.clock_of(contents)
        if present["writer"] == contents["writer"] and is_later:
            raise CheckpointError(
                f"This process has a forked copy of the store, and {path} holds a later state of "
                "it. A worker inherits its parent's signal handlers: have them check os.getpid()."
            )


def _named_by(path: File, data: bytes | None) -> set[str]:
    """Returns as many of a manifest's files as can be told, whatever state it is in."""
    names = set[str]()
    with contextlib.suppress(CheckpointError, LookupError, TypeError, ValueError):
        contents = manifest.parse(path, data or b"")
        for own in [contents, *contents.get("shards", ())]:
            entries = [*own["catalogs"], *own["packs"]]
            entries += (e for name in manifest.VALUE_FILES for e in listing.files_of(own, name))
            entries += (entry for e in listing.epochs_of(path, own) for entry in e["parts"])
            names.update(path.beside(entry["file"]).name for entry in entries)
    return names
