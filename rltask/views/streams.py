"""Live streams. They are not generators, so they go on working after an error."""

from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

from rltask.errors import FixedSetting, InvalidData
from rltask.store import Reader
from rltask.values import checks, summaries

Item = TypeVar("Item")


class Stream(Iterator[Item]):
    """An iterator that draws from a store as it is at each call, and goes on after an error."""

    def __init__(self, reader: Reader, sampler: object, batch_type: Any = None) -> None:
        self._reader, self._sampler, self._batch_type = reader, sampler, batch_type

    def __next__(self) -> Item:
        return tuple.__new__(self._batch_type, self._reader.batch())  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise FixedSetting(
                f"A stream cannot change. Make a new one with {name}={checks.brief(value)}."
            )
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise InvalidData("A stream cannot be pickled or copied. Make a new one from the store.")

    def __repr__(self) -> str:
        reader, epochs = self._reader, self._reader.query.epochs
        items, leaves = "trajectories", reader.store.schema.summary()
        if reader.recipe.members:
            leaves = (plan := reader.plan()).summary
            items = f"batches of {summaries.size(plan.nbytes)}"
            items += " for each position" * (not reader.fixed_width)
        options = summaries.options(
            sampler=self._sampler, epochs=None if epochs is None else [*epochs]
        )
        return summaries.block(f"Stream of {items}, {options}", leaves)


def reader_of(stream: Stream[Any]) -> Reader:
    """Returns what a stream draws with, for the rest of the package."""
    return stream._reader  # noqa: SLF001  This is the one way to it.
