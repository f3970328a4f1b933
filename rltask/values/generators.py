"""The one kind of random generator that draws and plays, and whose state a save keeps."""

from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np

from rltask.system.alive import Alive, at_fork

_alive: Alive["Generator"] = Alive()


class Generator(np.random.Generator):
    """A PCG64 generator whose copy in each worker process gives numbers of its own.

    Those follow from its state and from how many workers it has had, so they repeat for a seed.
    """

    def __init__(self, bit_generator: np.random.PCG64) -> None:
        super().__init__(bit_generator)
        self.n_workers = 0
        self.root = _increment(self)  # It follows from the seed alone. A worker's copy keeps it.
        _alive.add(self)

    def state_of_last_worker(self) -> Any:
        own: Any = self.bit_generator.state
        seed = np.random.SeedSequence(list(own["state"].values()), spawn_key=[self.n_workers])
        return np.random.PCG64(seed).state


def _increment(generator: np.random.Generator) -> int:
    state: Any = generator.bit_generator.state
    return int(state["state"]["inc"])


class Sent:
    """Pickles as the arguments of `restored`: a generator's own, or for a worker process others."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ((self.generator.bit_generator.state, self.generator.root),)


def seeded(seed: int | np.random.SeedSequence) -> Generator:
    """Names PCG64, since `default_rng` may change its choice and a saved state would not fit."""
    return Generator(np.random.PCG64(seed))


class Playing(NamedTuple):
    """A task's two generators. With one, an evaluation would change what is collected."""

    collecting: Generator
    evaluating: Generator


def for_playing(seed: int) -> Playing:
    return Playing(*map(seeded, np.random.SeedSequence(seed).spawn(2)))


def restored(state: Any, root: int | None = None) -> Generator:
    """Returns a generator that goes on from another's `bit_generator.state`."""
    generator = seeded(0)
    generator.bit_generator.state = state
    generator.root = root or _increment(generator)
    return generator


def copied(generator: Any) -> Generator:
    return restored(generator.bit_generator.state, generator.root)


def _sent_to_worker(sent: Sent) -> tuple[Any, ...]:
    sent.generator.n_workers += 1
    return tuple, ((sent.generator.state_of_last_worker(), sent.generator.root),)


def _count_fork() -> None:
    for generator in _alive.all():
        generator.n_workers += 1


def _become_worker() -> None:
    for generator in _alive.all():
        generator.bit_generator.state = generator.state_of_last_worker()


ForkingPickler.register(Sent, _sent_to_worker)
at_fork(before=_count_fork, after_in_child=_become_worker)
