"""Store: the one owner of the steps and their tables, and of the lock that guards them."""

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltask import kernel
from rltask.episodes import cuts, stacks, trajectory
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Record, Trajectory
from rltask.errors import InvalidArgument, Unfit
from rltask.kernel.layout import Count, Status
from rltask.store import annotations, locks, removal
from rltask.store.balance import Balance
from rltask.store.columns.columns import Columns
from rltask.store.columns.schema import Schema
from rltask.store.columns.tier import Choice, Tier, for_load
from rltask.store.finishing import atomically
from rltask.store.limiter import Limiter, QueueLimiter, checked_timeout
from rltask.store.ratio import RatioLimit, Terms
from rltask.store.reading import Trajectories
from rltask.store.snapshots import Change, Snapshot
from rltask.store.storage import Storage
from rltask.store.tables import priorities
from rltask.store.tables.epochs import Epoch
from rltask.store.tables.priorities import Priorities, Saved
from rltask.store.writing import adding, progress
from rltask.system.atomic import Call, at_once, setting
from rltask.values import checks, generators
from rltask.values.dtypes import Dtypes
from rltask.values.fields import Array
from rltask.values.pickling import Plain

_STEPS = int(Count.STEPS)  # Read at every step.
_OVER_LIMIT = Status.OVER_LIMIT  # Quicker to look up.

TaskState = dict[str, Any]  # A task's counters and settings, in plain values.


class Size(NamedTuple):
    """How much a store holds."""

    steps: int
    trajectories: int
    epochs: int
    nbytes: int


class _Unfinished(NamedTuple):
    """A change that has begun, which a snapshot completes on its own copy."""

    version: int  # The storage's, before it.
    change: Change | None
    dropped: Sequence[Epoch]


