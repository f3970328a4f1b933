"""The methods of a ShardedStore that read its steps, or change what it knows of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rltask.distributed.drawing import ShardedStream
from rltask.distributed.serving import Request
from rltask.distributed.shards import Shards
from rltask.replay import ReplayStore, Settings
from rltask.samplers import Uniform
from rltask.samplers.sampler import uses_draw
from rltask.store import checked_for_shards
from rltask.values import checks
from rltask.values import keys as row_keys
from rltask.views.batches import SliceBatch, TransitionBatch
from rltask.views.streams import reader_of


class Reads(Settings):
    _head: ReplayStore
    _shards: Shards

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Shards]:
        with self._core.transaction():
            self._shards.actors.check_open()
            try:
                yield self._shards
            finally:
                self._shards.version += 1
                self._shards.report_losses()

    def slices(self, batch_size: Any, length: int, **options: Any) -> Iterator[SliceBatch]:
        """As `ReplayStore.slices`, with the odds and the weights that one store would give."""
        return self._stream("slices", batch_size, options | {"length": length})

    def transitions(self, batch_size: Any, **options: Any) -> Iterator[TransitionBatch]:
        """As `ReplayStore.transitions`, with the odds and the weights that one store would give."""
        return self._stream("transitions", batch_size, options)

    def _stream(self, view: str, batch_size: int, options: dict[str, Any]) -> Iterator[Any]:
        if (goals := options.get("goals")) is not None:
            raise checks.refuse("goals", goals, "shards do not relabel. Use a ReplayStore.")
        checked = getattr(self._head, view)(batch_size, **options)
        if uses_draw(sampler := options.pop("sampler", None) or Uniform()):
            remedy = "shards take only Uniform, Prioritized, Passes and Keys. Use a ReplayStore."
            raise checks.refuse("sampler", sampler, remedy)
        options.pop("seed", None)
        options["fields"] = reader_of(checked).recipe.fields
        request = Request(view, options, sampler)
        return ShardedStream(self._shards, request, checked, self.update_priorities)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """As `ReplayStore.update_priorities`."""
        keys, values = checked_for_shards(keys, priorities)
        (homes, keys), values = row_keys.by_shard(keys), values.ravel()
        with self._changing() as shards:
            held = [at for at in np.unique(homes).tolist() if at < shards.n]
            calls = {at: (keys[homes == at], values[homes == at]) for at in held}
            shards.catch_up()
            shards.ask("prioritize", calls)
