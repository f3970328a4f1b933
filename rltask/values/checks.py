"""Argument checks. Each returns the value in its plain Python type, or says what is wrong."""

import difflib
import itertools
import numbers
import os
import reprlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rltask.errors import InvalidArgument, InvalidData
from rltask.system import urls

MAX_EPOCHS = 2**20  # In one choice of them.
_LARGEST, _MOST_LISTED = 2**62, 2**28
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def brief(value: object) -> str:
    """Returns a repr that is short enough for a message."""
    if isinstance(value, str | os.PathLike) and urls.has_secret(str(value)):
        value = urls.masked(str(value))  # Once it is cut short, it may not look like a URL.
    is_huge = isinstance(value, int) and value.bit_length() > 4096  # Python refuses its repr.
    return "<a huge integer>" if is_huge else _BRIEF.repr(value)


def refuse(name: str, value: object, remedy: str) -> InvalidArgument:
    return InvalidArgument(f"{name}={brief(value)}, but {remedy}", name)


def nearest(word: object, choices: Iterable[str]) -> str:
    """Returns the choice that `word` is most likely a misspelling of, or "" if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return by_lower[near[0]] if near else ""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    near = nearest(word, choices)
    return near and f" Did you mean {near!r}?"


def _scalar(value: Any) -> Any:
    """Unwraps NumPy and JAX scalars."""
    if getattr(value, "shape", None) != ():
        return value
    try:
        return np.asarray(value).item()
    except TypeError:  # JAX is tracing it.
        problem = f"An argument is {brief(value)}, but it must be known when jit compiles."
        raise InvalidArgument(f"{problem} Make sizes static, as with functools.partial.") from None


def integer(name: str, value: object, least: int | None = 1, most: int = _LARGEST) -> int:
    """Takes any whole number, such as 1e6."""
    plain = _scalar(value)
    if type(plain) is not int:
        is_real = isinstance(plain, numbers.Real) and not isinstance(plain, bool)
        if not is_real or plain % 1 != 0:
            raise refuse(name, value, "it must be an integer.")
        plain = int(plain)
    if least is not None and plain < least:
        raise refuse(name, value, f"it must be {least} or more.")
    if abs(plain) > most:
        raise refuse(name, value, f"it must be at most {most}.")
    return plain


def shape(name: str, value: object) -> tuple[int, ...]:
    """Takes a count, or a tuple of counts."""
    sizes = value if isinstance(value, tuple | list) else [value]
    if isinstance(value, np.ndarray) and value.ndim == 1:
        sizes = value.tolist()
    if len(sizes) > 16:
        raise refuse(name, value, "it may have at most 16 axes.")
    return tuple(integer(name, size) for size in sizes)


def optional_integer(name: str, value: object, least: int = 1) -> int | None:
    return None if value is None else integer(name, value, least)


def seed(value: object) -> int:
    """Returns the seed, taking it from `np.random` if there is none."""
    if value is None:
        return int(np.random.randint(2**63, dtype=np.uint64))  # noqa: NPY002
    return integer("seed", value, least=0, most=2**128)


def number(name: str, value: object) -> float:
    plain = _scalar(value)
    is_real = isinstance(plain, numbers.Real) and not isinstance(plain, bool)
    if not (is_real and abs(plain) <= sys.float_info.max):
        raise refuse(name, value, "it must be a finite number.")
    return float(plain)


def positive(name: str, value: object) -> float:
    if (result := number(name, value)) <= 0:
        raise refuse(name, value, "it must be greater than 0.")
    return result


def fraction(name: str, value: object) -> float:
    if not 0 <= (result := number(name, value)) <= 1:
        raise refuse(name, value, "it must lie in [0, 1].")
    return result


def flag(name: str, value: object) -> bool:
    plain = _scalar(value)
    if not isinstance(plain, int) or plain not in (0, 1):
        raise refuse(name, value, "it must be True or False.")
    return bool(plain)


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refuse(name, value, f"it must be one of {choices}.{did_you_mean(value, choices)}")
    return value


def function(name: str, value: object, signature: str) -> None:
    if not callable(value):
        raise refuse(name, value, f"it must be a function: {signature}.")


def listed_size(name: str, value: object) -> None:
    """Refuses a list or a range that would take NumPy minutes and all memory to read."""
    size, inner = 1, value
    for _ in range(64):
        if not isinstance(inner, list | tuple | range) or not inner:
            break
        size = size * len(inner[: _MOST_LISTED + 1] if type(inner) is range else inner)
        inner = inner[0]
    if size > _MOST_LISTED:
        raise InvalidData(f"{name} lists more than {_MOST_LISTED:,} values. Give NumPy arrays.")


def epochs(value: object) -> tuple[int, ...] | None:
    """Returns a choice of epochs as a tuple, or None for all of them."""
    if value is None:
        return None
    if not isinstance(_scalar(value), Iterable) or isinstance(value, str | bytes | Mapping):
        raise refuse("epochs", value, "it must be a list of epoch ids, such as [-1], or None.")
    if len(given := list(itertools.islice(_scalar(value), MAX_EPOCHS + 1))) > MAX_EPOCHS:
        raise refuse("epochs", value, f"it may list at most {MAX_EPOCHS:,} ids. None is all.")
    return tuple(integer("epochs", epoch, least=None) for epoch in given)
