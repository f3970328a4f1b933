"""The methods of a ShardedStore that read its steps, or change what it knows of them."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from rltask.distributed import cluster, drawing
from rltask.distributed.joining import joined
from rltask.distributed.serving import Request
from rltask.distributed.shards import Shards
from rltask.distributed.updating import Updates
from rltask.errors import InvalidArgument
from rltask.replay import ReplayStore, Settings
from rltask.samplers import Keys, Passes, Uniform
from rltask.samplers.sampler import uses_draw
from rltask.store import annotated_schema, annotations_at, checked_annotations, checked_priorities
from rltask.values import checks, selection
from rltask.values import keys as row_keys
from rltask.views import reads
from rltask.views.batches import PositionBatch, SliceBatch, TransitionBatch
from rltask.views.interleaving import Interleaver
from rltask.views.streams import Stream, reader_of

_MOST_AHEAD = 1024
_LOCALLY = "save it, and use ReplayStore.load."


def _refused(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise InvalidArgument(f"A ShardedStore has no {name}(). {remedy}")

    return refuse


class Reads(Settings):
    _head: ReplayStore
    _shards: Shards
    _draw_ahead = 0

    packed = _refused("packed", f"A row would span shards. Draw slices, or {_LOCALLY}")
    queue = _refused("queue", "Give the RayCollector no store, and use task.store.queue.")
    writer = _refused("writer", "Use add, or a RayCollector.")
    trajectories = _refused("trajectories", f"Draw slices by Passes, or {_LOCALLY}")

    @property
    def open_writers(self) -> dict[str, int | None]:
        """Always empty, as it has no `writer`."""
        return {}

    @property
    def draw_ahead(self) -> int:
        """The most batches that a stream has in flight. Assigning to it applies to new streams."""
        return self._draw_ahead

    @draw_ahead.setter
    def draw_ahead(self, value: int) -> None:
        self._draw_ahead = checks.integer("draw_ahead", value, least=0, most=_MOST_AHEAD)

    @functools.cached_property
    def _updates(self) -> Updates:
        return Updates(self._shards)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Shards]:
        with self._core.transaction():
            self._shards.actors.check_open()
            try:
                yield self._shards
            finally:
                self._shards.report_losses()

    @contextlib.contextmanager
    def _changing(self, afresh: bool = False) -> Iterator[Shards]:
        """With `afresh` the streams drop what they have drawn ahead, which a load would lack."""
        with self._asking() as shards:
            try:
                self._updates.flush()
                self._updates.era += afresh
                yield shards
            finally:
                shards.version += 1

    def slices(self, batch_size: Any, length: int, **options: Any) -> Stream[SliceBatch]:
        """As `ReplayStore.slices`, with the odds and the weights that one store would give."""
        return self._stream("slices", batch_size, options | {"length": length})

    def transitions(self, batch_size: Any, **options: Any) -> Stream[TransitionBatch]:
        """As `ReplayStore.transitions`, with the odds and the weights that one store would give.

        The shards run the functions of `goals`, as they are pickled at this call.
        """
        return self._stream("transitions", batch_size, options)

    def _stream(self, view: str, batch_size: int, options: dict[str, Any]) -> Stream[Any]:
        checked = getattr(self._head, view)(batch_size, **options)
        if uses_draw(sampler := options.pop("sampler", None) or Uniform()):
            remedy = "shards take only Uniform, Prioritized, Passes and Keys. Use a ReplayStore."
            raise checks.refuse("sampler", sampler, remedy)
        recipe = reader_of(checked).recipe
        options = {name: own for name, own in options.items() if name not in ("seed", "epochs")}
        options |= {"fields": recipe.fields} | ({"once": recipe.once} if "once" in options else {})
        try:
            request = Request(view, cluster.ray().cloudpickle.dumps(options), None, sampler)
        except Exception as error:
            remedy = f"the shards run its functions, which cannot be pickled: {error}"
            raise checks.refuse("goals", options.get("goals"), remedy) from error
        own = self._shards, self._updates, request, checked
        if isinstance(sampler, Keys | Passes):
            return drawing.ListedStream(*own)
        return drawing.RandomStream(*own, self.draw_ahead)

    def read(self, keys: Any, offsets: Any = 0, **options: Any) -> PositionBatch:
        """As `ReplayStore.read`."""
        options["fields"] = selection.checked(options.get("fields"), PositionBatch._fields)
        rows, offsets = reads.broadcast(row_keys.checked(keys), offsets)
        if not rows.size:
            return self._head.read(keys, offsets, **options)
        self._head.read([], **options)  # It refuses any bad option.
        with self._asking() as shards:
            homes, own_keys = drawing.routed(shards, rows.flatten().view(row_keys.DTYPE))
            flat = offsets.ravel()
            calls = {at: (at, own_keys[own], flat[own], options) for at, own in homes.items()}
            parts = [(homes[at], batch) for at, batch in shards.ask("read", calls).items()]
        return joined(Interleaver((), rows.shape, 1), parts, rows.size)  # type: ignore[no-any-return]

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """As `ReplayStore.update_priorities`. They go to the shards with the next request."""
        keys, values = checked_priorities(keys, priorities)
        with self._core.entered():
            self._updates.add(keys, values)

    def annotate(self, keys: Any, **columns: Any) -> None:
        """As `ReplayStore.annotate`."""
        rows = row_keys.checked(keys)
        given, is_held = checked_annotations(columns, rows.shape), np.zeros(rows.size, bool)
        with self._core.entered(), self._asking() as shards:
            homes, keys = drawing.routed(shards, rows.flatten().view(row_keys.DTYPE))
            asked = {at: (keys[own],) for at, own in homes.items()}
            for at, answer in shards.ask("holds", asked).items():
                is_held[homes[at]] = answer
            schema = annotated_schema(self._core.schema, given, is_held)
            if schema is not self._core.schema:
                shards.fit(schema)
            calls = {at: (keys[own], annotations_at(given, own)) for at, own in homes.items()}
            shards.ask("annotate", calls)

    def memory_usage(self) -> dict[str, int]:
        """As `ReplayStore.memory_usage`, summed over the shards."""
        total = collections.Counter[str]()
        with self._asking() as shards:
            for own in shards.ask_all("memory_usage").values():
                total.update(own)
        return dict(total)
