"""One epoch of a store, for as long as someone refers to it."""

from collections.abc import Sequence

from rltask.episodes.trajectory import Trajectory
from rltask.store.store import Store
from rltask.store.tables.epochs import Epoch


class HeldEpoch:
    """A view of one epoch. Once that is removed or replaced, it reads what was held last."""

    def __init__(self, store: Store, epoch: Epoch) -> None:
        self.id, self._store, self._storage, self._epoch = epoch.id, store, store.storage, epoch

    @classmethod
    def of(cls, store: Store, epoch_id: int) -> "HeldEpoch | None":
        with store.lock:
            epoch = store.storage.epochs.get(epoch_id)
            return None if epoch is None else cls(store, epoch)

    @property
    def is_in_store(self) -> bool:
        return self._store.storage.epochs.get(self.id) is self._epoch

    @property
    def n_trajectories(self) -> int:
        return self._epoch.n_trajectories

    def trajectories(self) -> Sequence[Trajectory]:
        with self._store.lock:
            remains = self._epoch.remains
            return self._storage.trajectories([self._epoch]) if remains is None else remains

    def trajectory(self, index: int) -> Trajectory:
        """Returns `trajectories()[index]`, without copying the table."""
        with self._store.lock:
            if self._epoch.remains is not None:
                return self._epoch.remains[index]
            return self._storage.view(self._storage.entries_of(self._epoch))[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeldEpoch) and vars(other) == vars(self)
