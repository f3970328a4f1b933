"""Episodes that are played elsewhere and arrive in pieces, which join as a writer's steps do."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rltask.episodes.trajectory import OPEN, TERMINATED, TRUNCATED, Record
from rltask.kernel.layout import (
    LANE_END,
    LANE_ENTRY,
    LANE_ORIGIN,
    LANE_STATE,
    STEP_FIELDS,
    Mode,
    Step,
)
from rltask.store.columns.columns import Columns
from rltask.store.finishing import atomically
from rltask.store.store import Store
from rltask.store.writing import adding
from rltask.store.writing.stepping import Episodes
from rltask.values.fields import MARKS, steps_between


class Piece(NamedTuple):
    """Consecutive steps of an episode. A `source` tells its episodes apart by `record.episode_id`.

    Without a source it is a trajectory as it stands, which nothing joins.
    """

    record: Record
    source: str | None = None
    follows_cut: bool = False  # Whether it begins another trajectory of its episode.

    @property
    def is_whole(self) -> bool:
        return self.source is None or (self.record.ending != OPEN and not self.record.first_step)


def pieces_of(record: Record, cut_after: int | None) -> Iterator[Piece]:
    """Yields a writer's trajectory as pieces, each with one kind of step as a rollout has.

    `cut_after` is the most steps that its writer puts in a trajectory.
    """
    held, first = record.fields, record.first_step
    marks = [held[mark].columns[0] for mark in MARKS.values() if mark in held]
    changes = {at + 1 for mark in marks for at in np.flatnonzero(np.diff(mark)).tolist()}
    for start, stop in itertools.pairwise(sorted({0, *changes, record.steps})):
        ending = record.ending if stop == record.steps else OPEN
        own = steps_between(held, start, stop), stop - start, ending, record.gamma, first + start
        follows_cut = cut_after is not None and (first + start) % cut_after == 0
        yield Piece(Record(*own, record.episode_id), "", follows_cut)


class Joiner:
    """Writes pieces to a store, with a writer for each episode that is open. Hold the lock.

    A piece joins only the very step that it follows. After a gap it begins an episode of its own.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._open: dict[str | None, dict[int | None, Episodes]] = {}

    def admitting(self, pieces: Sequence[Piece]) -> Columns:
        """Returns the store's columns, or wider ones that take these too. Or it refuses them."""
        storage, given = self.store.storage, [piece.record.fields for piece in pieces]
        return storage.columns.admitting(given, storage.ranges, storage.narrowed)[0]

    def prepare(
        self, epoch: int, pieces: Iterable[Piece], ids: Iterable[int] | None = None
    ) -> adding.Addition:
        """Returns the change that adds whole pieces."""
        records = [r if source is None else r._replace(episode_id=None) for r, source, _ in pieces]
        store, dropped = self.store, self.store.outdated_by(epoch)
        return adding.prepare(store.kernel, store.storage, {epoch: records}, dropped, ids)

    def write(self, epoch: int, pieces: Sequence[Piece], ids: Sequence[int] = ()) -> None:
        """Writes them in order. What the schema refuses changes nothing, and Ctrl-C completes it.

        `ids` are a shard's: a rising number for each piece, which any trajectory it begins takes.
        """
        storage, actions = self.store.storage, []
        storage.columns, clock = self.admitting(pieces), storage.insertions.clock
        numbered = zip(pieces, ids or itertools.repeat(0), strict=False)
        for is_whole, run in itertools.groupby(numbered, lambda pair: pair[0].is_whole):
            for group in [list(run)] if is_whole else ([pair] for pair in run):
                actions.append(functools.partial(self._write_at, clock, epoch, group))
                clock += sum(max(piece.record.steps, 1) for piece, _ in group)
        atomically(*actions)

    def _write_at(self, clock: int, epoch: int, group: list[tuple[Piece, int]]) -> None:
        """Writes whole pieces, or one that is not, unless the store's clock shows that it has."""
        pieces, ids = zip(*group, strict=True)
        if self.store.storage.insertions.clock != clock:
            return
        if pieces[0].is_whole:
            self.store.apply(self.prepare(epoch, pieces, ids), self.store.outdated_by(epoch))
        else:
            self.extend(epoch, pieces[0], ids[0])

    def extend(self, epoch: int, piece: Piece, new_id: int) -> int:
        """Writes a piece as a rollout. Returns the ID of the trajectory that it is then in."""
        storage, record, n = self.store.storage, piece.record, piece.record.steps
        seen = record.fields["observations"]
        held = record.fields | {"observations": seen.rows(1, n + 1)}
        lacking = [name for name, m in MARKS.items() if m in held and not held[m].columns[0][0]]
        values = {
            name: held[name].as_nest()
            for name in STEP_FIELDS
            if name in held and name not in lacking
        }

        own = self._open.setdefault(piece.source, {})
        episodes = own.get(record.episode_id) or Episodes(self.store, None)
        own[record.episode_id] = episodes
        if _next_step(self.store, episodes) != record.first_step:
            episodes.reset(seen.row(0).as_nest(), None)
            storage.lanes.array[episodes.progress.own.lanes, LANE_ORIGIN] -= record.first_step
        if piece.follows_cut:
            episodes.cut(np.ones(1, bool))
        is_last, storage.next_id = np.arange(n) == n - 1, new_id or storage.next_id
        step = Step(
            **values,
            reward=held["rewards"].columns[0],
            terminated=is_last & (record.ending == TERMINATED),
            truncated=is_last & (record.ending == TRUNCATED),
            times=n,
        )
        episodes.write(Mode.STEP, step, epoch)
        if record.ending != OPEN:
            del own[record.episode_id]
        return int(storage.lanes.array.item(episodes.progress.own.lanes.item(), LANE_ENTRY))

    def leave(self, sources: Iterable[str]) -> None:
        """Truncates the open episodes of sources that will send no more."""
        for source in sources:
            for episodes in self._open.get(source, {}).values():
                episodes.truncate()
            self._open.pop(source, None)


def _next_step(store: Store, episodes: Episodes) -> int | None:
    """Returns the number of the step that a writer's episode is at, if it has one in this store."""
    if episodes.progress.lanes is not (lanes := store.storage.lanes):
        return None
    line = lanes.array[episodes.progress.own.lanes.item()].tolist()
    return int(line[LANE_END] - 1 - line[LANE_ORIGIN]) if line[LANE_STATE] else None
