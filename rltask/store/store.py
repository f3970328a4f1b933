"""The state that a ReplayStore, its streams and its task share."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rltask import kernel
from rltask.episodes import cuts, stacks, trajectory
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Record, Trajectory
from rltask.store import locks, reading, removal
from rltask.store.finishing import atomically
from rltask.store.limiter import RateLimiter
from rltask.store.snapshots import Change, Snapshot
from rltask.store.storage import Storage
from rltask.store.tables.epochs import Epoch
from rltask.store.tables.priorities import Priorities, Saved
from rltask.store.writing import adding
from rltask.system.atomic import Call, at_once, setting
from rltask.values import checks, generators
from rltask.values.pickling import Plain

TaskState = dict[str, Any]  # A task's counters and settings, in plain values.


class Store:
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
        self.saved_task: TaskState | None = None  # From a load. Its saves pass it on.
        self.storage.cap = self.max_replay_steps or 0
        self.lock = locks.new()
        self.is_held: Callable[[], bool] = self.lock._is_owned  # By this thread.
        self.live_task: weakref.WeakMethod[Callable[[], TaskState]] | None = None
        # The version before a change that has begun, that change, and the epochs that go with it.
        self._unfinished: tuple[int, Change | None, Sequence[Epoch]] | None = None
        self.kernel = kernel.select()
        self.limiter: RateLimiter | None = None  # Of the store's last queue.
        self.indexes: dict[Any, Any] = {}  # The samplers' recently used indexes.

    @property
    def task(self) -> TaskState | None:
        """The state of the task whose store this is, or else of the one that it was loaded from."""
        state = self.live_task and self.live_task()
        return state() if state else self.saved_task

    def entered(self) -> Any:
        """Returns the lock, for a write or a draw that begins here."""
        if self.is_held():
            locks.refuse_reentry()
        return self.lock

    def snapshot(self) -> Snapshot:
        """Returns the steps as before or after any change that this call has interrupted.

        Only an eviction may be left to do, which `configure` does on the other side.
        """
        if self._unfinished and self._unfinished[0] != self.storage.version:
            return Snapshot.of(self.storage, *self._unfinished[1:])
        return Snapshot.of(self.storage)

    def configure(
        self, n_replay_epochs: int | None, max_replay_steps: int | None, stack: Stack | None
    ) -> None:
        """Sets the limits and the stack of an engine that is not in use yet."""
        self.n_replay_epochs, self.max_replay_steps = n_replay_epochs, max_replay_steps
        storage = self.storage
        storage.stack, storage.history = stack, stacks.history(stack)
        storage.cap = max_replay_steps or 0
        removal.evict(self.kernel, storage, max_replay_steps)

    def records(self, trajectories: Trajectory | Iterable[Trajectory]) -> list[Record]:
        """Returns what is to be stored of them. The pieces of an episode get a new common id."""
        self.entered()
        returns_of = functools.partial(reading.returns_of, self.kernel)
        gamma, given = self.storage.gamma, trajectory.listed(trajectories)
        records = [trajectory.to_record(each, gamma, returns_of) for each in given]
        return cuts.rejoined(records, self.new_episode_id, self.storage.history)

    def new_episode_id(self) -> int:
        """Returns an id for an episode whose pieces will be added one by one."""
        with self.lock:
            self.storage.next_id += 1
            return self.storage.next_id - 1

    def checked_epoch(self, name: str, epoch: object) -> int:
        """Refuses to begin an epoch that would never be the newest, and be pruned unread."""
        at = checks.integer(name, epoch, least=0)
        with self.lock:
            keep, epochs = self.n_replay_epochs, self.storage.epochs
            if keep is not None and at <= epochs.newest - keep and at not in epochs:
                remedy = (
                    f"epoch {epochs.newest} is held, and n_replay_epochs={keep} keeps none that "
                    f"old. Go on from epoch {epochs.newest + 1}, or raise n_replay_epochs."
                )
                raise checks.refuse(name, epoch, remedy)
        return at

    def outdated_by(self, epoch: int) -> list[Epoch]:
        """Returns the epochs that a write to this one prunes, unless it refuses that write."""
        keep, epochs = self.n_replay_epochs, self.storage.epochs
        if epoch not in epochs:
            self.checked_epoch("epoch", epoch)
        if keep is None or epochs.ends[0] > epoch - keep:
            return []
        return epochs.up_to(epoch - keep)

    def apply(self, change: Change | None, dropped: Sequence[Epoch]) -> None:
        """Makes a write visible, removes some epochs, and evicts what then does not fit."""
        storage = self.storage
        unfinished = storage.version if change else -1, change, dropped

        def begin() -> None:
            self._unfinished = unfinished
            if change:
                change.commit()

        def end() -> None:
            self._unfinished = None

        try:
            atomically(begin, lambda: removal.drop(storage, dropped), end, self.follow_write)
        finally:
            end()

    def follow_write(self) -> None:
        """Evicts what no longer fits, and wakes a queue that may have a batch."""
        if self.max_replay_steps is not None:
            atomically(lambda: removal.evict(self.kernel, self.storage, self.max_replay_steps))
        elif self.limiter and self.limiter.may_have_batch(self.storage):
            self.wake()

    def wait_for_room(self) -> None:
        """Call it before a write looks at the store, since other threads run while it waits."""
        if self.limiter:
            self.limiter.wait_for_room(lambda: self.storage)

    def wake(self) -> None:
        """Tells those who wait on a queue that the store has changed."""
        if self.limiter:
            self.limiter.changed.notify_all()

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
            self.apply(None, self.storage.epochs.choose([epoch]))
            self.wake()

    def ensure_priorities(self) -> Priorities:
        if self.priorities is None:
            self.priorities = Priorities()
        return self.priorities

    def become(self, other: "Store", along: Iterable[Call] = ()) -> None:
        """Takes over all of a loaded engine, at once with some other calls."""
        with self.lock:
            other.storage.set_converter(self.storage.converter)
            other.storage.narrowed = self.storage.narrowed
            names = ("n_replay_epochs", "max_replay_steps", "generator", "priorities", "storage")
            own = setting(self, **{name: getattr(other, name) for name in (*names, "saved_task")})
            old = dict(self.metadata)  # Freeing it may run bytecode.
            at_once([*own, (self.metadata.clear,), (self.metadata.update, other.metadata), *along])
            del old
            self.wake()

    def to_plain(self) -> Plain:
        """Returns all of it for a pickle."""
        with self.lock:
            return self.snapshot().to_plain() | {
                "n_replay_epochs": self.n_replay_epochs,
                "max_replay_steps": self.max_replay_steps,
                "metadata": self.metadata,
                "generator": generators.Sent(self.generator),
                "priorities": self.priorities and self.priorities.saved()._asdict(),
                "task": self.task,
            }

    @classmethod
    def from_plain(cls, plain: Plain) -> "Store":
        limits = plain["n_replay_epochs"], plain["max_replay_steps"]
        generator = generators.restored(*plain["generator"])
        store = cls(Snapshot.from_plain(plain).restored(), *limits, generator)
        store.metadata, store.saved_task = plain["metadata"], plain["task"]
        store.priorities = plain["priorities"] and Priorities(Saved(**plain["priorities"]))
        store.follow_write()
        return store
