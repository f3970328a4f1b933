"""ReplayStore: the store, its samplers and its checkpoints under one name."""

import types
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, overload

from rltask import checkpoint
from rltask.checkpoint import StrPath
from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Trajectory
from rltask.samplers import Sampler
from rltask.store import MAX_LANES, RatioLimit, Store, Writer, memory_usage, tier
from rltask.values import checks, generators, summaries
from rltask.values import dtypes as fixed_dtypes
from rltask.values import keys as row_keys
from rltask.values.pickling import Plain, Shared
from rltask.values.settings import Fixed
from rltask.views import reads
from rltask.views.batches import PackedBatch, PositionBatch, SliceBatch, TransitionBatch
from rltask.views.hindsight import Hindsight
from rltask.views.options import Options
from rltask.views.packed import packed
from rltask.views.queue import Queue
from rltask.views.slices import slices
from rltask.views.streams import Stream
from rltask.views.transitions import transitions


class Settings:
    """Those of a store, whether it is in this process or in shards."""

    _core: Store

    gamma = Fixed(lambda self: float(self._core.gamma))
    max_replay_steps: Fixed[int | None] = Fixed(lambda self: self._core.max_replay_steps)
    stack: Fixed[Stack | None] = Fixed(lambda self: self._core.stack)
    compression: Fixed[str | None] = Fixed(lambda self: self._core.compression)
    directory: Fixed[str | None] = Fixed(lambda self: self._core.directory)

    @Fixed
    def dtypes(self) -> Mapping[str, Any] | None:
        """The NumPy dtype of each path that has a fixed one."""
        fixed = self._core.schema.dtypes
        return types.MappingProxyType(fixed) if fixed else None

    @property
    def n_replay_epochs(self) -> int | None:
        """Assigning to it applies from the next write on, also to a task's given trajectories."""
        return self._core.n_replay_epochs

    @n_replay_epochs.setter
    def n_replay_epochs(self, value: int | None) -> None:
        self._core.set_n_replay_epochs(checks.optional_integer("n_replay_epochs", value))

    def limit_ratio(
        self, ratio: float, *, min_steps: int, slack: float, timeout: float | None = None
    ) -> RatioLimit:
        """Has draws and writes wait for each other, until the returned limit is closed.

        Let d be the items drawn, less `ratio` times the steps written beyond `min_steps`. A draw
        waits while d >= `slack`, and a write while d <= -`slack`. A stream with nothing to draw
        waits too, and lets the writers go on. Calling it again changes the limit's terms.

        Args:
            ratio: The items to draw for each step. An item is a row of a batch.
            min_steps: Draws wait until the store has had so many steps.
            slack: In items.
            timeout: The seconds after which a draw or a write stops waiting, and raises.
        """
        return self._core.limit_ratio(ratio, min_steps, slack, timeout)


