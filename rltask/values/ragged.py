"""Ragged: a feature whose length varies from step to step, and its two forms in a batch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rltask.errors import InvalidData
from rltask.values.checks import brief, listed_size
from rltask.values.pickling import Pickled, Plain

ID = np.dtype([("values", "<i8")])
SCORED_ID = np.dtype([("values", "<i8"), ("scores", "<f4")])


class Ragged(Pickled):
    """One step's list of ids, with or without a score for each. It copies, and cannot change.

    Ids are kept as int64, and scores as float32.
    """

    __slots__ = ("_data", "_dtype")

    def __init__(self, values: ArrayLike, scores: ArrayLike | None = None) -> None:
        ids = _vector("values", values, "iu", "integers that fit int64")
        if ids.max(initial=0) >= 2**63:
            raise InvalidData(f"Ragged's values hold {ids.max()}, but ids must fit int64.")
        items = np.zeros(len(ids), ID if scores is None else SCORED_ID)
        items["values"] = ids
        if scores is not None:
            given = _vector("scores", scores, "biuf", "numbers")
            if len(given) != len(ids) or not (abs(given) <= np.finfo(np.float32).max).all():
                raise InvalidData(
                    f"Ragged's scores are {brief(scores)}, but its {len(ids)} ids need "
                    f"{len(ids)} scores that are finite in float32."
                )
            items["scores"] = given
        self._data, self._dtype = items.tobytes(), items.dtype

    def _to_plain(self) -> Plain:
        return {"values": self.values, "scores": self.scores}

    def _from_plain(self, plain: Plain) -> None:
        Ragged.__init__(self, plain["values"], plain["scores"])

    @property
    def values(self) -> NDArray[np.int64]:
        return np.frombuffer(self._data, self._dtype)["values"].copy()

    @property
    def scores(self) -> NDArray[np.float32] | None:
        items = np.frombuffer(self._data, self._dtype)
        return items["scores"].copy() if self._dtype == SCORED_ID else None

    def __len__(self) -> int:
        return len(self._data) // self._dtype.itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ragged) and packed(self) == packed(other)

    def __hash__(self) -> int:
        return hash(self._data)

    def __repr__(self) -> str:
        scores = "" if self.scores is None else f", {self.scores.tolist()}"
        return f"Ragged({self.values.tolist()}{scores})"


class RaggedBatch(NamedTuple):
    """Lists laid end to end, in row-major order. Each offset is where one of them starts."""

    offsets: Any
    values: Any
    scores: Any


class PaddedRagged(NamedTuple):
    """Lists along a last axis of fixed size. `mask` is 1 on their ids."""

    values: Any
    scores: Any
    mask: Any


def _vector(name: str, value: ArrayLike, kinds: str, wanted: str) -> NDArray[Any]:
    listed_size(f"Ragged's {name}", value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise InvalidData(f"Ragged's {name} are {brief(value)}, but must be one list of {wanted}.")
    return array if array.size else np.zeros(0, np.int64)


def packed(ragged: Ragged) -> tuple[bytes, np.dtype[Any]]:
    """Returns a list's bytes, and the dtype of one item in them."""
    return ragged._data, ragged._dtype


def unpacked(data: bytes, dtype: np.dtype[Any]) -> Ragged:
    ragged = Ragged.__new__(Ragged)
    ragged._data, ragged._dtype = data, dtype
    return ragged
