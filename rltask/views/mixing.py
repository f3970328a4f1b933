"""`rltask.mix`: batches that take a fixed number of rows from each of several streams."""

# ruff: noqa: SLF001  A mix is a Stream, and uses the members that those have for it.

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltask.errors import InvalidArgument
from rltask.store import checked_priorities
from rltask.values import checks
from rltask.values.fields import Array
from rltask.views.interleaving import Interleaver
from rltask.views.queue import Queue
from rltask.views.states import Facts
from rltask.views.streams import Item, Stream

# A stand-in for one of these would be read as a reward, a discount or an ending.
_OUTCOMES = {"rewards", "stacked_rewards", "returns", "discounts", "step_discounts", "steps"}
_OUTCOMES |= {"terminated", "truncated", "next_mask"}


def mix(streams: Sequence[Stream[Item]]) -> "Mixed[Item]":
    """Returns a stream whose batches join one from each, along the last axis of `batch_size`.

    The rows are interleaved, so that equal parts of a batch have the same mixture. Extras and
    dist_inputs that some stream lacks are zeros in its rows. It ends when any of them does.
    """
    if not isinstance(streams, list | tuple) or not streams:
        remedy = "it must be a list of streams, such as [store.transitions(128), ...]."
        raise checks.refuse("streams", streams, remedy)
    for i, stream in enumerate(streams):
        name = f"streams[{i}]"
        if isinstance(stream, Queue):
            raise checks.refuse(name, "a queue", "it would lose steps if another stream failed.")
        if not isinstance(stream, Stream) or stream._batch_type is None:
            remedy = "it must be a store's transitions(...), slices(...) or packed(...), as it is."
            raise checks.refuse(name, stream, remedy)
        if stream in streams[:i]:
            raise checks.refuse(name, "an earlier one", "each may come once. Raise batch_size.")
        facts, first = stream._facts(), streams[0]._facts()
        for fact in ("view", "width"):
            if facts[fact] != first[fact]:
                raise checks.refuse(
                    f"{name}'s {fact}", facts[fact], f"the first has {first[fact]}."
                )
        if facts["gamma"] != first["gamma"]:
            remedy = (
                f"the first has {first['gamma']}, so their returns and discounts would not agree. "
                f"Draw from rltask.datasets.relabel(store, gamma={first['gamma']})."
            )
            raise checks.refuse(f"{name}'s gamma", facts["gamma"], remedy)
        if invented := sorted(_outcomes(stream) ^ _outcomes(streams[0])):
            raise InvalidArgument(
                f"Only one of streams[0] and {name} has {invented}, so the other's rows would "
                "have made-up values. Give both the same fields, next_step and stack.",
                "fields",
            )
        if not (shape := facts["batch_size"]) or shape[:-1] != first["batch_size"][:-1]:
            remedy = f"it needs a last axis after the first stream's {first['batch_size'][:-1]}."
            raise checks.refuse(f"{name}.batch_size", shape, remedy)
    return Mixed(streams)


def _outcomes(stream: Any) -> set[str]:
    """Returns the names of the rewards, discounts and endings that a stream's batches have."""
    if isinstance(stream, Mixed):
        return _outcomes(stream._streams[0])
    recipe = stream._reader.recipe
    made = {name for name in _OUTCOMES if recipe.members.get(name)}
    return made if recipe.fields is None else made.intersection(recipe.fields)


def _with_discounts(batch: Any) -> Any:
    """Returns a batch with step_discounts, which are 1 for steps that were given none."""
    return batch._replace(step_discounts=batch.mask) if batch.step_discounts is None else batch


class Mixed(Stream[Item]):
    """What `mix` returns."""

    def __init__(self, streams: Sequence[Stream[Item]]) -> None:
        self._streams, self._batch_type = tuple(streams), streams[0]._batch_type
        shapes = [stream._facts()["batch_size"] for stream in streams]
        sizes = [shape[-1] for shape in shapes]
        turns = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
        sources = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        shape = (*shapes[0][:-1], sum(sizes))
        self._sources = np.broadcast_to(sources[turns.argsort(kind="stable")], shape)
        self._rows = [np.flatnonzero(self._sources == i) for i in range(len(sizes))]
        self._join = Interleaver(self._rows, shape, len(shape)).members
        self._names = self._batch_type._fields
        self._has_discounts = "step_discounts" in self._names

    @property
    def sources(self) -> Array:
        """int32, of the batch's shape: which stream each row of every batch is from."""
        return self._sources

    def __next__(self) -> Item:
        batches: list[Any] = []
        try:
            for stream in self._streams:
                batches.append(next(stream))
            for batch in batches if self._has_discounts else ():
                if batch.step_discounts is not None:
                    batches = [*map(_with_discounts, batches)]
                    break
            return tuple.__new__(self._batch_type, self._join(tuple(batches), self._names))  # type: ignore[no-any-return]
        except BaseException:
            self._undo(len(batches))
            raise

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sends each of a whole batch's priorities to its own store. See `ReplayStore`'s."""
        keys, values = checked_priorities(keys, priorities)
        if values.shape[: len(shape := self._sources.shape)] != shape:
            remedy = (
                f"a row's store is known only by its place in a whole batch, so their shape must "
                f"begin with {list(shape)}."
            )
            raise checks.refuse("keys.shape", (*values.shape, 2), remedy)
        self._prioritize(
            keys.reshape(self._sources.size, -1, 2), values.reshape(self._sources.size, -1)
        )

    def _prioritize(self, keys: Array, values: Array) -> None:
        for stream, rows in zip(self._streams, self._rows, strict=True):
            stream._prioritize(keys.take(rows, 0), values.take(rows, 0))

    def _undo(self, drawn: int | None = None) -> None:
        for stream in reversed(self._streams[:drawn]):
            stream._undo()

    def _facts(self) -> Facts:
        each = [stream._facts() for stream in self._streams]
        facts = {"streams": len(each)} | {
            name: each[0][name] for name in ("view", "width", "gamma")
        }
        for i, own in enumerate(each):
            facts |= {f"streams[{i}].{name}": value for name, value in own.items()}
        return facts | {"batch_size": list(self._sources.shape)}

    def _place(self) -> Any:
        return [stream._place() for stream in self._streams]

    def _go_to(self, place: Any) -> None:
        for stream, own in zip(self._streams, place, strict=True):
            stream._go_to(own)

    def __repr__(self) -> str:
        each = textwrap.indent("\n".join(map(repr, self._streams)), "  ")
        return f"<Mix of {len(self._streams)} streams\n{each}>"
