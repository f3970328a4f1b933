"""Settings as attributes: each can be read, and assigning to one works or raises."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from rltask.errors import FixedSetting
from rltask.values import checks

Value = TypeVar("Value")
Class = TypeVar("Class", bound=type)


class Fixed(Generic[Value]):
    """Like a property without a setter, but its error names the remedy."""

    def __init__(self, getter: Callable[[Any], Value], name: str = "") -> None:
        self._getter, self._name, self.__doc__ = getter, name, getter.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        return self if instance is None else self._getter(instance)  # type: ignore[return-value]

    def __set__(self, instance: object, value: object) -> None:
        kind = type(instance).__name__
        raise FixedSetting(
            f"{kind}.{self._name} cannot change. Make a new {kind} with "
            f"{self._name}={checks.brief(value)}."
        )


def fixed_arguments(cls: Class) -> Class:
    """Gives a class a Fixed attribute for each argument of its constructor that it has none for."""
    construct = cls.__init__  # type: ignore[misc]
    signature = inspect.signature(construct)
    names = [name for name in list(signature.parameters)[1:] if not hasattr(cls, name)]

    @functools.wraps(construct)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        (given := signature.bind(self, *args, **kwargs)).apply_defaults()
        self._arguments = {name: given.arguments[name] for name in names}

    def read(name: str, self: Any) -> Any:
        return self._arguments[name]

    noting.__signature__ = signature  # type: ignore[attr-defined]  # Gin does not unwrap it.
    cls.__init__ = noting  # type: ignore[misc]
    for name in names:
        setattr(cls, name, Fixed(functools.partial(read, name), name))
    return cls
