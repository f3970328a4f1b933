"""`RLTask.trajectories`: the store seen as a dict of lists, which writes through or raises."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, NoReturn

from rltask.episodes.trajectory import Record, Trajectory, listed
from rltask.errors import MissingEpoch, ReadOnly
from rltask.store import HeldEpoch, Store
from rltask.values import checks


class Translation(NamedTuple):
    """Lets an interface with a trajectory class of its own use these views."""

    shown: Callable[[Trajectory], Any]
    stored: Callable[[Any], Any]  # Takes many.


def _same(value: Any) -> Any:
    return value


_AS_THEY_ARE = Translation(_same, _same)


class EpochList(Sequence[Trajectory]):
    """One epoch's trajectories. Like a list, it keeps them if it outlives its place in the dict."""

    def __init__(self, core: Store, held: HeldEpoch, translation: Translation) -> None:
        self._core, self.held = core, held
        self._shown, self._stored = translation

    def __len__(self) -> int:
        return self.held.n_trajectories

    def __iter__(self) -> Iterator[Trajectory]:
        return map(self._shown, self.held.trajectories())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return list(map(self._shown, self.held.trajectories()[key]))
        return self._shown(self.held.trajectory(key))

    def append(self, trajectory: Trajectory) -> None:
        self.extend([trajectory])

    def extend(self, trajectories: Iterable[Trajectory]) -> None:
        records = self._core.records(self._stored(trajectories))
        with self._core.transaction():
            if not self.held.is_in_store:
                raise ReadOnly(
                    f"This list is no longer epoch {self.held.id} of the task. "
                    f"Assign to task.trajectories[{self.held.id}] instead."
                )
            if records:
                self._core.write(self.held.id, records)

    def __iadd__(self, trajectories: Iterable[Trajectory]) -> "EpochList":
        self.extend(trajectories)
        return self

    def __add__(self, other: Iterable[Trajectory]) -> list[Trajectory]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Trajectory]) -> list[Trajectory]:
        return [*other, *self]

    def copy(self) -> list[Trajectory]:
        return list(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, EpochList) and other.held == self.held:
            return True
        return isinstance(other, Sequence) and len(self) == len(other) == 0

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ReadOnly(
            "An epoch can only be appended to. To change it otherwise, assign a new list: "
            f"task.trajectories[{self.held.id}] = [...]"
        )

    __setitem__ = __delitem__ = insert = pop = remove = clear = sort = reverse = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return f"<epoch {self.held.id}: {len(self)} trajectories>"


class EpochDict(MutableMapping[int, EpochList]):
    """{epoch: its trajectories}, in rising order of epoch."""

    def __init__(self, core: Store, translation: Translation = _AS_THEY_ARE) -> None:
        self._core, self._translation = core, translation

    def __len__(self) -> int:
        return self._core.size().epochs

    def __iter__(self) -> Iterator[int]:
        return iter(self._core.epochs())

    def __getitem__(self, epoch: int) -> EpochList:
        if (held := HeldEpoch.of(self._core, epoch)) is None:
            raise MissingEpoch(f"Epoch {epoch!r} is not held. To start one, assign a list to it.")
        return EpochList(self._core, held, self._translation)

    def __setitem__(self, epoch: int, trajectories: Iterable[Trajectory]) -> None:
        epoch = checks.integer("epoch", epoch, least=0)
        if isinstance(trajectories, EpochList) and trajectories.held == HeldEpoch.of(
            self._core, epoch
        ):
            return  # The second half of `task.trajectories[epoch] += [...]`.
        self._core.write(epoch, self._records(trajectories), replace=True)

    def _records(self, trajectories: Iterable[Trajectory]) -> list[Record]:
        return self._core.records(self._translation.stored(trajectories))

    def __delitem__(self, epoch: int) -> None:
        with self._core.entered():
            self._core.remove_epoch(self[epoch].held.id)

    def setdefault(self, epoch: int, default: Any = ()) -> EpochList:
        """Returns the epoch's own list, never `default`, so that appending to it is kept."""
        records = self._records(default)
        with self._core.transaction():
            if epoch not in self:
                self._core.write(checks.integer("epoch", epoch, least=0), records)
            return self[epoch]

    def replace_all(self, epochs: Mapping[int, Iterable[Trajectory]]) -> None:
        """Replaces every epoch at once, and prunes none of the new ones."""
        given = {
            checks.integer("epoch", epoch, least=0): listed(self._translation.stored(trajectories))
            for epoch, trajectories in epochs.items()
        }
        # In one call, since an episode's pieces may lie in several epochs.
        records = iter(self._core.records([each for own in given.values() for each in own]))
        groups = {epoch: [next(records) for _ in own] for epoch, own in given.items()}
        self._core.replace_all(dict(sorted(groups.items())))

    def copy(self) -> dict[int, EpochList]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))
