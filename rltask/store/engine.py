"""The state that a ReplayStore, its streams and its task share."""

import bisect
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from rltask import checks, trajectory
from rltask.errors import InvalidData
from rltask.store import generators, kernel
from rltask.store.storage import Storage
from rltask.trajectory import Record, Trajectory


class Engine:
    """Read or change any attribute only while holding `lock`."""

    def __init__(
        self, storage: Storage, n_replay_epochs: int | None, generator: np.random.Generator
    ) -> None:
        self.storage = storage
        self.n_replay_epochs = n_replay_epochs
        self.generator = generator
        self.metadata: dict[Any, Any] = {}
        self._start()

    def _start(self) -> None:
        self.lock = threading.RLock()
        self.kernel = kernel.select()
        self.indexes: dict[Any, Any] = {}  # The samplers' recently used indexes.

    def records(self, trajectories: Trajectory | Iterable[Trajectory]) -> list[Record]:
        given = [trajectories] if isinstance(trajectories, Trajectory) else trajectories
        is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes)
        records = []
        for item in given if is_many else [given]:
            if not isinstance(item, Trajectory):
                raise InvalidData(
                    f"{checks.brief(item)} is not a Trajectory. "
                    "Build one with rltask.play or Trajectory.from_arrays."
                )
            if not len(item):
                raise InvalidData("An empty slice has nothing to store. Leave it out.")
            records.append(trajectory.to_record(item, self.storage.gamma))
        return records

    def write(self, epoch: int, records: list[Record], replace: bool = False) -> None:
        """Adds to an epoch or replaces it, and prunes the epochs that this makes too old."""
        with self.lock:
            ids, keep = self.storage.epoch_ids, self.n_replay_epochs
            drop = [] if keep is None else ids[: bisect.bisect_right(ids, epoch - keep)]
            if replace and epoch in self.storage.epochs:
                drop.append(epoch)
            self.storage.write({epoch: records}, drop)

    def become(self, other: "Engine") -> None:
        """Takes over a loaded engine's steps, generator and metadata."""
        with self.lock:
            other.storage.set_converter(self.storage.converter)
            self.storage, self.generator = other.storage, other.generator
            self.metadata.clear()
            self.metadata.update(other.metadata)

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            storage = self.storage
            entries = storage.table.entries.copy()
            return {
                "settings": (
                    self.n_replay_epochs,
                    self.metadata,
                    self.generator.bit_generator.state,
                ),
                "storage": (storage.gamma, storage.tape, storage.next_row),
                "table": (list(storage.epoch_ids), entries),
                "converter": storage.converter,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.n_replay_epochs, self.metadata, generator = state["settings"]
        self.generator = generators.restored(generator)
        self.storage = Storage(*state["storage"])
        self.storage.restore(*state["table"])
        self.storage.set_converter(state["converter"])
        self._start()
