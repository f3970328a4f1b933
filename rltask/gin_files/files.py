"""Finding gin files, and pointing at their lines."""

import importlib.resources
from pathlib import Path
from typing import NamedTuple

from rltask import checks
from rltask.errors import Error


class ConfigError(Error, ValueError):
    """A config cannot be used. The message says where and why."""


class Place(NamedTuple):
    source: str
    line: int
    text: str

    def error(self, problem: str) -> ConfigError:
        shown = "".join(c if c.isprintable() else " " for c in self.text).strip()
        where = f"{self.source}, line {self.line}" if self.line else self.source
        return ConfigError(f"{where}: {problem}" + (f"\n    {shown}" if shown else ""))


def shipped() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("rltask.gin_configs")))
    return {path.stem: path for path in sorted(folder.glob("*.gin"))}


def find(name: str, beside: Path = Path()) -> Path:
    """Returns the file at this path, or else the shipped config of this bare name."""
    configs = shipped()
    for path in (beside / name, Path(name), configs.get(name.removesuffix(".gin"))):
        if path is not None and path.exists() and not path.is_dir():
            return path
    nearby = [str(path) for path in Path(name).parent.glob("*.gin")]
    raise ConfigError(
        f"There is no config {name!r}.{checks.did_you_mean(name, [*nearby, *configs])} "
        f"Give a gin file, or one of: {', '.join(configs)}."
    )


def without_gin_suffix(error: BaseException) -> str:
    return str(error).split("\n  In call to configurable")[0]
