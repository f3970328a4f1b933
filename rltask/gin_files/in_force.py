"""The bindings in force, read back from gin. Its own texts leave out every value but a literal."""

import contextlib
import re
import threading
from collections.abc import Iterable
from typing import Any

import gin
import numpy as np
import xxhash
from gin import config_parser

from rltask.gin_files import registry

LOCK = threading.RLock()  # Held while a loaded run's bindings take the place of the program's.
DYNAMIC = "from __gin__ import dynamic_registration\n"
# In a run's config these come before a binding that a gin file cannot hold, and one of the past.
FROM_PYTHON, EARLIER = "# From Python: ", "#     "
_MOST_SHOWN = 16  # Of a list's or an array's items. More are told by a checksum.
_SECTION = re.compile(r"^# Parameters for (\S+):$", re.MULTILINE)
_BINDING = re.compile(r"^([\w./]+) = (?:\\\n)?(.*(?:\n .*)*)", re.MULTILINE)
_REFERENCE = re.compile(r"(?<![\w'\"])([@%])([\w./]+)")


def operative() -> str:
    """Returns gin's operative config, with each long text in one piece, so that masks find it."""
    return re.sub(r"'\n +'", "", gin.operative_config_str())


def configurables(config: str, names: Iterable[str] = ()) -> dict[str, Any]:
    """Returns those that one of gin's texts has a section for, and these, by its scoped names."""
    context = gin.config.ParseContext()
    if DYNAMIC in config:  # Then its imports, which come first, give the names.
        for statement in config_parser.ConfigParser(config.partition("\n\n")[0], None):
            context.process_import(statement)
    found = {name: registry.matches(name, context) for name in [*_SECTION.findall(config), *names]}
    return {name: entries[0] for name, entries in found.items() if len(entries) == 1}


def name_in(configurable: str, argument: str) -> str:
    """Returns the text, or the name of the reference, that an argument is bound to. Or ""."""
    value = gin.get_bindings(configurable, resolve_references=False).get(argument, "")
    while repr(value).startswith("%"):  # A macro or a constant.
        value = gin.query_parameter(repr(value)[value.selector.endswith("constant") :])
    return str(value).lstrip("@")


def owner(key: str) -> str:
    """Returns the configurable of a binding such as "scope/name.argument"."""
    return key.rpartition(".")[0]


def written(config: str) -> dict[str, str]:
    """Returns the bindings and macros in gin's text or a run's config, each value on one line."""
    found = _BINDING.findall(config.replace(FROM_PYTHON, ""))
    return {key: re.sub(r"\n +", " ", value).strip() for key, value in found}


def without(config: str, keys: Iterable[str]) -> str:
    unwanted = set(keys)
    return _BINDING.sub(lambda found: "\0" if found[1] in unwanted else found[0], config).replace(
        "\0\n", ""
    )


def unwritten() -> dict[str, Any]:
    """Returns the bindings whose values are no literals, such as `np.float64(2)` or a function."""
    config, found = gin.config_str(), dict[str, Any]()
    known = written(config)
    for name, entry in configurables(config).items():
        selector = "/".join([*name.split("/")[:-1], entry.selector])
        own = gin.get_bindings(selector, resolve_references=False, inherit_scopes=False)
        found |= {f"{name}.{k}": v for k, v in own.items() if f"{name}.{k}" not in known}
    return found


def named_values(config: str) -> dict[str, Any]:
    """Returns the value of each constant and each macro that a text defines or uses."""
    texts, found = written(config), {}
    for name in {*referred_to(config, "%"), *(key for key in texts if "." not in key)}:
        with contextlib.suppress(ValueError):
            found[name] = gin.query_parameter(f"%{name}" if name in texts else name)
    return found


def used() -> dict[str, str]:
    """Returns, as text, every binding of the configurables that have been called."""
    config = operative()
    called, others = set(configurables(config)), unwritten() | named_values(config)
    is_used = (key for key in others if "." not in key or owner(key) in called)
    return written(config) | {key: described(others[key]) for key in is_used}


def referred_to(config: str, signs: str) -> list[str]:
    """Returns the name after each @, or each %, in a text's values."""
    found = _REFERENCE.findall(" ".join(written(config).values()))
    return [name for sign, name in found if sign in signs]


def reached(bindings: dict[str, str], keys: Iterable[str]) -> set[str]:
    """Returns these keys, and those of all that their values refer to, directly or not."""
    found, left = set[str](), list(keys)
    while left:
        found.add(key := left.pop())
        for _, name in _REFERENCE.findall(bindings.get(key, "")):
            own = (k for k in bindings if k == name or _base(owner(k)) == _base(name))
            left += set(own) - found
    return found


def _base(name: str) -> str:
    return re.split(r"[./]", name)[-1]


def described(value: Any) -> str:
    """Returns a text that is the same for an equal value in another process."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{k!r}: {described(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | tuple):
        text = f"[{', '.join(map(described, value))}]"
        is_short = len(value) <= _MOST_SHOWN
        return (
            text
            if is_short
            else f"<{len(value)} items {xxhash.xxh3_64_hexdigest(ascii(text).encode())}>"
        )
    if hasattr(value, "__array__") and hasattr(value, "shape"):
        if (array := np.asarray(value)).size <= _MOST_SHOWN or array.dtype.hasobject:
            return described(array.tolist())
        return f"<{array.dtype}{list(array.shape)} {xxhash.xxh3_64_hexdigest(array.tobytes())}>"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(described, value)))}}}"
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).split("\n"))
