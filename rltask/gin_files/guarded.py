"""Binding a config that may be a stranger's, apart from the program's own bindings."""

import collections
import contextlib
import functools
import importlib.util
import inspect
import os
import re
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
from gin import config_parser

from rltask.gin_files import in_force, registry, trax_configs
from rltask.gin_files.bindings import Bindings, Names
from rltask.gin_files.files import Place
from rltask.values import checks

_OUR_ENVS = ["rltask.envs"]  # Importing one of these only registers an environment.
_ENV_ID = re.compile(r"[\w./-]*:[A-Za-z][\w./-]*")


class _EmptyHere(collections.UserDict[Any, Any]):
    """Stands in for a dict, but in the thread that made it for an empty one of its own."""

    def __init__(self, shared: dict[Any, Any]) -> None:
        self._shared, self._by_thread = shared, {threading.get_ident(): dict[Any, Any]()}

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._by_thread.get(threading.get_ident(), self._shared)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Gives this thread an empty gin config for a while. Gin has no public way to do that."""
    with in_force.LOCK, gin.config_scope(None):
        names = "_CONFIG", "_OPERATIVE_CONFIG", "_SINGLETONS"
        empty: dict[str, Any] = {name: _EmptyHere(getattr(gin.config, name)) for name in names}
        empty |= {"_IMPORTS": set(), "_CONFIG_IS_LOCKED": False}
        before = {name: getattr(gin.config, name) for name in empty}
        try:
            vars(gin.config).update(empty)
            yield
        finally:
            vars(gin.config).update(before)


class _Refused(trax_configs.Unknown):
    """Stands for a reference that may not be called. Its text says why."""

    def problem(self) -> str:
        return str(self)


class _Names(Names):
    def __init__(self, refusal: Callable[[str, Any], str]) -> None:
        super().__init__()
        self._refusal = refusal

    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Any:
        if problem := self._refusal(scoped_name.split("/")[-1], self.context):
            return _Refused(problem)
        return super().configurable_reference(scoped_name, evaluate)


class Guarded(Bindings):
    """Imports and calls only what is of the allowed modules, or of their submodules.

    Args:
        source: Names the config in errors.
        wanted: Says whether to bind an argument, given one of rltask's configurables.
    """

    def __init__(self, source: str, allow: Sequence[str], wanted: Callable[[Any, str], bool]):
        super().__init__()
        if not isinstance(allow, list | tuple | set) or not all(
            isinstance(name, str) and re.fullmatch(r"\w+(\.\w+)*(?<!\.py)", name) for name in allow
        ):
            raise checks.refuse("allow", allow, "it must be a list of modules, like ['my_envs'].")
        self._overrides, self._allow, self._wanted = source, list(allow), wanted
        self._skipped: list[str] = []  # The imports.
        # The working directory may be the stranger's folder, so it is searched only if need be.
        if not all(map(_can_import, allow)) and os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())

    def bind(self, text: str, needs_imports: bool) -> None:
        """Binds a config. An import that is not allowed is skipped, unless it `needs_imports`."""
        for module in filter(_can_import, self._allow):  # The run's script may have imported it.
            self._read_text(f"import {module}", including=[])
        self._read_text(text, including=[])
        if self._skipped and needs_imports:
            raise Place(self._overrides).error(self._remedy(self._skipped))
        self._expand_all()

    def _remedy(self, modules: list[str]) -> str:
        names = list(dict.fromkeys([*self._allow, *modules]))
        return (
            f"It would run the code of {', '.join(modules)}. If you trust that and this run, pass "
            f"allow={names} to load, or to the command: "
            f"{' '.join(f'--allow {shlex.quote(name)}' for name in names)}"
        )

    def _names(self) -> Names:
        return _Names(self._refusal)

    def _refusal(self, name: str, context: Any) -> str:
        """Returns why a reference may not be called, or ""."""
        if (target := _target(name, context)) is None:
            if self._skipped:
                return self._remedy(self._skipped)
            return (
                "This value came from the program that trained, and gin does not know it. Allow "
                "the module that makes it configurable, or pass it as env or learner to load."
            )
        module = str(getattr(target, "__module__", None))
        is_harmless = _is_registered(target) and (
            _within(module, ["gin", *_OUR_ENVS])
            or (_within(module, ["rltask"]) and hasattr(target, "train_epoch"))
        )
        return "" if is_harmless or _within(module, self._allow) else self._remedy([module])

    def _apply(self, statement: Any, here: Place, names: Names, including: list[Path]) -> None:
        if isinstance(statement, config_parser.IncludeStatement):
            raise here.error("A run's own config includes no file, so this one has been altered.")
        if isinstance(statement, config_parser.ImportStatement):
            module = statement.module
            is_gins = statement.is_from and module.startswith("__gin__.")
            loaded = ["rltask"] * (module in sys.modules)
            if is_gins or _within(module, [*self._allow, *_OUR_ENVS, *loaded]):
                super()._apply(statement, here, names, including)
            else:
                self._skipped.append(module)
        elif isinstance(statement, config_parser.BindingStatement) and (
            not statement.arg_name or self._has_effect(statement, names.context)
        ):
            self._bind(statement, here, names)

    def _has_effect(self, binding: Any, context: Any) -> bool:
        target = _target(binding.selector, context)
        module = getattr(target, "__module__", None)
        if not (_is_registered(target) or _within(module, self._allow)):
            return False
        entry = registry.configurable(binding.selector, context)
        is_ours = _within(module, ["rltask"]) and not _within(module, _OUR_ENVS)
        return not is_ours or self._wanted(entry, binding.arg_name)

    def _expand(self, value: Any, place: Place, scope: str, trail: list[Any], used: bool) -> None:
        # Gymnasium imports whatever stands before the colon of an id.
        if used and type(value) is str and ":" in value:
            module = value.partition(":")[0]
            is_id = _ENV_ID.fullmatch(value) or _can_import(module)
            if is_id and not _within(module, [*self._allow, *_OUR_ENVS]):
                raise place.error(self._remedy([module]))
        super()._expand(value, place, scope, trail, used)


def _within(module: object, packages: list[str]) -> bool:
    return any(f"{module}.".startswith(f"{own}.") for own in packages)


def _can_import(module: str) -> bool:
    """Looks for its top-level package, which runs no code."""
    top = module.partition(".")[0]
    return top in sys.modules or bool(top and importlib.util.find_spec(top))


def _is_registered(target: Any) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        return callable(target) and bool(gin.get_configurable(target))
    return False


def _target(name: str, context: Any) -> Any:
    """Returns the function or class of this name, or None. Unlike gin, it imports nothing."""
    if not registry.is_dynamic(context):
        found = registry.matches(name)
        return found[0].wrapped if len(found) == 1 else None
    roots = {"gin": gin.config} | {
        own.bound_name(): sys.modules.get(
            own.module if own.is_from or own.alias else own.bound_name()
        )
        for own in context.imports
    }
    root, *path = name.split(".")
    with contextlib.suppress(KeyError, AttributeError):
        return functools.reduce(inspect.getattr_static, path, roots[root])
    return None
