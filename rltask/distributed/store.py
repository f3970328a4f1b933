"""ShardedStore: one replay store, held by several actors."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NoReturn, Self

import gin

from rltask import checkpoint
from rltask.checkpoint import File, StrPath, loading
from rltask.checkpoint.files import paths
from rltask.checkpoint.format import manifest
from rltask.distributed import cluster
from rltask.distributed.parcels import Shipment
from rltask.distributed.reading import Reads
from rltask.distributed.shard import Origin
from rltask.distributed.shards import ShardLost, Shards
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Trajectory
from rltask.errors import InvalidData
from rltask.replay import ReplayStore, core_of
from rltask.store import Joiner, Piece, Sharding, Store, tier
from rltask.values import checks, settings
from rltask.values import keys as row_keys

_FROM_THE_TASK = ["gamma", "n_replay_epochs", "max_replay_steps", "stack", "seed", "dtypes"]


@gin.configurable(module="rltask", denylist=_FROM_THE_TASK)
@settings.fixed_arguments
class ShardedStore(Reads):
    """A ReplayStore whose steps lie in `n_shards` actors. Limits and draws are over all of them.

    A shard that dies comes back from the last save or load, with a ShardLost warning.

    Args:
        draw_ahead: A stream by `Uniform` or `Prioritized` keeps up to so many batches in flight,
            and so a batch may miss what has changed during as many earlier ones.
        actor_options: Ray's, for each shard, such as `{"memory": 2**33}`.
        timeout: The seconds after which waiting for a shard raises. None waits for ever.
    """

    def __init__(
        self,
        n_shards: int = 2,
        *,
        gamma: float = 0.99,
        n_replay_epochs: int | None = None,
        max_replay_steps: int | None = None,
        stack: int | Stack | None = None,
        seed: int | None = None,
        dtypes: Mapping[str, Any] | None = None,
        compression: str | None = None,
        draw_ahead: int = 0,
        actor_options: Mapping[str, Any] | None = None,
        timeout: float | None = cluster.TIMEOUT,
    ) -> None:
        n_shards = checks.integer("n_shards", n_shards, most=row_keys.MAX_SHARDS)
        self.draw_ahead = draw_ahead
        limits: Any = {"n_replay_epochs": n_replay_epochs, "max_replay_steps": max_replay_steps}
        self._head = ReplayStore(gamma=gamma, stack=stack, seed=seed, dtypes=dtypes, **limits)
        self._core = core_of(self._head)
        self._core.set_tier(tier.checked(compression))
        self._shards = Shards(self._core, n_shards, actor_options, timeout)
        self._core.allow_narrowing(self._shards.narrowed)
        with self._closed_on_error():
            self._shards.start(self._shards.origin)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    @property
    def epochs(self) -> list[int]:
        return self._head.epochs

    @property
    def n_shards(self) -> int:
        return self._shards.n

    @property
    def shard_steps(self) -> list[int]:
        """How many steps each shard holds."""
        with self._core.transaction():
            return list(self._shards.register.steps)

    @property
    def n_steps(self) -> int:
        return sum(self.shard_steps)

    @property
    def nbytes(self) -> int:
        with self._core.transaction():
            rows = self.n_steps + self._shards.register.n_trajectories
            return rows * self._core.schema.row_bytes

    @property
    def losses(self) -> list[ShardLost]:
        """Each death of a shard so far, with its `shard`, `n_steps` and `n_trajectories`."""
        return list(self._shards.losses)

    @property
    def metadata(self) -> dict[Any, Any]:
        return self._head.metadata

    @metadata.setter
    def metadata(self, value: Mapping[Any, Any]) -> None:
        self._head.metadata = value

    def add(
        self,
        trajectories: Trajectory | Iterable[Trajectory],
        epoch: int | None = None,
        *,
        shard: int | None = None,
    ) -> None:
        """As `ReplayStore.add`. Each trajectory goes to this shard, or else to the emptiest."""
        epoch = checks.optional_integer("epoch", epoch, least=0)
        if shard is not None:
            shard = checks.integer("shard", shard, least=0, most=self._shards.n - 1)
        if not (records := Sharding(self._core).completed(self._core.records(trajectories))):
            return
        with self._admitted(), self._changing() as shards:
            loads, homes = list(shards.register.steps), []
            for record in records:
                homes.append(home := loads.index(min(loads)) if shard is None else shard)
                loads[home] += record.steps
            pieces = [Piece(record) for record in records]
            schema = Joiner(self._core).admitting(pieces).schema
            shards.write(
                max(self._core.epochs([-1]), default=0) if epoch is None else epoch,
                [Shipment.of(pieces, homes)],
                None if schema is self._core.schema else schema,
            )

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        """Waits for a ratio, and then keeps other writers out, so that only one goes beyond it."""
        with self._core.entered():
            self._core.wait_for_room()
            yield

    def receive(self, epoch: int, shipments: Sequence[Shipment], narrowed: set[str]) -> list[int]:
        """Stores a collector's rounds, all or none, but for the lost ones, which it returns."""
        with self._changing() as shards:
            shards.narrowed |= narrowed
            return shards.write(epoch, shipments)

    def leave(self, sources: Iterable[str]) -> None:
        """Truncates the open episodes of a collector's runners that will send no more."""
        with self._changing() as shards:
            shards.leave(sources)

    def remove_epoch(self, epoch: int) -> None:
        """Removes an epoch from every shard, if it is held."""
        epoch = checks.integer("epoch", epoch, least=0)
        with self._core.entered(), self._changing() as shards:
            shards.remove_epoch(epoch)

    def save(
        self,
        path: StrPath | File,
        *,
        wait: bool = True,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> Future[None] | None:
        """As `ReplayStore.save`. The shards write side by side, and one manifest commits them all.

        Every node must reach `path`: give a shared folder, or a URL.
        """
        options: Any = {"wait": wait, "compression": compression, "overwrite": overwrite}
        with self._changing(afresh=True) as shards:
            shards.finish_saves()
            return checkpoint.save(self._core, path, shards=shards, **options)

    @classmethod
    def load(
        cls,
        path: StrPath,
        n_shards: int | None = None,
        *,
        compression: str | Literal[False] | None = None,
        draw_ahead: int = 0,
        actor_options: Mapping[str, Any] | None = None,
        timeout: float | None = cluster.TIMEOUT,
    ) -> Self:
        """Returns what a ShardedStore or a ReplayStore saved, with the saved settings.

        On another number of shards than it was saved from, the steps get new keys.

        Args:
            compression: By default that of the store which was saved. False is none.
        """
        source, choice = paths.resolve(path), tier.for_load(compression)
        contents = manifest.parse(source, manifest.read(source))
        with checkpoint.blaming(source):
            n_saved = len(manifest.stores_of(contents))
        n_shards = n_saved if n_shards is None else n_shards
        store = cls(
            n_shards, seed=0, draw_ahead=draw_ahead, actor_options=actor_options, timeout=timeout
        )
        with store._closed_on_error():
            store.take_up(source, lambda head: head.set_tier(choice(head.compression)))
        return store

    def take_up(self, source: File, fit: Callable[[Store], object] = lambda _: None) -> None:
        """Replaces everything. `fit` may first refuse the loaded head, or change its settings."""

        def read(data: bytes) -> None:
            contents = manifest.parse(source, data)
            head = loading.owning(loading.head_of(source, contents), source, data)
            head.set_tier(self._core.tier or head.tier)
            fit(head)
            self._core.become(head)
            saved = head.gamma, head.stack, head.schema.dtypes, head.tier
            shards.start(Origin(*saved, shards.n, source, contents))

        with self._changing(afresh=True) as shards:
            shards.finish_saves()
            loading.consistently(source, read)

    def check_open(self) -> None:
        self._shards.actors.check_open()

    def close(self) -> None:
        """Ends the shards, after any background save. Whatever has not been saved is dropped."""
        self._core.lift_ratio()
        try:
            self._shards.finish_saves()
        finally:
            self._shards.actors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidData("A ShardedStore cannot be pickled or copied. Save it, and load that.")

    def __repr__(self) -> str:
        return f"<ShardedStore of {self.shard_steps} steps in {len(self.epochs)} epochs>"
