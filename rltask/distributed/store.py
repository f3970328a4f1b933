"""ShardedStore: one replay store, held by several actors."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import gin

from rltask import checkpoint
from rltask.checkpoint import File, StrPath, loading
from rltask.checkpoint.files import paths
from rltask.checkpoint.format import manifest
from rltask.distributed import cluster
from rltask.distributed.reading import Reads
from rltask.distributed.register import EPOCH, SHARD
from rltask.distributed.shard import Origin
from rltask.distributed.shards import ShardLost, Shards
from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import Record, Trajectory
from rltask.errors import ClusterError, TimedOut
from rltask.replay import ReplayStore, core_of
from rltask.store import Sharding, Store, tier
from rltask.values import checks, settings
from rltask.values import keys as row_keys

_FROM_THE_TASK = ["gamma", "n_replay_epochs", "max_replay_steps", "stack", "seed", "dtypes"]


@gin.configurable(module="rltask", denylist=_FROM_THE_TASK)
@settings.fixed_arguments
class ShardedStore(Reads):
    """A ReplayStore whose steps lie in `n_shards` actors. Limits and draws are over all of them.

    A shard that dies comes back from the last save or load, with a ShardLost warning.

    Args:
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
        actor_options: Mapping[str, Any] | None = None,
        timeout: float | None = cluster.TIMEOUT,
    ) -> None:
        n_shards = checks.integer("n_shards", n_shards, most=row_keys.MAX_SHARDS)
        limits: Any = {"n_replay_epochs": n_replay_epochs, "max_replay_steps": max_replay_steps}
        self._head = ReplayStore(gamma=gamma, stack=stack, seed=seed, dtypes=dtypes, **limits)
        self._core = core_of(self._head)
        self._core.set_tier(tier.checked(compression))
        self._shards = Shards(self._core, n_shards, actor_options, timeout)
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
            rows = self.n_steps + len(self._shards.register)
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
        if records := self._core.records(trajectories):
            self.write(epoch, Sharding(self._core).completed(records), shard)

    def write(self, epoch: int | None, records: list[Record], shard: int | None = None) -> None:
        """Adds records whose episode ids are this store's already, as a collector has them."""
        with self._changing() as shards:
            head, register, held = self._core, shards.register, self._core.epochs()
            epoch = max(held, default=0) if epoch is None else epoch
            dropped = [old.id for old in head.outdated_by(epoch)]
            self._fit(records)
            if dropped or epoch not in held:
                head.write(epoch, [])
            if dropped:
                register.remove(lambda line: line[EPOCH] in dropped)
            first_id = head.new_episode_id(len(records))
            sent: dict[int, list[int]] = {at: [] for at in range(shards.n) if dropped}
            for number, record in enumerate(records):
                at = register.steps.index(min(register.steps)) if shard is None else shard
                register.add([first_id + number, at, epoch, record.steps])
                shards.rows[at] += record.steps + 1 + stacks.history(head.stack)
                sent.setdefault(at, []).append(number)
            for line in register.evict(head.max_replay_steps):
                sent.setdefault(line[SHARD], [])
                if line[EPOCH] not in register.epochs:
                    head.remove_epoch(line[EPOCH])
            rest = dropped, register.front
            calls = {
                at: (epoch, [records[i] for i in own], [first_id + i for i in own], *rest)
                for at, own in sent.items()
            }
            try:
                shards.write_all(calls, sent_from=first_id)
            except (ClusterError, TimedOut):
                raise
            except Exception:  # Such as a shard with no memory left.
                shards.recount(shards.ask_all("report"))
                raise

    def _fit(self, records: Sequence[Record]) -> None:
        """Refuses what one store would, and keeps one schema on all shards."""
        if (schema := Sharding(self._core).schema_for(records)) is not self._core.schema:
            self._shards.ask_all("fit", schema, False)
            Sharding(self._core).fit(schema)
            self._shards.ask_all("fit", schema, True)

    def remove_epoch(self, epoch: int) -> None:
        """Removes an epoch from every shard, if it is held."""
        epoch = checks.integer("epoch", epoch, least=0)
        with self._core.entered(), self._changing() as shards:
            self._core.remove_epoch(epoch)
            shards.register.remove(lambda line: line[EPOCH] == epoch)
            call: tuple[Any, ...] = 0, [], [], [epoch], shards.register.front
            shards.write_all(dict.fromkeys(range(shards.n), call))

    def save(
        self,
        path: StrPath | File,
        *,
        wait: bool = True,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """The shards write side by side, and then one manifest commits them all.

        Every node must reach `path`: give a shared folder, or a URL.
        """
        if not checks.flag("wait", wait):
            raise checks.refuse("wait", wait, "a ShardedStore cannot save in the background.")
        with self._changing() as shards:
            checkpoint.save(
                self._core, path, compression=compression, overwrite=overwrite, shards=shards
            )

    @classmethod
    def load(
        cls,
        path: StrPath,
        n_shards: int | None = None,
        *,
        actor_options: Mapping[str, Any] | None = None,
        timeout: float | None = cluster.TIMEOUT,
    ) -> Self:
        """Returns what a ShardedStore or a ReplayStore saved, with the saved settings.

        On another number of shards than it was saved from, the steps get new keys.
        """
        source = paths.resolve(path)
        contents = manifest.parse(source, manifest.read(source))
        with checkpoint.blaming(source):
            n_saved = len(manifest.stores_of(contents))
        n_shards = n_saved if n_shards is None else n_shards
        store = cls(n_shards, seed=0, actor_options=actor_options, timeout=timeout)
        with store._closed_on_error():
            store.take_up(source)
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

        checkpoint.wait(self._core)
        with self._changing() as shards:
            loading.consistently(source, read)

    def close(self) -> None:
        """Ends the shards, and so drops whatever has not been saved."""
        self._shards.actors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ShardedStore of {self.shard_steps} steps in {len(self.epochs)} epochs>"
