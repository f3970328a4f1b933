"""The one kind of random generator that draws and plays, and whose state a save keeps."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from rltask.store.alive import Alive, at_fork

_alive: Alive["Generator"] = Alive()


class Generator(np.random.Generator):
    """Its copy in a worker process gives other numbers than it and than the other workers' do.

    Those follow from its state and from how many workers it has had, so they repeat for a seed.
    """

    def __init__(self, bit_generator: np.random.PCG64) -> None:
        super().__init__(bit_generator)
        self.n_workers = 0
        self.root = (
            self._increment()
        )  # It follows from the seed alone, and a worker's copy keeps it.
        _alive.add(self)

    def _increment(self) -> int:
        state: Any = self.bit_generator.state
        return int(state["state"]["inc"])

    def state_of_last_worker(self) -> Any:
        own: Any = self.bit_generator.state
        seed = np.random.SeedSequence(list(own["state"].values()), spawn_key=[self.n_workers])
        return np.random.PCG64(seed).state

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.bit_generator.state, self.root)


def seeded(seed: int | np.random.SeedSequence) -> Generator:
    """Names PCG64, since `default_rng` may change its choice and a saved state would not fit."""
    return Generator(np.random.PCG64(seed))


def for_playing(seed: int) -> list[Generator]:
    """Returns one to collect with and one to evaluate with, so that neither disturbs the other."""
    return [seeded(child) for child in np.random.SeedSequence(seed).spawn(2)]


def restored(state: Any, root: int | None = None) -> Generator:
    """Returns a generator that goes on from another, or from its `bit_generator.state`."""
    generator = seeded(0)
    is_state = not isinstance(state, np.random.Generator)
    generator.bit_generator.state = state if is_state else state.bit_generator.state
    generator.root = root or getattr(state, "root", None) or generator._increment()
    return generator


def _sent_to_worker(generator: Generator) -> tuple[Any, ...]:
    generator.n_workers += 1
    return restored, (generator.state_of_last_worker(), generator.root)


def _count_fork() -> None:
    for generator in _alive.all():
        generator.n_workers += 1


def _become_worker() -> None:
    for generator in _alive.all():
        generator.bit_generator.state = generator.state_of_last_worker()


ForkingPickler.register(Generator, _sent_to_worker)
at_fork(before=_count_fork, after_in_child=_become_worker)
