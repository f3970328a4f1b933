"""Reads gin files, remembering where each binding stands so that errors can point at it."""

import codecs
import contextlib
import os
import re
import sys
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from rltask import checks
from rltask.errors import BatchTooLarge, InvalidArgument
from rltask.gin_files import registry, trax_configs
from rltask.gin_files.files import ConfigError, Place, find, without_gin_suffix


def parse_config_file(path: str | os.PathLike[str], bindings: Sequence[str] | None = None) -> None:
    """Binds a gin file, and then some further bindings, as `rltask train` does.

    What a config of Trax's means for parts that are not imported is skipped, with one warning.
    """
    if isinstance(bindings, str):
        raise checks.refuse("bindings", bindings, "it must be a list, such as ['RLTask.seed=1'].")
    parsed = Bindings(overrides_name="bindings")
    parsed.read(find(os.fspath(path)), bindings or ())
    for notice in parsed.notices:
        warnings.warn(notice, stacklevel=2)


class _Names(config_parser.ParserDelegate):  # type: ignore[misc]
    """Notes each @reference and %macro for checking, and then lets gin make it."""

    def __init__(self, is_for_trax: bool) -> None:
        self.is_for_trax = is_for_trax
        self.unknown: list[str] = []  # Only a config of Trax's may have such references.
        self.macros: list[str] = []
        self.calls: list[str] = []
        self.scopes: set[str] = set()
        self.last_reference = ""
        self._gin = gin.config.ParserDelegate()

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        *scopes, selector = scoped_selector.split("/")
        self.last_reference = selector
        if self.is_for_trax and not registry.matches(selector):
            self.unknown.append(selector)
            return None
        configurable = registry.configurable(selector)
        self.scopes.update(scopes)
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

    def __init__(self, overrides_name: str = "--gin") -> None:
        self._overrides_name = overrides_name
        self._places: dict[str, dict[str, Place]] = {}  # By argument, then by configurable.
        self._macro_uses: dict[str, Place] = {}
        self._macro_places: dict[str, Place] = {}
        self._used_scopes: set[str] = set()
        self._scope_places: dict[str, Place] = {}
        self._calls: dict[str, Place] = {}  # Where a reference such as @name() stands.
        self._skipped: trax_configs.Skipped | None = None  # None unless the config is Trax's.
        self._needs: dict[tuple[str, str, str], trax_configs.Needs] = {}  # By binding.
        self.notices: list[str] = []

    def read(self, path: Path, overrides: Sequence[str]) -> None:
        if os.getcwd() not in sys.path:  # So that `import my_envs` works as under `python -m`.
            sys.path.append(os.getcwd())
        self._read_file(path, including=())
        for override in overrides:
            self._read_text(override.strip(), self._overrides_name, Path(), including=())
        if self._skipped:
            self._macro_uses = trax_configs.check_needs(self._needs)
            self.notices += self._skipped.notices(path)
            self._skipped.note_agent()
        for name, place in self._macro_uses.items():
            if name not in self._macro_places:
                hint = checks.did_you_mean(name, self._macro_places)
                raise place.error(f"The macro %{name} is not defined.{hint}")
        for name, place in self._macro_places.items():
            # A file may keep spare macros, but not one that looks like a binding without its class.
            hint = registry.hint_at_binding(name, exact=place.line > 0)
            is_suspect = not place.line or (hint and not self._skipped)
            if name not in self._macro_uses and is_suspect:
                raise place.error(f"This defines a macro, but nothing uses %{name}.{hint}")
        for scope, place in self._scope_places.items():
            if scope not in self._used_scopes:  # No error, since code can enter a scope as well.
                self.notices.append(str(place.error(f"No reference enters the scope {scope}/.")))

    def _read_file(self, path: Path, including: tuple[Path, ...]) -> None:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Bytes of another encoding do no harm in a comment, and are refused anywhere else.
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
        if trax_configs.is_for_trax(text):
            self._skipped = self._skipped or trax_configs.Skipped()
        self._read_text(text, str(path), path.parent, (*including, path.resolve()))

    def _read_text(self, text: str, source: str, folder: Path, including: tuple[Path, ...]) -> None:
        lines = re.split(r"\r\n|\r|\n", text)

        def place(line: int) -> Place:
            line = min(line, len(lines))
            return Place(source, line if including else 0, lines[line - 1])

        names = _Names(is_for_trax=bool(including and self._skipped))
        parser = None
        while True:
            try:
                parser = parser or config_parser.ConfigParser("\n".join([*lines, ""]), names)
                statement = parser.parse_statement()
            except (SyntaxError, tokenize.TokenError) as error:
                line = getattr(error, "lineno", None) or error.args[1][0]
                raise place(line).error(_syntax_advice(error, in_shell=source == "--gin")) from None
            except (ValueError, KeyError, TypeError) as error:
                problem, _, where = str(error).partition("\n  In ")
                found = re.search(r"line (\d+)", where)
                line = int(found[1]) if found else parser.current_token.start[0] if parser else 1
                raise place(line).error(problem) from None
            if statement is None:
                self._used_scopes |= names.scopes
                return
            here = place(statement.location.line_num)
            macros, calls, unknown = names.macros, names.calls, names.unknown
            names.macros, names.calls, names.unknown = [], [], []
            if isinstance(statement, config_parser.IncludeStatement):
                self._include(statement.filename, here, folder, including)
                names.is_for_trax = bool(including and self._skipped)
                continue
            try:
                if self._skipped and names.is_for_trax:
                    if getattr(statement, "arg_name", "") in trax_configs.AGENT_ARGUMENTS:
                        self._skipped.chosen = names.last_reference.rpartition(".")[2]
                    statement = self._skipped.sift(statement)
                if statement is not None:
                    self._macro_uses |= dict.fromkeys(macros, here)
                    self._calls |= dict.fromkeys(calls, here)
                    self._apply(statement, here)
                    self._note_needs(statement, trax_configs.Needs(here, macros, unknown))
            except (ValueError, KeyError, ImportError) as error:
                raise here.error(str(error).split("\n  In ")[0]) from None

    def _include(self, name: str, here: Place, folder: Path, including: tuple[Path, ...]) -> None:
        try:
            path = find(name, folder)
        except ConfigError as error:
            raise here.error(str(error)) from None
        if path.resolve() in including:
            raise here.error(f"{path} includes itself. Remove this line.")
        self._read_file(path, including)

    def _apply(self, statement: Any, here: Place) -> None:
        if isinstance(statement, config_parser.ImportStatement):
            gin.parse_config(statement.format())
        elif isinstance(statement, config_parser.BlockDeclaration):
            registry.configurable(statement.selector)
        else:
            scope, selector, argument, value, _ = statement
            if "\ufffd" in repr(value):
                raise ValueError("This value is not UTF-8 text. Save the file as UTF-8.")
            if argument:
                registry.check_parameter(selector, argument)
                gin.bind_parameter((scope, selector, argument), value)
                self._places.setdefault(argument, {})[registry.configurable(selector).name] = here
                if scope:
                    self._scope_places |= dict.fromkeys(scope.split("/"), here)
            else:
                name = f"{scope}/{selector}" if scope else selector
                gin.bind_parameter((name, "gin.macro", "value"), value)
                self._macro_places[name] = here

    def _note_needs(self, statement: Any, needs: trax_configs.Needs) -> None:
        if isinstance(statement, config_parser.BindingStatement):
            self._needs[statement[:3]] = needs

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
