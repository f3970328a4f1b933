"""The program's gin bindings, as a runner gets them."""

import ast
import contextlib
import importlib
import pickle
from typing import Any, NamedTuple

import gin

from rltask.distributed import cluster
from rltask.gin_files import in_force, registry
from rltask.values import checks


class Config(NamedTuple):
    text: str
    modules: list[str]  # Those of the user's that it binds.
    values: dict[str, bytes]  # What the text cannot spell, by its binding.

    @classmethod
    def here(cls) -> "Config":
        text = gin.config_str()
        named = {k: v for k, v in in_force.named_values(text).items() if not _is_spelt(k, text)}
        values = {f"%{name}": pickled(name, value) for name, value in named.items()}
        entries = in_force.configurables(text, in_force.referred_to(text, "@"))
        for key, value in in_force.unwritten().items():
            if _is_needed(entries[in_force.owner(key)]):
                values[key] = pickled(key, value)
        modules = {own.wrapped.__module__ for own in filter(_is_needed, entries.values())}
        return cls(in_force.without(text, named), sorted(modules), values)

    def apply(self) -> None:
        for module in self.modules:
            importlib.import_module(module)
        # Gin would take for unknown what dynamic registration has yet to register.
        gin.parse_config(self.text, skip_unknown=in_force.DYNAMIC not in self.text)
        entries = in_force.configurables(self.text)
        for key, data in self.values.items():
            if key.startswith("%"):
                gin.bind_parameter(key, pickle.loads(data))
            elif entry := entries.get(in_force.owner(key)):
                scope, _, argument = gin.config_parser.parse_binding_key(key)
                gin.bind_parameter((scope, entry.selector, argument), pickle.loads(data))


def _is_needed(entry: Any) -> bool:
    """A script's own configurables cannot be pickled, so no environment or policy holds one."""
    return registry.is_users(entry) and entry.wrapped.__module__ != "__main__"


def _is_spelt(macro: str, text: str) -> bool:
    """Gin writes any macro's repr, also one that it cannot read."""
    spelt = in_force.written(text).get(macro, "")
    with contextlib.suppress(SyntaxError, ValueError):
        return "@" in spelt or "%" in spelt or ast.literal_eval(spelt) is not ...
    return False


def pickled(name: str, value: Any) -> bytes:
    try:
        return bytes(cluster.ray().cloudpickle.dumps(value))
    except Exception as error:
        remedy = (
            f"it cannot be sent to a runner ({error}). Give a value or a function that refers to "
            "no lock, open file or running environment."
        )
        raise checks.refuse(name, value, remedy) from None
