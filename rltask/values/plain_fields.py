"""A field in built-in types and arrays, which a save can hold."""

from typing import Any

from rltask.values import nest
from rltask.values.fields import Field


def to_plain(field: Field | None) -> Any:
    return field and (field.structure.to_plain(), list(field.columns))


def from_plain(plain: Any) -> Field | None:
    """Raises ValueError unless it has one column for each leaf. Classes come back generated."""
    if plain is None:
        return None
    structure, columns = nest.from_plain(plain[0]), tuple(plain[1])
    if len(structure.paths("")) != len(columns):
        raise ValueError("a field lacks some of its columns")
    return Field(structure, columns)
