"""Reads gin files, remembering where each binding stands so that errors can point at it."""

import codecs
import contextlib
import importlib.resources
import inspect
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
from gin import config_parser

from rltask import checks
from rltask.errors import BatchTooLarge, Error, InvalidArgument


class ConfigError(Error, ValueError):
    """A config cannot be used. The message says where and why."""


class _Place(NamedTuple):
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


class _Names(config_parser.ParserDelegate):  # type: ignore[misc]
    """Notes each @reference and %macro for checking, and then lets gin make it."""

    def __init__(self) -> None:
        self.macros: list[str] = []
        self.calls: list[str] = []
        self.scopes: set[str] = set()
        self._gin = gin.config.ParserDelegate()

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        configurable = _configurable(scoped_selector.rsplit("/", 1)[-1])
        self.scopes.update(scoped_selector.split("/")[:-1])
        if evaluate:
            self.calls.append(configurable.name)
        return self._gin.configurable_reference(scoped_selector, evaluate)

    def macro(self, name: str) -> Any:
        reference = self._gin.macro(name)
        if reference.selector == "gin.macro":  # Not a constant, so the config must define it.
            self.macros.append(name)
        return reference


class Bindings:
    """Binds configs into gin, one statement at a time."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, _Place]] = {}  # By argument, then by configurable.
        self._macro_uses: dict[str, _Place] = {}
        self._macro_places: dict[str, _Place] = {}
        self._used_scopes: set[str] = set()
        self._scope_places: dict[str, _Place] = {}
        self._calls: dict[str, _Place] = {}  # Where a reference such as @name() stands.

    def read(self, path: Path, overrides: Sequence[str]) -> None:
        if os.getcwd() not in sys.path:  # So that `import my_envs` works as under `python -m`.
            sys.path.append(os.getcwd())
        self._read_file(path, including=())
        for override in overrides:
            self._read_text(override.strip(), "--gin", Path(), including=())
        for name, place in self._macro_uses.items():
            if name not in self._macro_places:
                hint = checks.did_you_mean(name, self._macro_places)
                raise place.error(f"The macro %{name} is not defined.{hint}")
        for name, place in self._macro_places.items():
            # A file may keep spare macros, but not one that looks like a binding without its class.
            hint = _hint_at_binding(name, exact=place.source != "--gin")
            if name not in self._macro_uses and (hint or place.source == "--gin"):
                raise place.error(f"This defines a macro, but nothing uses %{name}.{hint}")
        for scope, place in self._scope_places.items():
            if scope not in self._used_scopes:  # No error, since code can enter a scope as well.
                warning = place.error(f"No reference enters the scope {scope}/.")
                print(f"rltask: warning: {warning}", file=sys.stderr)
        if "env" not in gin.get_bindings("RLTask", resolve_references=False):
            raise ConfigError(f"{path} names no environment. Add: RLTask.env = 'CartPole-v1'")

    def _read_file(self, path: Path, including: tuple[Path, ...]) -> None:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Bytes of another encoding do no harm in a comment, and are refused anywhere else.
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
        self._read_text(text, str(path), path.parent, (*including, path.resolve()))

    def _read_text(self, text: str, source: str, folder: Path, including: tuple[Path, ...]) -> None:
        lines = re.split(r"\r\n|\r|\n", text)

        def place(line: int) -> _Place:
            line = min(line, len(lines))
            return _Place(source, line if including else 0, lines[line - 1])

        names = _Names()
        parser = None
        while True:
            try:
                parser = parser or config_parser.ConfigParser("\n".join([*lines, ""]), names)
                statement = parser.parse_statement()
            except (SyntaxError, tokenize.TokenError) as error:
                line = getattr(error, "lineno", None) or error.args[1][0]
                raise place(line).error(_syntax_advice(error, in_shell=not including)) from None
            except (ValueError, KeyError, TypeError) as error:
                problem, _, where = str(error).partition("\n  In ")
                found = re.search(r"line (\d+)", where)
                line = int(found[1]) if found else parser.current_token.start[0] if parser else 1
                raise place(line).error(problem) from None
            if statement is None:
                self._used_scopes |= names.scopes
                return
            here = place(statement.location.line_num)
            self._macro_uses |= dict.fromkeys(names.macros, here)
            self._calls |= dict.fromkeys(names.calls, here)
            names.macros, names.calls = [], []
            if isinstance(statement, config_parser.IncludeStatement):
                self._include(statement.filename, here, folder, including)
                continue
            try:
                self._apply(statement, here)
            except (ValueError, KeyError, ImportError) as error:
                raise here.error(str(error).split("\n  In ")[0]) from None

    def _include(self, name: str, here: _Place, folder: Path, including: tuple[Path, ...]) -> None:
        try:
            path = find(name, folder)
        except ConfigError as error:
            raise here.error(str(error)) from None
        if path.resolve() in including:
            raise here.error(f"{path} includes itself. Remove this line.")
        self._read_file(path, including)

    def _apply(self, statement: Any, here: _Place) -> None:
        if isinstance(statement, config_parser.ImportStatement):
            gin.parse_config(statement.format())
        elif isinstance(statement, config_parser.BlockDeclaration):
            _configurable(statement.selector)
        else:
            scope, selector, argument, value, _ = statement
            if "\ufffd" in repr(value):
                raise ValueError("This value is not UTF-8 text. Save the file as UTF-8.")
            if argument:
                _check_parameter(selector, argument)
                gin.bind_parameter((scope, selector, argument), value)
                self._places.setdefault(argument, {})[_configurable(selector).name] = here
                if scope:
                    self._scope_places |= dict.fromkeys(scope.split("/"), here)
            else:
                name = f"{scope}/{selector}" if scope else selector
                gin.bind_parameter((name, "gin.macro", "value"), value)
                self._macro_places[name] = here

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Adds to an error about an argument the place where that argument was bound."""
        try:
            yield
        except (InvalidArgument, BatchTooLarge) as error:
            # Learners share names such as batch_size. Only the one that was called is to blame.
            places, operative = self._places.get(error.argument, {}), gin.operative_config_str()
            called_places = [
                p for name, p in places.items() if f"{name}.{error.argument} =" in operative
            ]
            if blamed := called_places or list(places.values()):
                raise blamed[-1].error(without_gin_suffix(error)) from None
            raise
        except TypeError as error:
            called = re.search(
                r"No values supplied by Gin.*?configurable '(\w+)'", str(error), re.S
            )
            if not called or called[1] not in self._calls:
                raise
            problem = str(error).split("\n")[0]
            remedy = "Bind that, or leave out the parentheses so that rltask makes the call."
            raise self._calls[called[1]].error(f"{problem}. {remedy}") from None


