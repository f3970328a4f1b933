"""Live streams. They are not generators, so they go on working after an error."""

from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

from rltask.errors import FixedSetting, InvalidData
from rltask.samplers import Sampler
from rltask.store import Reader
from rltask.values import checks, summaries
from rltask.values.fields import Array
from rltask.views import states
from rltask.views.batches import TransitionBatch
from rltask.views.states import Facts

Item = TypeVar("Item")


class Stream(Iterator[Item]):
    """An iterator that draws from a store as it is at each call, and goes on after an error."""

    def __init__(self, reader: Reader, sampler: object, batch_type: Any = None) -> None:
        self._reader, self._sampler, self._batch_type = reader, sampler, batch_type

    def __next__(self) -> Item:
        return self._reader.batch()  # type: ignore[no-any-return]

    def get_state(self) -> dict[str, Any]:
        """Returns where it stands, in a small dict that `store.metadata` and JSON take."""
        return states.sealed(self._facts(), self._place())

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes on from the state of a stream that was made alike, or refuses and stays as it is.

        Unless the stream has a `seed` of its own, this sets the store's generator.
        """
        place, before = states.opened(state, self._facts()), self._place()
        try:
            self._go_to(place)
        except BaseException:
            self._go_to(before)
            raise

    # The next five are for `mix` and `prefetch`, and for a subclass with no reader to replace.

    def _facts(self) -> Facts:
        reader, sampler = self._reader, self._sampler
        is_window = self._batch_type is TransitionBatch
        return {
            "view": (self._batch_type or type(self)).__name__,
            "batch_size": list(reader.recipe.shape),
            "width": 0 if is_window else reader.fixed_width,
            "n_step" if is_window else "longest": reader.query.length,
            "sampler": sampler.identity() if isinstance(sampler, Sampler) else None,
            "seed": None if reader.generator is reader.store.generator else "its own",
            "gamma": reader.store.gamma,
            "epochs": list(reader.query.epochs or ()),
            **reader.query.rule._asdict(),
        }

    def _place(self) -> Any:
        """Returns all that its next draws depend on but the steps, at little cost."""
        with self._reader.store.transaction():
            generator: Any = self._reader.generator
            return generator.bit_generator.state, generator.root, self._reader.source.get_state()

    def _go_to(self, place: Any) -> None:
        with self._reader.store.transaction():
            generator: Any = self._reader.generator
            generator.bit_generator.state, generator.root, own = place
            self._reader.source.set_state(own)

    def _undo(self) -> None:
        """Takes its last draw back."""
        with self._reader.store.transaction():
            self._reader.source.undo(self._reader.generator, self._reader.n)
            if limit := self._reader.store.ratio_limit:
                limit.undo(self._reader.n)

    def _prioritize(self, keys: Array, values: Array) -> None:
        self._reader.store.update_priorities(keys, values)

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
