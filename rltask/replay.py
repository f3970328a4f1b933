"""ReplayStore: the store, its samplers and its checkpoints under one name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rltask import checkpoint, checks
from rltask.samplers import Uniform
from rltask.samplers.index import Query
from rltask.store import generators
from rltask.store.engine import Engine
from rltask.store.storage import Storage
from rltask.streams import SliceBatch, SliceStream
from rltask.trajectory import Trajectory


class ReplayStore:
    """Trajectories grouped by epoch, and batches drawn from them. Threads may share one.

    Args:
        gamma: The discount of the returns.
        n_replay_epochs: A write to epoch e keeps the ids greater than e - n_replay_epochs.
            None keeps all.
        seed: Seeds the draws. None takes a seed from `np.random`.
    """

    def __init__(
        self, *, gamma: float = 0.99, n_replay_epochs: int | None = None, seed: int | None = None
    ) -> None:
        self._engine = Engine(
            Storage(checks.fraction("gamma", gamma)),
            checks.optional_integer("n_replay_epochs", n_replay_epochs),
            generators.seeded(checks.seed(seed)),
        )

    def add(
        self, trajectories: Trajectory | Iterable[Trajectory], epoch: int | None = None
    ) -> None:
        """Copies in one trajectory or many, all or none. By default to the newest epoch, or 0."""
        epoch = checks.optional_integer("epoch", epoch, least=0)
        if records := self._engine.records(trajectories):
            with self._engine.lock:
                ids = self._engine.storage.epoch_ids
                self._engine.write((ids[-1] if ids else 0) if epoch is None else epoch, records)

    def remove_epoch(self, epoch: int) -> None:
        """Removes an epoch, if it is held."""
        epoch = checks.integer("epoch", epoch, least=0)
        with self._engine.lock:
            if epoch in self._engine.storage.epochs:
                self._engine.storage.write({}, drop=[epoch])

    @property
    def epochs(self) -> list[int]:
        """The ids of the epochs held, in rising order."""
        with self._engine.lock:
            return list(self._engine.storage.epoch_ids)

    @property
    def n_steps(self) -> int:
        with self._engine.lock:
            return self._engine.storage.n_steps

    @property
    def nbytes(self) -> int:
        """The bytes of the rows held: one row per step, and one per final observation."""
        with self._engine.lock:
            return self._engine.storage.nbytes

    @property
    def metadata(self) -> dict[Any, Any]:
        """Your own arrays and plain values. They are saved in the same commit as the steps."""
        return self._engine.metadata

    @metadata.setter
    def metadata(self, value: Mapping[Any, Any]) -> None:
        if not isinstance(value, Mapping):
            raise checks.refuse("metadata", value, "it must be a dict.")
        with self._engine.lock:
            self._engine.metadata = dict(value)

    def trajectories(self, epochs: Iterable[int] | None = None) -> Sequence[Trajectory]:
        """Returns what these epochs hold now, read-only: by epoch, then in the order added."""
        chosen = checks.epochs(epochs)
        with self._engine.lock:
            return self._engine.storage.trajectories(self._engine.storage.choose(chosen))

    def slices(
        self,
        batch_size: int,
        length: int,
        *,
        min_length: int = 1,
        epochs: Iterable[int] | None = None,
        sampler: Uniform | None = None,
        seed: int | None = None,
    ) -> Iterator[SliceBatch]:
        """Returns an endless, live stream of batches of shape [batch_size, length].

        Args:
            min_length: A trajectory shorter than `length` is one padded slice. It is skipped
                if it is shorter than this.
            epochs: Ids to draw from, where -1 is the newest at each draw. None or [] is all.
            sampler: `Uniform()` by default.
            seed: Gives the stream a generator of its own, in place of the store's saved one.
        """
        batch_size, length = (
            checks.integer("batch_size", batch_size),
            checks.integer("length", length),
        )
        min_length = checks.integer("min_length", min_length)
        if min_length > length:
            raise checks.refuse("min_length", min_length, f"it cannot exceed length={length}.")
        if sampler is not None and not isinstance(sampler, Uniform):
            raise checks.refuse("sampler", sampler, "it must be a rltask.samplers.Uniform(...).")
        by_trajectory = sampler is not None and sampler.by == "trajectory"
        query = Query(checks.epochs(epochs), length, min_length, False, by_trajectory)
        own_seed = None if seed is None else checks.seed(seed)
        return SliceStream(self._engine, query, batch_size, length, own_seed)

    def save(self, path: checkpoint.StrPath) -> None:
        """Saves to `path` and to files beside it, writing only what is new. See docs/format.md."""
        checkpoint.save(self._engine, path)

    @classmethod
    def load(cls, path: checkpoint.StrPath) -> "ReplayStore":
        """Returns the store that `save` or `RLTask.save_to_file` wrote."""
        store = cls.__new__(cls)
        store._engine = checkpoint.load(path)[0]
        return store

    def __repr__(self) -> str:
        return f"<ReplayStore of {self.n_steps} steps in {len(self.epochs)} epochs>"