class Store:
    """What a ReplayStore, its streams and its task share. Each method takes the lock itself.

    `storage`, `lock`, `kernel`, `priorities`, `balance` and `limiter` are for this package alone.
    """

    def __init__(
        self,
        gamma: float,
        stack: Stack | None,
        n_replay_epochs: int | None,
        max_replay_steps: int | None,
        generator: np.random.Generator,
        snapshot: Snapshot | None = None,
    ) -> None:
        self.storage = Storage(gamma, stack) if snapshot is None else snapshot.restored()
        self.n_replay_epochs, self.max_replay_steps = n_replay_epochs, max_replay_steps
        self.generator = generator
        self.metadata: dict[Any, Any] = {}
        self.priorities: Priorities | None = None
        self.saved_task: TaskState | None = None  # From a load. Its saves pass it on.
        self.storage.cap = self.max_replay_steps or 0
        self.lock = locks.new()
        # Whether this thread holds it.
        self.is_held: Callable[[], bool] = self.lock._is_owned  # noqa: SLF001  Condition uses it too.
        self.live_task: weakref.WeakMethod[Callable[[], TaskState]] | None = None
        self._unfinished: _Unfinished | None = None
        self.kernel = kernel.select()
        self.limiter: Limiter | None = None  # Of the store's last queue, or else `ratio_limit`.
        self.ratio_limit: RatioLimit | None = None
        self.balance = Balance(self.storage.counters)
        self._older_threads = threading.enumerate()
        self.indexes: dict[Any, Any] = {}  # The samplers' recently used indexes.

    @property
    def task(self) -> TaskState | None:
        """The state of the task whose store this is, or else of the one that it was loaded from."""
        state = self.live_task and self.live_task()
        return state() if state else self.saved_task

    @property
    def gamma(self) -> float:
        return self.storage.gamma

    @property
    def stack(self) -> Stack | None:
        return self.storage.stack

    @property
    def schema(self) -> Schema:
        return self.storage.columns.schema

    @property
    def columns(self) -> Columns:
        """Those that go with the tables, also for a signal handler in mid-write."""
        return self.snapshot().columns if self._unfinished else self.storage.columns

    def open_writers(self) -> dict[str, int | None]:
        """Returns the `n_envs` of each named writer that has an open episode."""
        with self.lock:
            lanes = self.storage.lanes
            return {name: w.n_envs for name, w in lanes.writers.items() if w.are_open(lanes).any()}

    @property
    def tier(self) -> Tier | None:
        return self.storage.columns.tier

    @property
    def compression(self) -> str | None:
        return self.tier and self.tier.compression

    @property
    def directory(self) -> str | None:
        return self.tier and self.tier.directory

    def epochs(self, chosen: Sequence[int] | None = None) -> list[int]:
        """Returns the held ids among these, or all, in rising order. -1 is the newest."""
        with self.lock:
            epochs = self.storage.epochs
            return epochs.ids.copy() if chosen is None else [e.id for e in epochs.choose(chosen)]

    def size(self, epochs: Sequence[int] | None = None) -> Size:
        """Returns how much these epochs hold, or the whole store."""
        with self.lock:
            storage = self.storage
            parts = [storage] if epochs is None else storage.epochs.choose(epochs)
            steps, n = sum(p.n_steps for p in parts), sum(p.n_trajectories for p in parts)
            n_epochs = len(storage.epochs if epochs is None else parts)
            return Size(steps, n, n_epochs, (steps + n) * self.schema.row_bytes)

    def trajectories(self, epochs: Sequence[int] | None = None) -> Trajectories:
        """Returns what these epochs hold now. A signal handler may call it in mid-write."""
        is_within = self.is_held()
        with self.lock:
            storage = self.snapshot().restored() if is_within else self.storage
            return storage.trajectories(None if epochs is None else storage.epochs.choose(epochs))

    @property
    def kept_epochs(self) -> frozenset[int]:
        """Those that `n_replay_epochs` does not prune."""
        return self.storage.epochs.kept

    def keep_epochs(self, epochs: Iterable[int]) -> None:
        with self.lock:
            self.storage.epochs.kept = frozenset(epochs)

    def set_n_replay_epochs(self, n: int | None) -> None:
        """Sets the limit, for the kept epochs too, from the next write on."""
        with self.entered():
            if n is not None and self._has_queue():
                remedy = "the store has a queue. Close that first."
                raise checks.refuse("n_replay_epochs", n, remedy)
            self.n_replay_epochs, self.storage.epochs.kept = n, frozenset()

    def fix_dtypes(self, fixed: Dtypes) -> None:
        """Sets the `dtypes` of a store that is not in use yet, if its columns have them."""
        held = self.schema
        schema = Schema(held.fields, fixed)
        for old, new in zip(held.columns, schema.columns, strict=True):
            if old.dtype != new.dtype:
                problem = f"holds {old.path} as {old.dtype}, but dtypes makes it {new.dtype}"
                raise Unfit(
                    f"The save {problem}. Leave dtypes out to go on from it. To cast its steps, "
                    "pass its path as initial_trajectories.",
                    "dtypes",
                )
        if schema.dtypes != held.dtypes:
            self.storage.columns = self.storage.columns.recast(schema)

    def set_tier(self, tier: Tier | None) -> None:
        """Sets the `compression` and `directory` of a store that is not in use yet."""
        if tier != (old := self.storage.columns).tier:
            new = Columns(old.schema, old.blocks, old.extents, tier=tier)
            self.storage.columns = new.copied(self.storage.ranges())

    def tier_choice(self) -> Choice:
        """Returns what a load into this store is to take: its own options, where it has any."""
        return for_load(self.compression, self.directory)

    def allow_narrowing(self, paths: Container[str]) -> None:
        """Takes a live set of the columns that may narrow. See `joining.joint_dtypes`."""
        self.storage.narrowed = paths

    def _has_queue(self) -> bool:
        return isinstance(self.limiter, QueueLimiter) and not self.limiter.is_closed

    def open_queue(
        self, batch_size: int, length: int, max_steps: int, timeout: object
    ) -> QueueLimiter:
        """Has writers wait while so many steps are ready for a queue."""
        seconds = checked_timeout(timeout)
        with self.lock:
            for name in ("n_replay_epochs", "max_replay_steps"):
                if (limit := getattr(self, name)) is not None:
                    problem = f"The store has {name}={limit}, and so could evict steps unread."
                    raise InvalidArgument(f"{problem} A queue needs {name}=None.", name)
            if self._has_queue():
                raise InvalidArgument("The store has a queue already. Close that one first.")
            if self.ratio_limit:
                problem = "A queue gives each step once, but the store has a limit_ratio."
                raise InvalidArgument(f"{problem} Close that first.")
            self.limiter = QueueLimiter(self.lock, batch_size, length, max_steps, seconds)
            return self.limiter

    def limit_ratio(
        self, ratio: object, min_steps: object, slack: object, timeout: object
    ) -> RatioLimit:
        """Has draws and writes wait for each other. A limit that holds gets the new terms."""
        terms = Terms.checked(ratio, min_steps, slack, timeout)
        known = weakref.ref(self)  # A cycle would keep the steps in memory.

        def detach() -> None:
            if (store := known()) and store.ratio_limit and store.ratio_limit.is_closed:
                at_once(setting(store, limiter=None, ratio_limit=None))

        with self.entered():
            if isinstance(self.limiter, QueueLimiter):
                problem = "The store is a queue's, which gives each step once."
                raise InvalidArgument(f"{problem} Use its max_steps, or another store.")
            detach()
            limit = self.ratio_limit
            limit = limit or RatioLimit(self.lock, self.balance, self._older_threads, detach)
            limit.set_terms(terms)
            at_once(setting(self, limiter=limit, ratio_limit=limit))
            return limit

    def lift_ratio(self) -> None:
        if limit := self.ratio_limit:
            limit.close()

    def admit_write(self) -> None:
        """Waits for a queue or a ratio, before a write that does not wait by itself."""
        with self.entered():
            self.wait_for_room()

    def count_steps(self, n: int) -> None:
        """Has steps that went to shards count as written."""
        with self.lock:
            self.balance.elsewhere += n
            self.wake()

    def may_fill_queue(self, limiter: QueueLimiter) -> bool:
        """Says whether it is the store's last queue, and there may be steps for a batch of it."""
        return limiter is self.limiter and (
            limiter.is_closed or limiter.may_have_batch(self.storage)
        )

    def update_priorities(self, keys: Any, values: Any) -> None:
        """Checks what a user gave, and sets those raw priorities, all or none."""
        if not self.kernel.are_plain(keys, values):
            keys, values = priorities.checked(keys, values)
        with self.entered() if self.is_held() else self.lock:
            (self.priorities or self.ensure_priorities()).update(
                self.kernel, self.storage, keys, values
            )

    def annotate(self, rows: Array, values: Mapping[str, Any]) -> None:
        """Checks what a user gave, and writes it to the steps on these rows, all or none."""
        given = annotations.checked(values, rows.shape)
        with self.entered():
            annotations.write(self.storage, rows.ravel(), given)

    def transaction(self) -> Any:
        """Returns a context within which no other thread uses the store."""
        return self.lock

    def entered(self) -> Any:
        """As `transaction`, for a write or a draw, which must not interrupt another."""
        if self.is_held():
            locks.refuse_reentry()
        return self.lock

    def snapshot(self) -> Snapshot:
        """Returns the steps as before or after any change that this call has interrupted.

        Only an eviction may be left to do, which `configure` does on the other side.
        """
        if self._unfinished and self._unfinished.version != self.storage.version:
            return Snapshot.of(self.storage, self._unfinished.change, self._unfinished.dropped)
        return Snapshot.of(self.storage)

    def configure(
        self, n_replay_epochs: int | None, max_replay_steps: int | None, stack: Stack | None
    ) -> None:
        """Sets the limits and the stack of a store that is not in use yet."""
        self.n_replay_epochs, self.max_replay_steps = n_replay_epochs, max_replay_steps
        storage = self.storage
        storage.stack, storage.history = stack, stacks.history(stack)
        storage.cap = max_replay_steps or 0
        removal.evict(self.kernel, storage, max_replay_steps)

    def records(self, trajectories: Trajectory | Iterable[Trajectory]) -> list[Record]:
        """Returns what is to be stored of them. The pieces of an episode get a new common id."""
        if self.is_held():
            locks.refuse_reentry()
        records = trajectory.to_records(trajectories, self.storage.gamma)
        for record in records:
            if record.episode_id is not None:
                return cuts.rejoined(records, self.new_episode_id, self.storage.history)
        return records

    def new_episode_id(self, n: int = 1) -> int:
        """Returns the first of n unused ids, as for an episode whose pieces come one by one."""
        with self.lock:
            self.storage.next_id += n
            return self.storage.next_id - n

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
        unfinished = _Unfinished(storage.version if change else -1, change, dropped)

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
        storage.cool()

    def follow_write(self) -> None:
        """Evicts what no longer fits, and wakes a stream that may have a batch."""
        if self.max_replay_steps is not None:
            atomically(lambda: removal.evict(self.kernel, self.storage, self.max_replay_steps))
        if self.limiter and self.limiter.is_awaited and self.limiter.may_have_batch(self.storage):
            self.wake()

    def wait_for_room(self) -> None:
        """Call it before a write looks at the store, since other threads run while it waits."""
        if self.limiter and self.storage.counters[_STEPS] >= self.limiter.waits_from:
            self.limiter.wait_for_room(lambda: self.storage)

    def wake(self) -> None:
        """Tells those who wait on a queue or a ratio that the store has changed."""
        if self.limiter:
            self.limiter.wake()

    def write(self, epoch: int | None, records: list[Record], replace: bool = False) -> None:
        """Adds to an epoch (None is the newest) or replaces it, and prunes what is then too old."""
        with self.lock:
            if self.limiter and (records or not self.ratio_limit):
                self.wait_for_room()
            storage, keep, columns = self.storage, self.n_replay_epochs, self.storage.columns
            lowest, _, newest, _ = storage.epochs.ends
            own = storage.epochs.get(epoch := newest if epoch is None else epoch)
            if own and not replace and not (keep and lowest <= epoch - keep):
                try:
                    status = adding.add(self.kernel, storage, own, records)
                    if status == _OVER_LIMIT or self.limiter:
                        self.follow_write()
                except BaseException:  # A Ctrl-C must not leave the store over its limit.
                    self.follow_write()
                    raise
                if not status or status == _OVER_LIMIT:
                    if columns.tier and columns is not storage.columns:
                        storage.cool()
                    return
            replaced = self.storage.epochs.choose([epoch]) if replace else []
            dropped = self.outdated_by(epoch) + replaced
            self.apply(
                adding.prepare(self.kernel, self.storage, {epoch: records}, dropped), dropped
            )

    def replace_all(self, groups: Mapping[int, Sequence[Record]]) -> None:
        """Replaces every epoch at once, and prunes none of the new ones."""
        with self.lock:
            dropped = self.storage.epochs.choose()
            self.apply(adding.prepare(self.kernel, self.storage, groups, dropped), dropped)

    def remove_epoch(self, epoch: int) -> None:
        with self.lock:
            self.apply(None, self.storage.epochs.choose([epoch]))
            self.wake()

    def ensure_priorities(self) -> Priorities:
        if self.priorities is None:
            self.priorities = Priorities()
        return self.priorities

    def become(self, other: "Store", along: Iterable[Call] = ()) -> None:
        """Takes over all of a loaded store, at once with some other calls."""
        with self.lock:
            other.storage.narrowed = self.storage.narrowed
            names = ("n_replay_epochs", "max_replay_steps", "generator", "priorities", "storage")
            own = setting(self, **{name: getattr(other, name) for name in (*names, "saved_task")})
            own += self.balance.resuming(other.balance.saved(), other.storage.counters)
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
                "balance": self.balance.saved(),
                "writers": progress.all_saved(self.storage, self.columns),
            }

    @classmethod
    def from_plain(cls, plain: Plain) -> "Store":
        limits = plain["n_replay_epochs"], plain["max_replay_steps"]
        generator = generators.restored(*plain["generator"])
        store = cls(plain["gamma"], plain["stack"], *limits, generator, Snapshot.from_plain(plain))
        store.metadata, store.saved_task = plain["metadata"], plain["task"]
        store.priorities = plain["priorities"] and Priorities(Saved(**plain["priorities"]))
        at_once(store.balance.resuming(plain.get("balance", (0, 0))))
        progress.reopen_all(store.storage, plain.get("writers"))
        store.follow_write()
        return store
