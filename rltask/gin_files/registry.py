"""What gin knows of its configurables, and hints at the ones that a mistake may mean."""

import inspect
from collections.abc import Iterable
from typing import Any

import gin

from rltask import checks
from rltask.gin_files import in_force


def _registry() -> dict[str, Any]:
    """Gin has no public list of its configurables."""
    return {k: v for k, v in gin.config._REGISTRY.items() if not k.startswith("gin.")}


def matches(selector: str) -> list[str]:
    """Returns the full name of each configurable that a selector could mean."""
    return list(gin.config._REGISTRY.matching_selectors(selector))


def configurable(selector: str) -> Any:
    if found := gin.config._REGISTRY.get_match(selector):
        return found
    names = sorted({entry.name for entry in _registry().values()})
    hint = checks.did_you_mean(selector.rsplit(".", 1)[-1], names)
    raise ValueError(f"Nothing configurable is named {selector!r}.{hint or _listing(names)}")


def find(scoped_name: str) -> Any:
    """Returns a configurable by the name that gin's own texts give it, or None."""
    found = matches(scoped_name.rpartition("/")[2])
    return configurable(found[0]) if len(found) == 1 else None


def bound() -> list[Any]:
    """Returns each configurable that has bindings."""
    found = map(find, in_force.configurables(gin.config_str()))
    return list({entry.selector: entry for entry in found if entry}.values())


def is_users(entry: Any) -> bool:
    return str(entry.wrapped.__module__).partition(".")[0] not in ("rltask", "gin")


def parameters(entry: Any) -> list[str]:
    names = inspect.signature(entry.wrapped).parameters
    return [name for name in names if name not in (entry.denylist or ())]


def check_parameter(selector: str, argument: str) -> None:
    entry = configurable(selector)
    names = parameters(entry)
    kinds = [p.kind for p in inspect.signature(entry.wrapped).parameters.values()]
    if argument not in names and inspect.Parameter.VAR_KEYWORD not in kinds:
        hint = hint_at_binding(argument, exact=True) or checks.did_you_mean(argument, names)
        raise ValueError(f"{selector} has no parameter {argument!r}.{hint or _listing(names)}")


def hint_at_binding(argument: str, exact: bool = False) -> str:
    """Names a binding, of any configurable, that takes this argument or a similar one."""
    entries = sorted(_registry().values(), key=lambda c: c.name == "RLTask")
    bindings = {p: f"{c.name}.{p}" for c in entries for p in parameters(c)}  # The last one counts.
    near = argument if exact else checks.nearest(argument, bindings)
    return f" Did you mean {bindings[near]!r}?" if near in bindings else ""


def _listing(names: Iterable[str]) -> str:
    return f" Choose from: {', '.join(names)}."
