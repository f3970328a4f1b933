"""Steps on their way to a store: parcels, and the counts that the learner's process sees."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask.distributed import cluster
from rltask.episodes.trajectory import OPEN
from rltask.store import Piece, chunks, tier
from rltask.values.fields import Array, Field

Parcel = Any  # Pieces, or a reference to them in the object store of their runner's node.


class Label(NamedTuple):
    """All that is known of a piece outside its parcel."""

    home: int  # Its shard.
    steps: int
    episode: Any  # As its source calls it.
    may_join: bool  # Whether it goes on with its episode's last trajectory, if that is open.
    is_open: bool


class Shipment(NamedTuple):
    """Pieces in order, from one source. Each shard's are in one parcel."""

    labels: list[Label]
    parcels: dict[int, Parcel]
    source: str | None = None

    @classmethod
    def of(cls, pieces: Sequence[Piece], homes: Iterable[int]) -> "Shipment":
        shipment = cls([], {})
        for piece, home in zip(pieces, homes, strict=True):
            record, is_part = piece.record, not piece.is_whole
            joining = is_part and not piece.follows_cut, is_part and record.ending == OPEN
            shipment.labels.append(Label(home, record.steps, record.episode_id, *joining))
            shipment.parcels.setdefault(home, []).append(piece)
        return shipment

    @property
    def n_steps(self) -> int:
        return sum(label.steps for label in self.labels)

    def kept_here(self) -> "Shipment":
        """Returns it with references for parcels.

        They are put, since Ray sends a small return value through the process of its caller.
        """
        put = cluster.ray().put
        return self._replace(parcels={home: put(own) for home, own in self.parcels.items()})


def opened(parcels: Sequence[tuple[str | None, Parcel]]) -> list[list[Piece] | None]:
    """Returns the pieces of each source's parcel, or None if it has gone with its runner."""
    ray = cluster.ray()
    if references := [parcel for _, parcel in parcels if not isinstance(parcel, list)]:
        ray.wait(references, num_returns=len(references))  # This fetches them side by side.
    found: list[list[Piece] | None] = []
    for source, parcel in parcels:
        try:
            pieces = parcel if isinstance(parcel, list) else ray.get(parcel)
            found.append([piece._replace(source=source) for piece in pieces])
        except ray.exceptions.ObjectLostError:
            found.append(None)
    return found


def compressed(piece: Piece) -> Piece:
    """Returns a piece that is only for pickling, which its wide columns go through compressed."""

    def column(own: Array) -> Any:
        is_wide = not own.dtype.hasobject and own[:1].nbytes >= tier.WIDE
        return _Compressed(own) if is_wide else own

    held = piece.record.fields
    held = {name: Field(f.structure, tuple(map(column, f.columns))) for name, f in held.items()}
    return piece._replace(record=piece.record._replace(fields=held))


class _Compressed:
    def __init__(self, array: Array) -> None:
        self._held = np.frombuffer(chunks.compress(array), np.uint8), array.dtype, array.shape

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, self._held


def _unpacked(frame: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    import zstandard

    return np.frombuffer(zstandard.decompress(frame.data), dtype).reshape(shape)
