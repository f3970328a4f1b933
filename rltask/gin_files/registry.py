"""Looking up gin's configurables, and hints at the ones that a mistake may mean."""

import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any

import gin

from rltask.values import checks

_OURS = ["AWR", "DQN", "PPO", "SAC", "Hindsight", "RayCollector", "ShardedStore"]
_OURS += ["from_d4rl", "from_minari", "rocking_car", "train"]


def matches(name: str, context: Any = None) -> list[Any]:
    """Returns each configurable that a name could mean, after the imports of a `ParseContext`."""
    try:
        entry = (context or gin.config.ParseContext()).get_configurable(name.split("/")[-1])
    except KeyError as ambiguous:  # Its message lists them.
        return [matches(full)[0] for full in re.findall(r"'([\w.]+)'", str(ambiguous))[1:]]
    except (NameError, AttributeError):  # Under dynamic registration.
        return []
    return [entry] if entry else []


def ours() -> list[Any]:
    """Returns those of rltask's configurables that are imported."""
    return [e for name in _OURS for e in matches(f"rltask.{name}")] + matches("RLTask")


def configurable(name: str, context: Any) -> Any:
    """Returns the one configurable of this name, or raises a ValueError with the nearest name."""
    if len(found := matches(name, context)) == 1:
        return found[0]
    if found:
        raise ValueError(f"{name!r} is ambiguous.{hint('', (e.selector for e in found))}")
    # Gin does not list its configurables. The imported modules' names stand in for the user's.
    imported = [own for i in context.imports for own in dir(sys.modules.get(i.module))]
    names = [entry.name for entry in ours()] + list(filter(matches, imported))
    advice = hint(last := name.split(".")[-1], names + imported * is_dynamic(context))
    if last in names + imported:
        advice = " Check its module's name, and that the module is imported and registers it."
    raise ValueError(f"Nothing configurable is named {name!r}.{advice}")


def no_parameter(name: str, entry: Any, argument: str) -> str:
    other = our_bindings().get(argument)
    advice = f" Did you mean {other!r}?" if other else hint(argument, parameters(entry))
    return f"{'RLTask' if entry.name == 'RLTask' else name} has no parameter {argument!r}.{advice}"


def is_dynamic(context: Any) -> bool:
    return any(statement.module.startswith("__gin__.") for statement in context.imports)


def is_users(entry: Any) -> bool:
    return str(entry.wrapped.__module__).partition(".")[0] not in ("rltask", "gin")


def parameters(entry: Any) -> list[str]:
    names = entry.allowlist or inspect.signature(entry.wrapped).parameters
    return [name for name in names if name not in (entry.denylist or ())]


def our_bindings() -> dict[str, str]:
    """Returns a binding for each parameter of rltask's, such as "RLTask.gamma" for "gamma"."""
    return {name: f"{entry.name}.{name}" for entry in ours() for name in parameters(entry)}


def hint(word: str, names: Iterable[str]) -> str:
    choices = list(dict.fromkeys(names))
    return checks.did_you_mean(word, choices) or f" Choose from: {', '.join(choices)}."
