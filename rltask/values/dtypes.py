"""The setting `dtypes`: which leaves have a dtype that is fixed, and what those take."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rltask.errors import InvalidArgument, InvalidData
from rltask.values import absent, checks, joining, nest
from rltask.values.fields import Array, Field

Dtypes = Mapping[str, np.dtype[Any]]  # By path.
NONE: Dtypes = types.MappingProxyType({})

_ALWAYS_FLOAT32 = "rewards", "returns"
_ROOTS = "observations", "actions", "dist_inputs", "extras", *_ALWAYS_FLOAT32


def checked(given: object) -> Dtypes:
    """Returns a copy of what a user gave, with a NumPy dtype for each dtype or name of one."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise checks.refuse("dtypes", given, "it must be a dict: {'observations': 'float32'}.")
    result = {}
    for path, named in given.items():
        root = str(path).partition("/")[0]
        if not isinstance(path, str) or root not in _ROOTS:
            hint = checks.did_you_mean(root, _ROOTS) or f" A path begins with one of {_ROOTS[:4]}."
            raise _refusal(path, f"a step has no {root!r}.{hint}")
        result[str(path)] = dtype = _dtype(path, named)
        if root in _ALWAYS_FLOAT32 and (path, dtype.name) != (root, "float32"):
            raise _refusal(path, f"{root} are always one float32 for each step. Leave it out.")
    return result


def _dtype(path: str, named: Any) -> np.dtype[Any]:
    try:
        if isinstance(named, str) and named == "bfloat16":
            import ml_dtypes

            named = ml_dtypes.bfloat16
        dtype = np.dtype(object if named is None else named)
    except ImportError:
        raise _refusal(path, "bfloat16 needs a package. Run: pip install ml_dtypes") from None
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.name != "bfloat16" and (dtype.kind not in "biufc" or dtype.isbuiltin == 2):
        remedy = "Give one of NumPy's numeric dtypes or bfloat16, or a name such as 'float32'."
        raise _refusal(path, f"{checks.brief(named)} is no dtype for it. {remedy}")
    return np.dtype(dtype.type)


def _refusal(path: object, problem: str) -> InvalidArgument:
    return InvalidArgument(f"dtypes has {checks.brief(path)}, but {problem}", "dtypes")


def names(dtypes: Dtypes) -> dict[str, str] | None:
    """Returns them in built-in types, which `checked` takes."""
    return {path: dtype.name for path, dtype in dtypes.items()} or None


def of_leaves(dtypes: Dtypes, root: str, field: Field) -> list[np.dtype[Any] | None]:
    """Returns each leaf's fixed dtype, if any. Refuses a path that no later step could have."""
    own = {path: dtype for path, dtype in dtypes.items() if path.partition("/")[0] == root}
    if not own:
        return [None] * len(field.columns)
    parts = list(_parts(own, iter(field.columns), root, field.structure))
    for path in own:
        if (n := sum(path == part for part, *_ in parts)) > 1:
            raise _refusal(path, f"that fits {n} parts. Rename one.")
        if not n and not _may_come(path, root, field.structure, parts):
            hint = checks.did_you_mean(path, [part for part, *_ in parts])
            known = checks.brief(field.structure.paths(root))
            raise _refusal(path, f"the steps have no such part.{hint or f' They have {known}.'}")
    return [dtype for _, kind, dtype in parts if kind == "leaf"]


Part = tuple[str, str, np.dtype[Any] | None]  # A path, its structure's kind, and its dtype.


def _parts(
    dtypes: Dtypes,
    leaves: Iterator[Array],
    path: str,
    structure: nest.Structure,
    outer: np.dtype[Any] | None = None,
    is_flag: bool = False,
) -> Iterator[Part]:
    """Yields a nest and all within it. The dtype of a nest passes over cells and flags."""
    dtype, given = dtypes.get(path, outer), next(leaves).dtype if structure.kind == "leaf" else None
    if given is not None and (given.hasobject or (is_flag and given.kind == "b")):
        if dtypes.get(path, given) != given:
            problem = "text, bytes, a Ragged and the flag of an absent part are not cast"
            raise _refusal(path, f"{problem}. Leave it out.")
        dtype = None
    yield path, structure.kind, dtype
    flags = absent.flags_of(structure).values() if path.startswith("observations") else ()
    for key, child in zip(structure.keys, structure.children, strict=True):
        yield from _parts(dtypes, leaves, f"{path}/{key}", child, dtype, key in flags)


def _may_come(path: str, root: str, structure: nest.Structure, parts: list[Part]) -> bool:
    """Says whether a later step may have a part that these lack.

    An annotation may bring any new name to the extras, and an absent part any contents.
    """
    if root == "extras":
        return not any(path.startswith(f"extras/{key}/") for key in structure.keys)
    is_absent = any(kind == "none" and path.startswith(f"{part}/") for part, kind, _ in parts)
    return root == "observations" and is_absent


def takes(dtype: np.dtype[Any], array: Array) -> bool:
    """Says whether a cast to `dtype` keeps every value, but for rounding floats to finite ones."""
    if array.dtype == dtype or not (_is_inexact(dtype) and _is_inexact(array.dtype)):
        return joining.holds(dtype, array)
    if array.dtype.kind == "c":
        if dtype.kind != "c":
            return not array.imag.any() and takes(dtype, array.real)
        return all(takes(np.zeros(0, dtype).real.dtype, part) for part in (array.real, array.imag))
    with np.errstate(all="ignore"):
        return bool((np.isfinite(array.astype(dtype)) == np.isfinite(array)).all())


def _is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or "float" in dtype.type.__name__


def check(path: str, dtype: np.dtype[Any], array: Array) -> None:
    """Refuses the first value that a fixed dtype does not take."""
    if takes(dtype, array):
        return
    values = array.ravel()
    while half := len(values) // 2:
        values = values[half:] if takes(dtype, values[:half]) else values[:half]
    raise InvalidData(
        f"{path} is given {values[0]!s}, but dtypes makes it {dtype}, which does not hold that. "
        f"Convert it at its source, or give {path!r} a wider dtype."
    )
