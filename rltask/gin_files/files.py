"""Finding gin files, and pointing at their lines."""

import importlib.resources
import importlib.util  # Gin's reader of packages uses it without importing it.
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gin

from rltask.errors import Error
from rltask.values import checks

# Gin does not tell its search paths, but it asks every reader about each. This one only listens.
_asked: list[str] = []
gin.config.register_file_reader(lambda path: None, _asked.append)


class ConfigError(Error, ValueError):
    """A config cannot be used. The message says where and why."""


class Place(NamedTuple):
    source: str
    line: int = 0  # 0 outside a file.
    text: str = ""

    def error(self, problem: str) -> ConfigError:
        """Returns an error that shows the line, and names its characters that are not ASCII."""
        text, problem = self.text.replace("\t", " ").strip(" "), str(Error(problem))[:600]
        if odd := [c for c in dict.fromkeys(text.split("#")[0]) if not " " <= c <= "~"][:3]:
            names = ", ".join(f"U+{ord(c):04X} {unicodedata.name(c, '')}".strip() for c in odd)
            problem += f" The line holds {names}. Retype it, or save the file as UTF-8."
        shown = "".join(c if c.isprintable() else "?" for c in str(Error(text))[:120])
        where = f"{self.source}, line {self.line}" if self.line else self.source
        return ConfigError(f"{where}: {problem}\n    {shown}".rstrip())


def shipped() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("rltask.gin_configs")))
    return {path.stem: path for path in sorted(folder.glob("*.gin"))}


def find(name: str, includer: Path | None = None) -> Path:
    """Returns the file of this name: beside its includer, where gin would find it, or shipped."""
    itself = None
    for path in map(Path, _candidates(name, includer)):
        if os.path.exists(path) and not path.is_dir():
            if not (includer and path.samefile(includer)):
                return path
            itself = path
    if itself:
        return itself
    nearby = [str(path) for path in Path(name[:255]).parent.glob("*.gin")]
    raise ConfigError(
        f"There is no config {name!r}.{checks.did_you_mean(name, [*nearby, *shipped()])} "
        f"Give a gin file, or one of: {', '.join(shipped())}."
    )


def _candidates(name: str, includer: Path | None) -> Iterator[str | Path]:
    yield from (includer.parent / name if includer else name, name)
    _asked.clear()
    quietly(gin.parse_config_file, absent := "no-such-folder/file")
    for path in [os.path.join(asked.removesuffix(absent), name) for asked in _asked]:
        yield path
        if quietly(gin.resource_reader.system_path_file_exists, path):
            with quietly(gin.resource_reader.system_path_reader, path) as in_package:
                yield in_package.name
    yield shipped().get(name.removesuffix(".gin"), name)


def quietly(search: Callable[[str], Any], name: str) -> Any:
    """Calls one of gin's searches, without its logging. Returns None if it finds no file."""
    handlers, logging.root.handlers = logging.root.handlers, [logging.NullHandler()]
    try:
        return search(name)
    except (OSError, TypeError) as error:  # The second is for a folder that is no package.
        if not re.fullmatch("(Unable to open file|expected str, bytes or).*", str(error)):
            raise
    finally:
        logging.root.handlers = handlers


def without_waiting(path: str, flags: int) -> int:
    """Opens a file, or a pipe whether or not it has a writer."""
    if hasattr(os, "O_NONBLOCK"):
        os.set_blocking(descriptor := os.open(path, flags | os.O_NONBLOCK), True)
        return descriptor
    return os.open(path, flags)


def without_gin_suffix(error: BaseException) -> str:
    return str(error).split("\n  In call to configurable")[0]
