"""Binds what gin's parser reads, remembering each binding's line so that errors can point at it."""

import collections
import contextlib
import io
import os
import re
import sys
import tokenize
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import webencodings
from gin import config_parser

from rltask.errors import BatchTooLarge, InvalidArgument
from rltask.gin_files import files, registry, trax_configs
from rltask.gin_files.files import ConfigError, Place
from rltask.values import checks

_LIMITS = {"files": 200, "bytes": 2**20, "tokens": 50_000, "values": 100_000}
_DEEPEST, _MOST_JOINED, _MACRO = 50, 200, "gin.macro"
_TOO_DEEP = f"This value is nested more than {_DEEPEST} deep. Make it in Python."
_MISTAKES = ValueError, KeyError, ImportError, SyntaxError, OSError, RecursionError
_MISREAD = {  # Pairs of tokens that gin takes for something else.
    ("-", "%"): "Gin would drop the minus sign before this macro. Put it in the macro's value.",
    ("-", "@"): "Gin would drop the minus sign before this reference. Remove it.",
    (",", "000"): "Gin would read a number such as 1,000 as two. Write 1000, or 1, 0.",
}


def parse_config_file(path: str | os.PathLike[str], bindings: Sequence[str] | None = None) -> None:
    """Binds a gin file, and then some further bindings, as `rltask train` does.

    What a config of Trax's means for parts that are not imported is skipped, with one warning.
    """
    if isinstance(bindings, str):
        raise checks.refuse("bindings", bindings, "it must be a list, such as ['RLTask.seed=1'].")
    parsed = Bindings(is_command=False)
    parsed.read(path, bindings or ())
    for notice in parsed.notices:
        warnings.warn(notice, stacklevel=2)


class Names(gin.config.ParserDelegate):  # type: ignore[misc]
    """Looks up the @references of one file, after its imports."""

    def __init__(self) -> None:
        super().__init__()
        self.context = gin.config.ParseContext()
        self.trax: trax_configs.Sieve | None = None

    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Any:
        *scopes, name = scoped_name.split("/")
        if self.trax and not registry.matches(name, self.context):
            return trax_configs.Unknown(name)
        entry = registry.configurable(name, self.context)
        name = entry.selector if registry.is_dynamic(self.context) else name
        return super().configurable_reference("/".join([*scopes, name]), evaluate)


