"""The arguments that several views share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from rltask.episodes.stacks import Stack
from rltask.samplers import Sampler, Uniform
from rltask.samplers.sampler import source_of
from rltask.store import Query, Reader, Recipe, Source, Store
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

    def checked_sampler(self) -> Sampler:
        if self.sampler is not None and not isinstance(self.sampler, Sampler):
            remedy = "it must be a rltask.samplers.Sampler, such as Uniform() or Prioritized()."
            raise checks.refuse("sampler", self.sampler, remedy)
        return Uniform() if self.sampler is None else self.sampler

    def stream(
        self,
        store: Store,
        query: Query,
        members: Members,
        batch_type: type,
        once: tuple[str, ...] = (),
        source: Source | None = None,
        kind: type[Stream[Any]] = Stream,
    ) -> Stream[Any]:
        """Checks them, and returns a stream of the query's items, by default from the sampler."""
        paths = selection.checked(self.fields, (name for name, own in members.items() if own))
        ragged_size = checks.optional_integer("ragged_size", self.ragged_size)
        shape, sampler = checks.shape("batch_size", self.batch_size), self.checked_sampler()
        paths = None if paths is None else paths + once
        recipe = Recipe(members, shape, self.stack, ragged_size, paths, once, batch_type)
        seed = None if self.seed is None else checks.seed(self.seed)
        source = source or source_of(sampler, store, query)
        width = query.length + query.rule.burn_in
        return kind(Reader(store, query, source, recipe, width, seed=seed), sampler, batch_type)
