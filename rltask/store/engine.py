"""The state that a ReplayStore, its streams and its task share."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import numpy as np

from rltask import checks, fields, trajectory
from rltask.errors import InvalidData
from rltask.fields import Array
from rltask.store import adding, generators, kernel, removal
from rltask.store.atomic import atomically
from rltask.store.epochs import Epoch
from rltask.store.gate import Gate
from rltask.store.priorities import Priorities
from rltask.store.snapshot import Snapshot
from rltask.store.storage import Storage
from rltask.trajectory import Record, Trajectory


class Engine:
    """Read or change any attribute only while holding `lock`."""

    def __init__(
        self,
        storage: Storage,
        n_replay_epochs: int | None,
        max_replay_steps: int | None,
        generator: np.random.Generator,
    ) -> None:
        self.storage = storage
        self.n_replay_epochs, self.max_replay_steps = n_replay_epochs, max_replay_steps
        self.generator = generator
        self.metadata: dict[Any, Any] = {}
        self.priorities: Priorities | None = None
        self._start()

    def _start(self) -> None:
        self.storage.cap = self.max_replay_steps or 0
        self.lock = threading.RLock()
        self.save_lock = threading.RLock()  # Take it before `lock`. It guards the next three.
        self.is_saving = False
        self.background_save: Future[None] | None = None  # Until a later save has seen its end.
        self.last_save: Any = None  # What the checkpoint remembers of it.
        self.kernel = kernel.select()
        self.gate: Gate | None = None  # Of the store's last queue.
        self.indexes: dict[Any, Any] = {}  # The samplers' recently used indexes.

    @property
    def is_being_saved(self) -> bool:
        background = self.background_save
        return self.is_saving or not (background is None or background.done())

    def wait_for_save(self) -> None:
        futures.wait(filter(None, [self.background_save]))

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
            records.append(trajectory.to_record(item, self.storage.gamma, self._returns_of))
        return records

    def _returns_of(self, rewards: Array, gamma: float) -> Array:
        returns = np.empty(len(rewards), np.float32)
        self.kernel.discount(np.ascontiguousarray(rewards), returns, gamma, 0.0, math.nan)
        return fields.as_float32("returns", returns)

    def new_episode_id(self) -> int:
        """Returns an id for an episode whose pieces will be added one by one."""
        with self.lock:
            self.storage.next_id += 1
            return self.storage.next_id - 1

    def outdated_by(self, epoch: int) -> list[Epoch]:
        """Returns the epochs that a write to this one prunes."""
        keep = self.n_replay_epochs
        ids = self.storage.epochs.ids
        if keep is None or not ids or ids[0] > epoch - keep:
            return []
        return self.storage.epochs.up_to(epoch - keep)

    def apply(self, commit: Callable[[], None], dropped: Sequence[Epoch]) -> None:
        """Makes a write visible, removes some epochs, and evicts what then does not fit."""
        atomically(commit, lambda: removal.drop(self.storage, dropped), self.follow_write)

    def follow_write(self) -> None:
        """Evicts what no longer fits, and wakes a queue that may have a batch."""
        if self.max_replay_steps is not None:
            atomically(lambda: removal.evict(self.kernel, self.storage, self.max_replay_steps))
        elif self.gate and self.gate.may_have_batch(self.storage):
            self.wake()

    def wait_for_room(self) -> None:
        """Call it before a write looks at the store, since other threads run while it waits."""
        if self.gate:
            self.gate.wait_for_room(lambda: self.storage)

    def wake(self) -> None:
        """Tells those who wait on a queue that the store has changed."""
        if self.gate:
            self.gate.changed.notify_all()

    def write(self, epoch: int, records: list[Record], replace: bool = False) -> None:
        """Adds to an epoch or replaces it, and prunes the epochs that this makes too old."""
        with self.lock:
            self.wait_for_room()
            replaced = self.storage.epochs.choose([epoch]) if replace else []
            self.replace({epoch: records}, self.outdated_by(epoch) + replaced)

    def replace(self, groups: Mapping[int, Sequence[Record]], dropped: Sequence[Epoch]) -> None:
        """Removes some epochs, and adds each group to its epoch."""
        self.apply(adding.prepare(self.storage, groups, dropped), dropped)

    def remove_epoch(self, epoch: int) -> None:
        with self.lock:
            removal.drop(self.storage, self.storage.epochs.choose([epoch]))
            self.wake()

    def ensure_priorities(self) -> Priorities:
        if self.priorities is None:
            self.priorities = Priorities()
        return self.priorities

    def become(self, other: "Engine") -> None:
        """Takes over a loaded engine's steps, priorities, generator and metadata."""
        with self.lock:
            loaded = other.storage
            if loaded.stack != self.storage.stack:  # Its parts keep the frames for another stack.
                loaded.stack, loaded.history = self.storage.stack, self.storage.history
                for epoch in loaded.epochs.values():
                    epoch.saved.clear()
            loaded.cap = self.storage.cap
            loaded.set_converter(self.storage.converter)
            removal.evict(self.kernel, loaded, self.max_replay_steps)
            self.storage, self.priorities, self.generator = (
                loaded,
                other.priorities,
                other.generator,
            )
            self.metadata.clear()
            self.metadata.update(other.metadata)
            self.wake()

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            return {
                "limits": (self.n_replay_epochs, self.max_replay_steps),
                "metadata": self.metadata,
                "generator": self.generator.bit_generator.state,
                "storage": Snapshot.of(self.storage),
                "priorities": self.priorities and self.priorities.saved(),
                "converter": self.storage.converter,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.n_replay_epochs, self.max_replay_steps = state["limits"]
        self.metadata, self.generator = state["metadata"], generators.restored(state["generator"])
        self.storage = state["storage"].restored()
        self.storage.set_converter(state["converter"])
        self.priorities = state["priorities"] and Priorities(state["priorities"])
        self._start()
