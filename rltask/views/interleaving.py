"""Joins batches into one, each at rows of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltask import kernel
from rltask.errors import InvalidData
from rltask.values import checks, joining, nest
from rltask.values.fields import Array, expand
from rltask.values.ragged import RaggedBatch

_MAY_DIFFER = "extras", "next_extras", "dist_inputs"


class Interleaver:
    """Joins parts into a batch of some shape. What a part lacks is zeros in its rows.

    Args:
        rows: For each part, the flat indexes that its rows go to. Together they have each once.
            A tuple of others may be assigned for the next batch.
        rank: How many axes a part's rows lie on.
    """

    def __init__(self, rows: Sequence[Array], shape: tuple[int, ...], rank: int) -> None:
        self.rows, self._shape, self._rank = tuple(rows), shape, rank
        self._interleave, self._buffers = kernel.select().interleave, dict[str, list[Any]]()

    def members(
        self, parts: tuple[tuple[Any, ...], ...], names: Sequence[Any], prefix: str = ""
    ) -> Sequence[Any]:
        """Joins each member of some tuples. Errors call it by the prefix and its name."""
        left: list[int] = []
        buffers = self._buffers.get(prefix) or self._buffers.setdefault(prefix, [None, None])
        joined: Any = self._interleave(parts, self.rows, self._shape, self._rank, left, buffers)
        if left:
            joined = list(joined)
            for i in left:
                joined[i] = self._joined([part[i] for part in parts], f"{prefix}{names[i]}")
        return joined  # type: ignore[no-any-return]

    def _joined(self, parts: list[Any], path: str) -> Any:
        given = [part for part in parts if part is not None]
        if all([isinstance(part, dict) for part in given]):  # noqa: C419  A list is quicker.
            keys = {key: None for part in given for key in part}
            has_gaps = any(own.get(key) is None for own in given for key in keys)
            if has_gaps and not path.startswith(_MAY_DIFFER):
                _check_keys(given, path)
            values = tuple([tuple(map((part or {}).get, keys)) for part in parts])
            joined = self.members(values, [*keys], f"{path}/")
            return type(given[0])(zip(keys, joined, strict=True))
        forms = [self._form(part) for part in given]
        if any(form != forms[0] for form in forms):
            shown = " in one stream, and ".join([*dict.fromkeys(forms)][:2])
            raise InvalidData(
                f"{path} is {shown} in another. Store it alike, give the streams the same stack "
                "and ragged_size, or leave it out of their fields."
            )
        if isinstance(given[0], np.ndarray):
            return self._arrays(parts, given, path)
        if isinstance(given[0], RaggedBatch):
            return self._lists(parts, given, path)
        # After a load, a stand-in has taken the place of a class.
        model = min(given, key=lambda part: nest.is_generated(type(part)))
        names = _names(model)
        values = tuple(
            part if isinstance(part, tuple) else tuple(part and getattr(part, n) for n in names)
            for part in [(None,) * len(names) if part is None else part for part in parts]
        )
        joined = self.members(values, names, f"{path}/")
        if isinstance(model, tuple):
            return tuple.__new__(type(model), joined)
        return nest.Maker.of(model)(*joined)

    def _form(self, part: Any) -> str:
        """Describes all about a part that must be the same in the others."""
        if isinstance(part, RaggedBatch):
            scores = "no " * (part.scores is None)
            return f"lists with {scores}scores, of shape {list(part.offsets.shape[self._rank :])}"
        if isinstance(part, np.ndarray):
            kind = type(part.flat[0]).__name__ if part.dtype.hasobject and part.size else "numbers"
            return f"{kind} of shape {list(part.shape[self._rank :])}"
        return "a dict" if isinstance(part, dict) else f"a nest of {checks.brief(_names(part))}"

    def _arrays(self, parts: list[Any], given: list[Array], path: str) -> Any:
        """Joins text, or numbers of several dtypes."""
        own = given[0].shape[self._rank :]
        if given[0].dtype.hasobject:
            whole = np.full(self._shape + own, type(given[0].flat[0])(), object)
            for part, rows in zip(parts, self.rows, strict=True):
                if part is not None:
                    whole.reshape(-1, *own)[rows] = part.reshape(-1, *own)
            return whole
        dtype, is_sure = _joint(frozenset(part.dtype for part in given))
        for part in given:
            if part.dtype == np.uint8 and dtype.kind == "f" and "observations" in path and own:
                raise InvalidData(
                    f"{path} is uint8 in one stream and floats in another, which may be on "
                    "another scale. Store it in one dtype."
                )
            if not (is_sure or joining.holds(dtype, part)):
                raise joining.no_joint_dtype(path, dtype, str(part.dtype))
        cast = [(None if part is None else np.asarray(part, dtype, "C"),) for part in parts]
        return self.members(tuple(cast), [""], path)[0]

    def _lists(self, parts: list[Any], given: list[RaggedBatch], path: str) -> RaggedBatch:
        spans, before = list[tuple[Any, Any]](), 0
        for part in parts:
            if part is None:
                spans.append((None, None))
                continue
            starts = part.offsets.astype(np.int64)
            lengths = np.diff(starts.ravel(), append=len(part.values)).reshape(starts.shape)
            spans.append((starts + before, lengths))
            before += len(part.values)
        starts, lengths = self.members(tuple(spans), "", f"{path}/")
        taken = expand(starts.ravel(), flat := lengths.ravel())
        _, values, scores = zip(*given, strict=True)
        return RaggedBatch(
            (flat.cumsum() - flat).astype(np.int32).reshape(starts.shape),
            np.concatenate(values)[taken],
            None if scores[0] is None else np.concatenate(scores)[taken],
        )


def _check_keys(dicts: list[dict[Any, Any]], path: str) -> None:
    """Refuses a part that only some dicts have, unless a flag is to say where it is absent."""
    held = [{key for key, part in own.items() if part is not None} for own in dicts]
    every = set().union(*held)
    for own in held:
        flags = {key: f"{key}_present" for key in every - own if f"{key}_present" in every}
        if lacking := every - own - {*flags, *flags.values()}:
            raise InvalidData(
                f"Only some streams have {path}/{min(map(str, lacking))}, so the others' rows "
                "would have made-up zeros. Store the same, or choose the common parts with fields."
            )


def _names(part: Any) -> Sequence[Any]:
    if isinstance(part, tuple):
        return getattr(part, "_fields", tuple(range(len(part))))
    return nest.Maker.of(part).names


@functools.lru_cache(maxsize=256)
def _joint(dtypes: frozenset[np.dtype[Any]]) -> tuple[np.dtype[Any], bool]:
    """Returns the dtype for all, and whether it holds every value that they can have."""
    try:
        joint = np.result_type(*dtypes)
    except TypeError:  # NumPy has no rule for bfloat16 and its kin.
        joint = np.dtype(np.float64)
    is_sure = all(
        d == joint or (d.itemsize < joint.itemsize and np.can_cast(d, joint)) for d in dtypes
    )
    return joint, is_sure
