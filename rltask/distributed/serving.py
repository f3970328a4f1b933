"""What a shard answers to those who read: a local store's own views, on its steps."""

from typing import Any, NamedTuple

from rltask.errors import Error, NotEnoughData
from rltask.replay import around
from rltask.samplers import Passes
from rltask.samplers.sampler import Sampler
from rltask.store import Sharding, Store
from rltask.values.fields import Array
from rltask.views.streams import reader_of


class Restarted(Error):
    """The shard is a new actor, which has to be started."""


class Request(NamedTuple):
    """A stream, but for its batch size and seed."""

    view: str  # "slices" or "transitions".
    options: dict[str, Any]
    sampler: Sampler


class Serving:
    def __init__(self) -> None:
        self._held: Store | None = None

    @property
    def _own(self) -> Sharding:
        if self._held is None:
            raise Restarted
        return Sharding(self._held)

    def _stream(self, request: Request, n: int = 1, seed: int = 0) -> Any:
        view = getattr(around(self._own.store), request.view)
        return view(n, **request.options, sampler=request.sampler, seed=seed)

    def mass(self, request: Request) -> tuple[float, float]:
        """Returns the sum of its items' odds of being drawn, and the least that is not 0."""
        index = self._index(request)
        return index.tree.total, index.tree.least

    def tiles(self, request: Request) -> tuple[Array, Array]:
        """Returns the trajectory's ID and the first row of each item of a pass."""
        tiles = self._index(request._replace(sampler=Passes())).tiles()
        return tiles.ids, tiles.rows

    def _index(self, request: Request) -> Any:
        (index := reader_of(self._stream(request)).source.index).refresh()
        return index

    def draw(self, request: Request, n: int, seed: int) -> Any:
        """Returns a batch, or the reason why there is none."""
        try:
            return next(self._stream(request, n, seed))
        except NotEnoughData as error:
            return str(error)

    def highest(self) -> float:
        return self._own.highest_priority()

    def catch_up(self, highest: float) -> None:
        """Gives its new steps the highest priority of all shards."""
        self._own.prioritize_new_steps(highest)

    def prioritize(self, keys: Array, values: Array) -> None:
        self._own.store.update_priorities(keys.copy(), values.copy())
