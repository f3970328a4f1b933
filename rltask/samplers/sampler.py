"""The base class of every sampler."""

from typing import Any, NamedTuple

import numpy as np

from rltask.errors import InvalidArgument
from rltask.samplers.index import Query, Source
from rltask.samplers.items import Items
from rltask.store.store import Store


class Draw(NamedTuple):
    """n items, each as an index into the arrays of `Items` and a number below that one's count."""

    trajectories: Any  # int[n]
    offsets: Any  # int[n]
    weights: Any = None  # float[n], for the batch's `weights`. None is all 1.


class Sampler:
    """A choice of how to draw: subclass it, and define `draw`. Streams may share one."""

    def draw(self, items: Items, generator: np.random.Generator, n: int) -> Draw:
        """Chooses n of the items, of which there is at least one. StopIteration ends the stream.

        Take all randomness from `generator`, and a resumed run draws the same next batch.
        """
        raise InvalidArgument(
            f"{type(self).__name__} has no draw(items, generator, n) that can be called by itself. "
            "Define one.",
            "sampler",
        )

    def _source(self, store: Store, query: Query) -> Source:
        """Returns one stream's state. A sampler that defines this is not asked to `draw`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