class Bindings:
    """Binds a config into gin, one statement at a time."""

    def __init__(self, is_command: bool = True) -> None:
        self._overrides = "--gin" if is_command else "bindings"
        self._runs_users_code = not is_command
        self._bound: dict[tuple[str, str, str], tuple[Place, Any]] = {}  # Scope, name, argument.
        self._reached: dict[tuple[str, str], Place] = {}  # The references in use: scope, name.
        self._unplaced = gin.config_str()  # What gin has bound without us.
        self._spent = collections.Counter[str]()
        self._trax: trax_configs.Sieve | None = None  # None unless the config is Trax's.
        self.notices: list[str] = []

    def read(self, path: str | os.PathLike[str], overrides: Sequence[str]) -> None:
        if os.getcwd() not in sys.path:  # So that `import my_envs` works as under `python -m`.
            sys.path.append(os.getcwd())
        self._read_file(source := os.fspath(path), Place(source), including=[])
        self._read_text("\n".join(map(str.strip, overrides)), including=[])
        self.notices += self._trax.finish(source) if self._trax else []
        self._expand_all()
        self._check_effects()

    def _names(self) -> Names:
        return Names()

    def _spend(self, what: str, count: int, place: Place) -> None:
        self._spent[what] += count
        if self._spent[what] > _LIMITS[what]:
            raise place.error(
                f"The config has more than {_LIMITS[what]:,} {what}, where an include or a macro "
                "counts each time that it is used. Repeat less, or make large values in Python."
            )

    def _read_file(self, name: str, here: Place, including: list[Path]) -> None:
        self._spend("files", 1, here)
        try:
            path = files.find(name, including[-1] if including else None)
        except ConfigError as missing:
            if not files.quietly(gin.parse_config_file, name):  # With the program's own readers.
                raise here.error(str(missing)) if including else missing from None
            self._unplaced += gin.config_str()
            return
        if any(map(path.samefile, including)):
            raise here.error(f"{path} includes itself. Remove this line.")
        with open(path, "rb", opener=files.without_waiting) as file:
            self._spend("bytes", len(data := file.read(_LIMITS["bytes"] + 1)), here)
        if not data and not path.is_file():
            raise here.error(f"{path} is a pipe or a device, and nothing writes to it.")
        # Bytes of another encoding do no harm in a comment, and are refused anywhere else.
        self._read_text(webencodings.decode(data, "utf-8")[0], [*including, path])

    def _read_text(self, text: str, including: list[Path]) -> None:
        """Binds the text of the last of these files, or with none the overrides."""
        text = io.StringIO(text, newline=None).read()
        lines, names, parser = text.removesuffix("\n").split("\n"), self._names(), None

        def place(line: int) -> Place:
            line = min(line, len(lines))
            source = (str(including[-1]), line) if including else (self._overrides, 0)
            return Place(*source, lines[line - 1])

        if trax_configs.SIGN.search(self._checked_code(text, place)) and including:
            self._trax = self._trax or trax_configs.Sieve()
        while True:
            names.trax = self._trax if including else None
            try:
                parser = parser or config_parser.ConfigParser(f"{text}\n", names)
                if (statement := parser.parse_statement()) is None:
                    return
            except (SyntaxError, tokenize.TokenError) as error:
                here = place(getattr(error, "lineno", None) or error.args[1][0])
                raise here.error(_syntax_advice(error, here)) from None
            except (ValueError, TypeError) as error:  # Of a reference, or of a dict's key.
                problem, _, where = str(error).partition("\n  In bindings string line ")
                line = where.split()[0] if where else parser.current_token.start[0] if parser else 1
                raise place(int(line)).error(problem) from None
            here = place(statement.location.line_num)
            try:
                self._apply(statement, here, names, including)
            except ConfigError:
                raise
            except _MISTAKES as error:
                raise here.error(str(error)) from None

    def _checked_code(self, text: str, place: Callable[[int], Place]) -> str:
        """Refuses what gin's parser would misread or not finish. Returns its tokens."""
        code, depth, joined = [""], 0, 0
        with contextlib.suppress(SyntaxError, tokenize.TokenError):  # Left to gin's parser.
            for kind, word, (line, _), _, _ in tokenize.generate_tokens(io.StringIO(text).readline):
                self._spend("tokens", 1, here := place(line))
                if kind == tokenize.ERRORTOKEN:
                    break
                if kind not in (tokenize.COMMENT, tokenize.NL):
                    depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
                    joined = joined + 1 if kind == tokenize.STRING else 0
                    if joined > _MOST_JOINED:
                        raise here.error(f"Over {_MOST_JOINED} strings adjoin. Write them as one.")
                    if problem := _TOO_DEEP if depth > _DEEPEST else _MISREAD.get((code[-1], word)):
                        raise here.error(problem)
                    code.append("''" if joined else word)
        return " ".join(code)

    def _apply(self, statement: Any, here: Place, names: Names, including: list[Path]) -> None:
        if isinstance(statement, config_parser.IncludeStatement):
            self._read_file(statement.filename, here, including)
        elif isinstance(statement, config_parser.ImportStatement):
            if not (names.trax and names.trax.skips_import(statement.module)):
                names.context.process_import(statement)
                gin.parse_config(statement.format())  # For gin's texts to have it.
                self._runs_users_code |= statement.module.split(".")[0] not in ("rltask", "__gin__")
        elif isinstance(statement, config_parser.BindingStatement):
            self._bind(statement, here, names)
        elif not names.trax:  # A block's first line.
            registry.configurable(statement.selector, names.context)

    def _bind(self, statement: Any, here: Place, names: Names) -> None:
        scope, name, argument, value, _ = statement
        if not argument:
            scope, argument = f"{scope}/{name}".strip("/"), "value"
            [entry] = registry.matches(_MACRO)
        elif not names.trax:
            entry = registry.configurable(name, names.context)
        elif not (entry := names.trax.meant_by(name, argument, value, names.context)):
            return
        if "\ufffd" in repr(value):
            raise ValueError("This value is not UTF-8 text.")
        try:
            gin.bind_parameter(key := (scope, entry.selector, argument), value)
        except ValueError:
            raise ValueError(registry.no_parameter(name, entry, argument)) from None
        self._bound[key] = here, value

    def _expand_all(self) -> None:
        for (scope, name, _), (place, value) in self._bound.items():
            self._expand(value, place, scope, trail=[], used=name != _MACRO)

    def _expand(self, value: Any, place: Place, scope: str, trail: list[Any], used: bool) -> None:
        """Goes through a value as gin will, but calls nothing. `trail` is the way to it."""
        self._spend("values", 1, place)
        if max(len(trail), scope.count("/"), len(getattr(value, "scopes", ()))) > _DEEPEST:
            raise place.error(_TOO_DEEP)
        if isinstance(value, trax_configs.Unknown) and used:
            raise place.error(value.problem())
        if isinstance(value, list | tuple | dict):
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                self._expand(item, place, scope, [*trail, None], used)
        elif isinstance(value, gin.config.ConfigurableReference):
            key = scope, name = value.config_key[0] or scope, value.config_key[1]
            if used:
                self._reached[key] = place
            if not value.evaluate:
                return
            if key in trail:
                raise place.error(f"{value!r} is defined by itself. Give it a value of its own.")
            bound = gin.get_bindings(f"{scope}/{name}".strip("/"), False, name != _MACRO)
            if name == _MACRO and used and not bound:
                hint = checks.did_you_mean(scope, (k[0] for k in self._bound if k[1] == _MACRO))
                raise place.error(f"The macro %{scope} is not defined.{hint}")
            for argument, own in bound.items():
                there = self._bound.get((*key, argument), (place,))[0]
                self._expand(own, there, scope, [*trail, key], used)

    def _check_effects(self) -> None:
        """Refuses a macro or a scoped binding that is meant to have an effect, and has none."""
        unplaced = re.findall(r"[%@]([\w./]+)", self._unplaced)
        scopes = [scope.split("/") for scope in [*unplaced, *(key[0] for key in self._reached)]]
        entered = {"/".join(own[:n]) for own in scopes for n in range(len(own) + 1)}
        ours = registry.our_bindings()
        for (scope, name, _), (place, _) in self._bound.items():
            if name == _MACRO and scope not in entered:
                # A file may keep spare ones, unless they look like our bindings.
                word = scope.split("/")[-1]
                meant = ours.get(word if place.line else checks.nearest(word, ours))
                if not place.line or (meant and not self._trax):
                    hint = f" Did you mean {meant!r}?" if meant else ""
                    raise place.error(f"This defines a macro, but nothing uses %{scope}.{hint}")
            elif scope and scope not in entered:
                problem = f"No reference enters the scope {scope}/. Add one, or remove this line."
                if not self._runs_users_code:  # Which may enter it.
                    raise place.error(problem)
                self.notices.append(str(place.error(problem)))
                entered.add(scope)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Adds to an error about an argument the place where that argument was bound."""
        try:
            yield
        except (InvalidArgument, BatchTooLarge) as error:
            # Learners share names such as batch_size. Only the one that was called is to blame.
            called = gin.operative_config_str()
            keys = [key for key in self._bound if key[2] == error.argument and key[1] != _MACRO]
            keys.sort(key=lambda key: f"{key[1].split('.')[-1]}.{key[2]} =" in called)
            if keys:
                raise self._bound[keys[-1]][0].error(files.without_gin_suffix(error)) from None
            raise
        except TypeError as error:
            name = re.search(r"missing \d+ required.*?configurable '(\w+)'", str(error), re.S)
            for place in self._reached.values():
                if name and f"{name[1]}()" in place.text:
                    remedy = "Bind that, or leave out the parentheses to have rltask make the call."
                    raise place.error(f"{str(error).splitlines()[0]}. {remedy}") from None
            raise


def _syntax_advice(error: Exception, place: Place) -> str:
    problem = str(error.args[0]).split("\n")[0].rstrip(".")
    problem = "This is not a value" if "malformed node" in problem else problem
    if re.search(r"= *-?[\d.]+[, '_]\d", place.text):
        problem = "A number has a point for its decimals, and no comma or space: 0.99, or 1000"
    in_shell = place.source == "--gin"
    example = """--gin "RLTask.env='CartPole-v1'\"""" if in_shell else "RLTask.env = 'CartPole-v1'"
    return (
        f"{problem}. A binding looks like {example}, with text in quotes, a configurable after @ "
        "as in @AWR, and True, False and None capitalised."
    )
