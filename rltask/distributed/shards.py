"""Calls to all the shards, which go on when one has died."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rltask import checkpoint
from rltask.checkpoint import File, threads
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.saving import Order, Share
from rltask.distributed import cluster
from rltask.distributed.parcels import Shipment
from rltask.distributed.register import EPOCH, NUMBER, SHARD, STEPS, Register, n_trajectories
from rltask.distributed.serving import Restarted
from rltask.distributed.shard import Commit, Origin, Report, Shard, Staged
from rltask.episodes import stacks
from rltask.errors import CheckpointError, ClusterError, TimedOut
from rltask.store import Schema, Sharding, Store

_POLL_SECONDS = 0.05


class ShardLost(RuntimeWarning):
    """A shard died, and has come back without what it got after the last save."""

    def __init__(self, shard: int, n_steps: int, n_trajectories: int, how: str) -> None:
        super().__init__(shard, n_steps, n_trajectories, how)
        self.shard, self.n_steps, self.n_trajectories = shard, n_steps, n_trajectories

    def __str__(self) -> str:
        return (
            f"Shard {self.shard} died, and {self.args[3]}. It has lost {self.n_steps:,} steps in "
            f"{self.n_trajectories:,} trajectories, and any priorities that were set since."
        )


class _Saving:
    """A save that the shards are writing in the background. Any thread may `finish` it."""

    def __init__(self, actors: cluster.Actors, n: int, path: File) -> None:
        self._actors, self._n, self._path = actors, n, path
        self._answers: dict[int, Share | Exception] = {}
        self._is_over = threading.Event()

    def finish(self) -> None:
        for at in range(self._n):
            while at not in self._answers:
                if (answer := self._poll(at)) is None:
                    time.sleep(_POLL_SECONDS)
                else:
                    self._answers.setdefault(at, answer)
        self._is_over.set()

    def _poll(self, at: int) -> Share | Exception | None:
        try:
            return self._actors.get(self._actors.send(at, "saved"))  # type: ignore[no-any-return]
        except (ClusterError, Restarted):
            return CheckpointError(f"Cannot save {self._path}: shard {at} has died. Save again.")
        except Exception as error:
            return error

    def shares(self) -> list[Share]:
        self._is_over.wait()
        shares = []
        for at in range(self._n):
            if isinstance(answer := self._answers[at], Exception):
                raise answer
            shares.append(answer)
        return shares


class Shards:
    """The actors, with a register of what they hold. Use it in a transaction of the head's.

    The head is a store with all of the whole store but its steps: the settings, schema, epoch
    ids, generator and metadata.
    """

    def __init__(self, head: Store, n: int, actor_options: object, timeout: object) -> None:
        self.head, self.n, self.register = head, n, Register(n)
        self.origin = Origin(head.gamma, head.stack, head.schema.dtypes, head.tier, n)
        self._rows = [0] * n  # No lane of each has ever used more row numbers.
        self.version = 0  # It rises with every change.
        self.narrowed: set[str] = set()  # See `Store.allow_narrowing`.
        self.losses: list[ShardLost] = []
        self._reported = 0
        self._unanswered: dict[int, tuple[Commit]] = {}
        self._saving: _Saving | None = None
        self.actors = cluster.Actors(Shard, n, actor_options, timeout)

    def start(self, origin: Origin) -> None:
        self._unanswered = {}
        reports = self.ask("start", {at: (origin, at) for at in range(self.n)})
        self.origin = origin
        Sharding(self.head).fit(reports[0].schema)
        self._recount(reports)

    def _recount(self, reports: Mapping[int, Report]) -> None:
        """Makes the register say what the shards do."""
        lines = (line for own in reports.values() for line in own.lines.tolist())
        self.register = Register(self.n, lines)
        self._rows = [max(rows, reports[at].rows_used) for at, rows in enumerate(self._rows)]
        self.version += 1
        epochs = sorted({epoch for own in reports.values() for epoch in own.epochs})
        self.head.replace_all({epoch: [] for epoch in epochs})

    def write(
        self, epoch: int, shipments: Sequence[Shipment], schema: Schema | None = None
    ) -> list[int]:
        """Stores pieces on all shards or on none, under a new schema if they need one.

        Returns which of the shipments it has left out, since they have gone with their runners.
        """
        self._complete()
        self.head.outdated_by(epoch)
        lost, schema = self._stage(epoch, shipments, schema)
        self._commit(epoch, [own for at, own in enumerate(shipments) if at not in lost], schema)
        return sorted(lost)

    def fit(self, schema: Schema) -> None:
        """Gives the head and all shards a wider schema, unless one of them refuses it."""
        self._complete()
        self._commit(0, [], self._stage(0, [], schema)[1])

    def remove_epoch(self, epoch: int) -> None:
        self._complete()
        self._commit(0, [], None, [epoch])

    def _stage(
        self, epoch: int, shipments: Sequence[Shipment], schema: Schema | None
    ) -> tuple[set[int], Schema | None]:
        """Asks until the shards agree on which shipments are lost, and on the schema."""
        lost = set[int]()
        try:
            while True:
                sent: dict[int, list[int]] = {at: [] for at in range(self.n) if schema}
                for number, shipment in enumerate(shipments):
                    for at in () if number in lost else shipment.parcels:
                        sent.setdefault(at, []).append(number)
                parcels = {
                    at: [(shipments[i].source, shipments[i].parcels[at]) for i in own]
                    for at, own in sent.items()
                }
                calls = {at: (epoch, own, schema, self.narrowed) for at, own in parcels.items()}
                staged: dict[int, Staged] = self.ask("stage", calls)
                wider = (own.wider for own in staged.values() if _is_other(own.wider, schema))
                if gone := {sent[at][i] for at, own in staged.items() for i in own.lost}:
                    lost |= gone
                elif proposed := next(wider, None):
                    schema = proposed
                else:
                    return lost, schema
        except Exception:
            self._tell_all("unstage")
            raise

    def _commit(
        self,
        epoch: int,
        shipments: Sequence[Shipment],
        schema: Schema | None,
        removed: Sequence[int] = (),
    ) -> None:
        """Enters a change in the register, and has the shards make it."""
        try:
            commits = self._enter(epoch, shipments, schema, removed)
            self._unanswered = {at: (own,) for at, own in commits.items()}
        except BaseException:  # Such as a Ctrl-C. No shard has changed yet.
            self._recount(self.ask_all("report"))
            raise
        self.head.count_steps(sum(shipment.n_steps for shipment in shipments))
        self._complete()

    def _enter(
        self,
        epoch: int,
        shipments: Sequence[Shipment],
        schema: Schema | None,
        removed: Sequence[int],
    ) -> dict[int, Commit]:
        head, register, dropped = self.head, self.register, list(removed)
        if any(shipment.labels for shipment in shipments):
            dropped = [old.id for old in head.outdated_by(epoch)]
            if dropped or not head.epochs([epoch]):
                head.write(epoch, [])
        for old in removed:
            head.remove_epoch(old)
        if dropped:
            register.remove(lambda line: line[EPOCH] in dropped)
        numbers: dict[int, list[int]] = {at: [] for at in range(self.n) if dropped or schema}
        spare_rows = 1 + stacks.history(head.stack)
        for shipment in shipments:
            for line in register.enter(shipment, epoch, head.new_episode_id(len(shipment.labels))):
                numbers.setdefault(line[SHARD], []).append(line[NUMBER])
                self._rows[line[SHARD]] += line[STEPS] + spare_rows
        for line in register.evict(head.max_replay_steps):
            numbers.setdefault(line[SHARD], [])
            if line[EPOCH] not in register.epochs:
                head.remove_epoch(line[EPOCH])
        return {
            at: Commit(epoch, own, schema, dropped, register.steps[at])
            for at, own in numbers.items()
        }

    def _complete(self) -> None:
        """Has the shards commit. If that is interrupted, the next change or save does it."""
        if not (calls := self._unanswered):
            return
        if schema := next(iter(calls.values()))[0].schema:
            Sharding(self.head).fit(schema)
        try:
            self.ask("commit", calls)
        except Exception as error:
            self._unanswered = {}
            if not isinstance(error, ClusterError | TimedOut):
                self._recount(self.ask_all("report"))
            raise
        self._unanswered = {}

    def leave(self, sources: Iterable[str]) -> None:
        """Truncates the open episodes of sources that will send no more."""
        self.register.leave(sources := list(sources))
        self._complete()
        self._tell_all("leave", sources)

    def _tell_all(self, method: str, *arguments: Any) -> None:
        """Waits for no answer, so it is only for what a shard that has died need not do."""
        with contextlib.suppress(ClusterError):
            for at in range(self.n):
                self.actors.send(at, method, *arguments)

    def save(self, order: Order, wait: bool) -> Callable[[], Sequence[Share]]:
        self._complete()
        shares = list(self.ask_all("save", order, wait).values())
        if wait:
            return lambda: shares
        self._saving = saving = _Saving(self.actors, self.n, order.path)
        threads.start(saving.finish)
        return saving.shares

    def finish_saves(self) -> None:
        """Returns once they have ended, well or not.

        It asks the shards itself: a signal handler may hold locks of Ray's that a thread needs.
        """
        if self._saving:
            self._saving.finish()
        checkpoint.wait(self.head)

    def committed(self, path: File, contents: Manifest) -> None:
        self.origin = self.origin._replace(path=path, contents=contents)

    def ask_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self.ask(method, dict.fromkeys(range(self.n), arguments))

    def ask(self, method: str, calls: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Calls shards side by side. One that has died is brought back, and called again."""
        answers: dict[int, Any] = {}
        for attempt in range(1, cluster.ATTEMPTS + 1):
            waiting = [at for at in calls if at not in answers]
            asked = [self.actors.send(at, method, *calls[at]) for at in waiting]
            self.actors.wait(asked)
            for at, answer in zip(waiting, asked, strict=True):
                try:
                    answers[at] = self.actors.get(answer)
                except (ClusterError, Restarted) as error:
                    if attempt == cluster.ATTEMPTS:
                        raise ClusterError(
                            f"Shard {at} keeps dying. Is it out of memory?"
                        ) from error
                    self.actors.await_restart(at)
                    if method != "start":
                        self._revive(at)
            if len(answers) == len(calls):
                break
        return {at: answers[at] for at in calls}

    def _revive(self, at: int) -> None:
        actors, register = self.actors, self.register
        if actors.call(at, "is_started"):  # It was only out of reach.
            return
        self.finish_saves()  # One that commits deletes files of the one before.
        now = at, self.head.schema, register.lines_on(at), self._rows[at]
        path = self.origin.path
        how = f"is back from {path}" if path else "is empty, as the store has never been saved"
        try:
            held = actors.call(at, "resume", self.origin, *now)
        except CheckpointError as error:
            held = actors.call(at, "resume", self.origin._replace(path=None), *now)
            how = f"is empty, as its last save does not load ({error})"
        kept, epochs = set(held.lines[:, NUMBER].tolist()), set(register.epochs)
        lost = register.remove(lambda line: line[SHARD] == at and line[NUMBER] not in kept)
        register.end_episodes_on(at)
        for epoch in epochs - register.epochs.keys():
            self.head.remove_epoch(epoch)
        steps = sum(line[STEPS] for line in lost)
        self.losses.append(ShardLost(at, steps, n_trajectories(lost), how))
        self._rows[at] = held.rows_used
        self.version += 1

    def report_losses(self) -> None:
        """Call it once a change is complete, since a filter may turn a warning into an error."""
        while self._reported < len(self.losses):
            self._reported += 1
            # With no registry, Python does not hold back one that is worded like an earlier one.
            warnings.warn_explicit(self.losses[self._reported - 1], ShardLost, "rltask", 0)


def _is_other(proposed: Schema | None, agreed: Schema | None) -> bool:
    """Once there is a new schema, one that differs only in its nests' classes is no better."""
    return proposed is not None and (agreed is None or proposed.columns != agreed.columns)
