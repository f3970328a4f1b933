"""The arguments that several views share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from rltask.episodes.stacks import Stack
from rltask.samplers import Sampler, Uniform
from rltask.samplers.sampler import source_of
from rltask.store import Query, Reader, Recipe, Store
from rltask.values import checks, selection
from rltask.views.batches import Members
from rltask.views.streams import Stream


class Options(NamedTuple):
    """As the user gave them, but for the stack, which is checked."""

    batch_size: object
    fields: object
    epochs: Iterable[int] | None
    sampler: object
    stack: Stack | None
    seed: object
    ragged_size: object

    def stream(self, store: Store, query: Query, members: Members, batch_type: type) -> Stream[Any]:
        """Checks them, and returns a stream of batches that are as wide as the query is long."""
        paths = selection.checked(self.fields, (name for name, own in members.items() if own))
        ragged_size = checks.optional_integer("ragged_size", self.ragged_size)
        shape = checks.shape("batch_size", self.batch_size)
        sampler = Uniform() if self.sampler is None else self.sampler
        if not isinstance(sampler, Sampler):
            remedy = "it must be a rltask.samplers.Sampler, such as Uniform() or Prioritized()."
            raise checks.refuse("sampler", sampler, remedy)
        recipe = Recipe(members, shape, self.stack, ragged_size, paths)
        seed = None if self.seed is None else checks.seed(self.seed)
        source = source_of(sampler, store, query)
        return Stream(
            Reader(store, query, source, recipe, query.length, seed=seed), sampler, batch_type
        )
