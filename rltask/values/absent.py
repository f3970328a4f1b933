"""Parts of a dict observation that are None on some steps, such as a response before any action.

Such a part reads as zeros there, and its dict gains a boolean `<key>_present`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltask.errors import InvalidData
from rltask.values import nest


def flags_of(structure: nest.Structure) -> dict[Any, str]:
    """Returns the key of the flag of each of a dict's parts that has one."""
    kinds = {key: part.kind for key, part in zip(structure.keys, structure.children, strict=True)}
    flags = {key: f"{key}_present" for key in kinds}
    is_dict = structure.kind == "dict"
    return {key: flag for key, flag in flags.items() if is_dict and kinds.get(flag) == "leaf"}


def completed(ours: Any, theirs: Any, rows: tuple[int, ...]) -> Any:
    """Returns `ours` with the parts and flags that it needs in order to stand beside `theirs`.

    Both are nests of arrays. Our leaves' shapes begin with `rows`, and theirs with one axis.
    Whatever else differs between the two is left for the caller to refuse.
    """
    if isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        parts = [completed(a, b, rows) for a, b in zip(ours, theirs, strict=True)]
        return type(ours)(*parts) if hasattr(ours, "_fields") else tuple(parts)
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        return ours
    result = type(ours)(ours)  # type: ignore[call-arg]
    assert isinstance(result, dict)
    for key, part in ours.items():
        other, flag = theirs.get(key), f"{key}_present"
        if key not in theirs or (part is None and other is None):
            continue
        if (
            (part is None or other is None)
            and flag in ours
            and getattr(ours[flag], "dtype", None) != np.dtype(bool)
        ):
            raise InvalidData(
                f"observations has None for {key!r}, which needs {flag!r} for a flag. "
                "Rename that, or make it a boolean that says whether the part is there."
            )
        if part is None:
            structure, leaves = nest.flatten(other, "observations")
            result[key] = structure.build(np.zeros(rows + x.shape[1:], x.dtype) for x in leaves)
        else:
            result[key] = completed(part, other, rows)
        if flag not in ours and (part is None or other is None or flag in theirs):
            result[flag] = np.full(rows, part is not None)
    return result
