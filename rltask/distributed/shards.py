"""Calls to all the shards, which go on when one has died."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from rltask.checkpoint import File
from rltask.checkpoint.format.manifest import Manifest
from rltask.checkpoint.saving import Order
from rltask.distributed import cluster
from rltask.distributed.register import ID, SHARD, STEPS, Register
from rltask.distributed.serving import Restarted
from rltask.distributed.shard import Origin, Report, Shard
from rltask.errors import CheckpointError, ClusterError
from rltask.store import Sharding, Store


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


class Shards:
    """The actors, with a register of what they hold. Use it in a transaction of the head's.

    The head is a store with all of the whole store but its steps: the settings, schema, epoch
    ids, generator and metadata.
    """

    def __init__(self, head: Store, n: int, actor_options: object, timeout: object) -> None:
        self.head, self.n, self.register = head, n, Register(n)
        self.origin = Origin(head.gamma, head.stack, head.schema.dtypes, head.tier, n)
        self._has_new_steps = True  # Which have no priority yet.
        self.rows = [0] * n  # At least as many as each has ever been sent.
        self.version = 0  # It rises with every change.
        self.losses: list[ShardLost] = []
        self._reported = 0
        self._unanswered: tuple[Mapping[int, tuple[Any, ...]], int] | None = None  # A write.
        self.actors = cluster.Actors(Shard, n, actor_options, timeout)

    def start(self, origin: Origin) -> None:
        reports = self.ask("start", {at: (origin, at) for at in range(self.n)})
        self.origin = origin
        Sharding(self.head).fit(reports[0].schema)
        self.recount(reports)

    def recount(self, reports: Mapping[int, Report]) -> None:
        """Makes the register say what the shards do."""
        lines = (np.insert(own.lines, SHARD, at, axis=1).tolist() for at, own in reports.items())
        self.register = Register(self.n, (line for own in lines for line in own))
        self._has_new_steps, self.version = True, self.version + 1
        epochs = sorted({epoch for own in reports.values() for epoch in own.epochs})
        self.head.replace_all({epoch: [] for epoch in epochs})

    def write_all(self, calls: Mapping[int, tuple[Any, ...]], sent_from: int = 2**62) -> None:
        """Has the shards write. If that is interrupted, the next write or save completes it."""
        self._complete_write()
        self._has_new_steps, self._unanswered = True, (calls, sent_from)
        self._complete_write()

    def _complete_write(self) -> None:
        if unanswered := self._unanswered:
            try:
                self.ask("write", *unanswered)
            except Exception:
                self._unanswered = None
                raise
            self._unanswered = None

    def catch_up(self) -> None:
        """Gives new steps the highest priority that any shard holds. Call it before any is used."""
        if self._has_new_steps:
            self.ask_all("catch_up", max(self.ask_all("highest").values()))
            self._has_new_steps = False

    def save(self, order: Order) -> list[tuple[Manifest, set[str]]]:
        self._complete_write()
        return list(self.ask("save", {at: (order, at) for at in range(self.n)}).values())

    def committed(self, path: File, contents: Manifest) -> None:
        self.origin = self.origin._replace(path=path, contents=contents)

    def ask_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self.ask(method, dict.fromkeys(range(self.n), arguments))

    def ask(
        self, method: str, calls: Mapping[int, tuple[Any, ...]], sent_from: int = 2**62
    ) -> dict[int, Any]:
        """Calls shards side by side. One that has died is brought back, and called again.

        Trajectories from the ID `sent_from` on are in these calls, and so are not lost.
        """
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
                        self._revive(at, sent_from)
            if len(answers) == len(calls):
                break
        return {at: answers[at] for at in calls}

    def _revive(self, at: int, sent_from: int) -> None:
        actors, register = self.actors, self.register
        if actors.call(at, "is_started"):  # It was only out of reach.
            return
        now = self.head.schema, register.ids_on(at), register.front, self.rows[at]
        path = self.origin.path
        how = f"is back from {path}" if path else "is empty, as the store has never been saved"
        try:
            held = actors.call(at, "resume", self.origin, at, *now).lines[:, 0]
        except CheckpointError as error:
            held = actors.call(at, "resume", self.origin._replace(path=None), at, *now).lines[:, 0]
            how = f"is empty, as its last save does not load ({error})"
        kept, epochs = set(held.tolist()), set(register.epochs)
        lost = register.remove(
            lambda line: line[SHARD] == at and line[ID] < sent_from and line[ID] not in kept
        )
        for epoch in epochs - register.epochs.keys():
            self.head.remove_epoch(epoch)
        self.losses.append(ShardLost(at, sum(line[STEPS] for line in lost), len(lost), how))
        self._has_new_steps, self.version = True, self.version + 1

    def report_losses(self) -> None:
        """Call it once a change is complete, since a filter may turn a warning into an error."""
        while self._reported < len(self.losses):
            self._reported += 1
            # With no registry, Python does not hold back one that is worded like an earlier one.
            warnings.warn_explicit(self.losses[self._reported - 1], ShardLost, "rltask", 0)