def _syntax_advice(error: Exception, in_shell: bool) -> str:
    problem = str(error.args[0]).split("\n")[0].rstrip(".")
    problem = "This is not a value" if "malformed node" in problem else problem
    example = """--gin "RLTask.env='CartPole-v1'\"""" if in_shell else "RLTask.env = 'CartPole-v1'"
    return (
        f"{problem}. A binding looks like {example}, with text in quotes, a configurable after @ "
        "as in @AWR, and True, False and None capitalised."
    )


def _registry() -> dict[str, Any]:
    """Gin has no public list of its configurables."""
    return {k: v for k, v in gin.config._REGISTRY.items() if not k.startswith("gin.")}


def _configurable(selector: str) -> Any:
    if found := gin.config._REGISTRY.get_match(selector):
        return found
    names = sorted({entry.name for entry in _registry().values()})
    hint = checks.did_you_mean(selector.rsplit(".", 1)[-1], names)
    raise ValueError(f"Nothing configurable is named {selector!r}.{hint or _listing(names)}")


def _parameters(configurable: Any) -> list[str]:
    names = inspect.signature(configurable.wrapped).parameters
    return [name for name in names if name not in (configurable.denylist or ())]


def _check_parameter(selector: str, argument: str) -> None:
    configurable = _configurable(selector)
    names = _parameters(configurable)
    kinds = [p.kind for p in inspect.signature(configurable.wrapped).parameters.values()]
    if argument not in names and inspect.Parameter.VAR_KEYWORD not in kinds:
        hint = _hint_at_binding(argument, exact=True) or checks.did_you_mean(argument, names)
        raise ValueError(f"{selector} has no parameter {argument!r}.{hint or _listing(names)}")


def _hint_at_binding(argument: str, exact: bool = False) -> str:
    """Names a binding, of any configurable, that takes this argument or a similar one."""
    bindings = {p: f"{c.name}.{p}" for c in _registry().values() for p in _parameters(c)}
    near = argument if exact else checks.nearest(argument, bindings)
    return f" Did you mean {bindings[near]!r}?" if near in bindings else ""


def _listing(names: Iterable[str]) -> str:
    return f" Choose from: {', '.join(names)}."