class ReplayStore(Settings, Shared):
    """Trajectories grouped by epoch, and batches drawn from them. Threads may share one.

    Args:
        gamma: The discount of the returns.
        n_replay_epochs: A write to epoch e keeps the ids greater than e - n_replay_epochs.
            None keeps all.
        max_replay_steps: Keeps just the newest so many steps.
        stack: The views' default stack, whose frames are kept when an earlier epoch is pruned.
        seed: Seeds the draws. None takes a seed from `np.random`.
        dtypes: Casts values on their way in, such as {"observations": np.float32}. Floats may
            round. Any other change of a value is refused, and these columns never widen.
        compression: "zstd" keeps wide columns, such as images, compressed in memory and in saves.
            Batches are the same as without it.
        directory: A folder on a local disk. Steps that are no longer being written live in
            nameless scratch files there, and memory is only their cache. See docs/memory.md.
    """

    _OWN = "_core", "_seed"
    _seed: int | None = None  # A loaded store has its generator's state instead.
    seed: Fixed[int | None] = Fixed(lambda self: self._seed)

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        n_replay_epochs: int | None = None,
        max_replay_steps: int | None = None,
        stack: int | Stack | None = None,
        seed: int | None = None,
        dtypes: Mapping[str, Any] | None = None,
        compression: str | None = None,
        directory: StrPath | None = None,
    ) -> None:
        self._seed = checks.seed(seed)
        self._core = Store(
            checks.fraction("gamma", gamma),
            stacks.checked(stack),
            checks.optional_integer("n_replay_epochs", n_replay_epochs),
            checks.optional_integer("max_replay_steps", max_replay_steps),
            generators.seeded(self._seed),
        )
        self._core.fix_dtypes(fixed_dtypes.checked(dtypes))
        self._core.set_tier(tier.checked(compression, directory))

    def add(
        self, trajectories: Trajectory | Iterable[Trajectory], epoch: int | None = None
    ) -> None:
        """Copies in one trajectory or many, all or none. By default to the newest epoch, or 0."""
        epoch = None if epoch is None else checks.integer("epoch", epoch, least=0)
        if records := self._core.records(trajectories):
            self._core.write(epoch, records)

    def writer(self, n_envs: int | None = None, *, name: str | None = None) -> Writer:
        """Returns a new writer, which adds episodes step by step. Any number may be in use.

        Args:
            n_envs: Each of its arguments then has a first axis of this size.
            name: Its episodes stay open when it is closed, and in saves and pickles. The next
                writer of this name goes on with them. Only one has a name at a time.
        """
        n = None if n_envs is None else checks.integer("n_envs", n_envs, most=MAX_LANES)
        return Writer(self, self._core, n, name)

    @property
    def open_writers(self) -> dict[str, int | None]:
        """The names under which episodes are open, each with its writer's `n_envs`."""
        return self._core.open_writers()

    def remove_epoch(self, epoch: int) -> None:
        """Removes an epoch, if it is held."""
        with self._core.entered():
            self._core.remove_epoch(checks.integer("epoch", epoch, least=0))

    @property
    def epochs(self) -> list[int]:
        """The ids of the epochs held, in rising order."""
        return self._core.epochs()

    @property
    def n_steps(self) -> int:
        return self._core.size().steps

    @property
    def nbytes(self) -> int:
        """The bytes of the rows held: one row per step, and one per final observation."""
        return self._core.size().nbytes

    def memory_usage(self) -> dict[str, int]:
        """Returns the bytes in memory of each field by its path, of "tables" and of "priorities".

        Compressed steps count as they are held, and those in files not at all. See docs/memory.md.
        """
        return memory_usage(self._core)

    @property
    def metadata(self) -> dict[Any, Any]:
        """Your own arrays and plain values. They are saved in the same commit as the steps."""
        return self._core.metadata

    @metadata.setter
    def metadata(self, value: Mapping[Any, Any]) -> None:
        if not isinstance(value, Mapping):
            raise checks.refuse("metadata", value, "it must be a dict.")
        self._core.metadata = dict(value)

    def trajectories(self, epochs: Iterable[int] | None = None) -> Sequence[Trajectory]:
        """Returns what these epochs hold now, read-only: by epoch, then in the order added."""
        return self._core.trajectories(checks.epochs(epochs))

    def slices(
        self,
        batch_size: int | Sequence[int],
        length: int,
        *,
        fields: Iterable[str] | None = None,
        min_length: int = 1,
        starts: str = "inside",
        stride: int | None = None,
        burn_in: int = 0,
        once: Iterable[str] = (),
        epochs: Iterable[int] | None = None,
        sampler: Sampler | None = None,
        stack: int | Stack | None = None,
        seed: int | None = None,
        ragged_size: int | None = None,
    ) -> Stream[SliceBatch]:
        """Returns a live stream of batches of shape [batch_size, length].

        Args:
            batch_size: A count, or a shape such as (8, 256), which feeds `lax.scan`.
            fields: The batch's fields to gather, or paths into them such as "extras/rnn". The
                others are None or left out. `mask`, `keys` and `weights` always come.
            min_length: A slice that would have fewer steps is skipped. Others are padded.
            starts: Of steps 0 to 3, slices of 3 are 012 and 123 if they start "inside". "any" adds
                23 and 3. "fair" also adds 0 and 01, so that each step is in as many as any other.
            stride: Slices start at the steps whose numbers are multiples of this, and at a
                trajectory's first. By default 1, and for `Passes` as many as `length`.
            burn_in: So many columns come before the drawn step, with the steps before it. Where
                there are fewer, the row begins with padding.
            once: Paths to read only at a row's first step, as [batch_size, ...].
            epochs: Ids to draw from, where -1 is the newest at each draw. None is all.
            sampler: One of `rltask.samplers`, or your own. `Uniform()` by default.
            stack: A Stack, or its number of frames. The store's own by default.
            seed: Gives the stream a generator of its own, in place of the store's saved one.
            ragged_size: Pads each Ragged list to this size, so that its shape is fixed too.
        """
        options = Options(
            batch_size, fields, epochs, sampler, self._stack(stack), seed, ragged_size
        )
        rule = {"starts": starts, "stride": stride, "burn_in": burn_in, "once": once}
        return slices(self._core, length, min_length, options, **rule)

    def packed(
        self,
        batch_size: int | Sequence[int],
        length: int,
        *,
        whole: bool = False,
        include_final_state: bool = False,
        epochs: Iterable[int] | None = None,
        sampler: Sampler | None = None,
        fields: Iterable[str] | None = None,
        stack: int | Stack | None = None,
        seed: int | None = None,
        ragged_size: int | None = None,
    ) -> Stream[PackedBatch]:
        """Returns a live stream of rows of trajectories, end to end. The rest is as for `slices`.

        A row starts at a drawn position, and goes on with random trajectories until it is full.

        Args:
            whole: Splits no trajectory, and pads each row instead.
            include_final_state: Gives each last observation a position, where `mask` is 0.
        """
        options = Options(
            batch_size, fields, epochs, sampler, self._stack(stack), seed, ragged_size
        )
        return packed(self._core, length, whole, include_final_state, options)

    def transitions(
        self,
        batch_size: int | Sequence[int],
        *,
        fields: Iterable[str] | None = None,
        n_step: int = 1,
        next_step: bool = False,
        goals: Hindsight | None = None,
        epochs: Iterable[int] | None = None,
        sampler: Sampler | None = None,
        stack: int | Stack | None = None,
        seed: int | None = None,
        ragged_size: int | None = None,
    ) -> Stream[TransitionBatch]:
        """Returns a live stream of batches of shape [batch_size]. The rest is as for `slices`.

        Args:
            n_step: The most rewards to sum. A window stops sooner at its trajectory's end.
            next_step: Also gives the action and the extras of the next observation.
            goals: A `Hindsight`, which gives some rows another goal and its rewards.
        """
        options = Options(
            batch_size, fields, epochs, sampler, self._stack(stack), seed, ragged_size
        )
        return transitions(self._core, n_step, next_step, goals, options)

    def read(
        self,
        keys: Any,
        offsets: Any = 0,
        *,
        fields: Iterable[str] | None = None,
        stack: int | Stack | None = None,
        fill: str = "zeros",
        ragged_size: int | None = None,
    ) -> PositionBatch:
        """Returns the positions that lie `offsets` after some keys, in each key's own trajectory.

        Shapes: keys [..., 2], and offsets that broadcast against [...] -> members [..., own axes].

        Args:
            fill: What stands outside the trajectory: "zeros", or at the "edge" the values of the
                nearest step. For a key that names no step, all is zero either way.
        """
        return reads.read(self._core, keys, offsets, fields, self._stack(stack), fill, ragged_size)

    def queue(
        self,
        batch_size: int,
        length: int,
        *,
        max_steps: int,
        timeout: float | None = None,
        packed: bool = False,
    ) -> Queue:
        """Returns a stream of slices that gives every step once, oldest first, and then frees it.

        Args:
            max_steps: Writers wait while so many steps are ready to be delivered.
            timeout: The seconds after which a writer or the stream stops waiting, and raises.
            packed: Gives `PackedBatch`es, in which each segment ends with its last observation.
        """
        return Queue(self._core, batch_size, length, max_steps, timeout, packed)

    def _stack(self, given: object) -> Stack | None:
        return stacks.checked(given) or self._core.stack

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets the raw priorities of a batch's steps, all or none. Shapes: [..., 2] and [...].

        Padding and steps that have left are ignored. For a repeated key the last value counts.
        """
        self._core.update_priorities(keys, priorities)

    def annotate(self, keys: Any, **columns: Any) -> None:
        """Gives a batch's steps further values, all or none. They come back in `extras`.

        Shapes: keys [..., 2], and each leaf [..., its own axes]. Other steps read as zero, or keep
        their own value if the extras have that name. Padding and steps that have left are ignored.
        """
        self._core.annotate(row_keys.checked(keys), columns)

    @overload
    def save(
        self,
        path: StrPath,
        *,
        wait: Literal[True] = True,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None: ...
    @overload
    def save(
        self,
        path: StrPath,
        *,
        wait: Literal[False],
        compression: str | None = None,
        overwrite: bool = False,
    ) -> Future[None]: ...
    def save(
        self,
        path: StrPath,
        *,
        wait: bool = True,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> Future[None] | None:
        """Saves to `path` and to files beside it, writing only what is new. See docs/saving.md.

        Args:
            path: A file, or an fsspec URL such as "s3://bucket/run/task.pkl".
            wait: False takes a snapshot, writes it in the background, and returns a future.
                If that fails, the future raises its error. If nothing asks the future, the next
                save raises it, once it has saved.
            compression: "zstd", or None for the store's own.
            overwrite: What is at `path`, unless this store has loaded or written it, is set aside
                in a folder beside it. True deletes it instead.
        """
        return checkpoint.save(
            self._core, path, wait=wait, compression=compression, overwrite=overwrite
        )

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        mmap: bool = False,
        compression: str | Literal[False] | None = None,
        directory: StrPath | None = None,
    ) -> "ReplayStore":
        """Returns the store that `save` or `RLTask.save_to_file` wrote.

        Args:
            mmap: Leaves the steps in their files, which may be larger than memory. Their bytes
                are then checked for damage when they are first read.
            compression: By default that of the store which was saved. False is none.
            directory: As for a new store. A save does not keep it.
        """
        access = checkpoint.Access.MAP if checks.flag("mmap", mmap) else checkpoint.Access.READ
        return around(checkpoint.load(path, access, 0, tier.for_load(compression, directory)), cls)

    def _to_plain(self) -> Plain:
        return self._core.to_plain() | {"seed": self._seed}

    def _from_plain(self, plain: Plain) -> None:
        self._core, self._seed = Store.from_plain(plain), plain["seed"]

    def __repr__(self) -> str:
        limits = {
            name: getattr(self, name)
            for name in ("gamma", "n_replay_epochs", "max_replay_steps", "stack")
        }
        size = self._core.size()
        held = summaries.counts(size.steps, size.trajectories, size.epochs)
        title = f"{held}, {summaries.size(size.nbytes)}, {summaries.options(**limits)}"
        if named := fixed_dtypes.names(self._core.schema.dtypes):
            title += f", dtypes={named}"
        if self._core.tier:
            title += f", {summaries.options(**self._core.tier._asdict())}"
        return summaries.block(f"ReplayStore of {title}", self._core.schema.summary())


def core_of(store: Settings) -> Store:
    """Returns the Store behind a public one, for the rest of the package."""
    return store._core  # noqa: SLF001  This is the one way to it.


def around(core: Store, cls: type[ReplayStore] = ReplayStore) -> ReplayStore:
    """The inverse of `core_of`."""
    store = cls.__new__(cls)
    vars(store).update(_core=core)
    return store
