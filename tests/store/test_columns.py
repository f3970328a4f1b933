import numpy as np

from rltask import ReplayStore, Trajectory
from tests.helpers import episode


def allocated(store):
    return sum(c.nbytes for block in store._core.storage.columns.blocks for c in block.columns)


def frames(number, steps):
    observations = np.full((steps + 1, 84, 84), number, np.uint8)
    observations[:, 0, 0] = np.arange(steps + 1)
    return Trajectory.from_arrays(observations, np.zeros(steps, int), np.zeros(steps))


def test_pruning_gives_memory_back():
    store = ReplayStore(n_replay_epochs=20)
    for epoch in range(200):
        store.add(frames(epoch, 30 + epoch % 17), epoch)
        assert epoch < 20 or allocated(store) < 1.15 * store.nbytes
    for epoch in store.epochs:
        store.remove_epoch(epoch)
    assert allocated(store) == 0


def test_a_trajectory_that_spans_many_blocks_is_drawn_whole(gather):
    store = ReplayStore(max_replay_steps=200, seed=0)
    store.add(frames(7, 200))
    assert len(store._core.storage.columns.blocks) > 10
    batch = next(store.slices(4, 150))  # Large enough to release the GIL.
    assert (np.diff(batch.observations[:, :, 0, 0]) == 1).all()
    assert (batch.observations[:, :, 1:] == 7).all()
    assert (batch.last_observations[:, 0, 0] == batch.observations[:, -1, 0, 0] + 1).all()


def test_trajectories_that_were_read_outlive_their_epoch():
    store = ReplayStore(n_replay_epochs=1)
    store.add(episode(1, 3))
    before = store.trajectories()
    for epoch in range(1, 5):
        store.add(episode(2, 9000), epoch)
    assert before[0].to_np().observations.tolist() == [100, 101, 102, 103]


def test_a_pruned_value_does_not_stop_a_column_from_widening():
    store = ReplayStore(n_replay_epochs=1)
    for epoch, action in enumerate([2**60 + 1, 1, 0.5]):
        store.add(Trajectory.from_arrays([0, 0], [action], [0]), epoch)
    assert store.trajectories()[0][0].action == 0.5


def test_a_leaf_of_no_bytes_is_drawn(gather):
    store = ReplayStore()
    store.add(Trajectory.from_arrays(np.zeros((3, 0)), [1, 2], [0, 0]))
    assert next(store.slices(4, 2)).observations.shape == (4, 2, 0)


def test_keys_do_not_wrap_at_32_bits(gather):
    store = ReplayStore()
    store._core.storage.lanes.array[0, 0] = 2**32 - 1
    store.add(episode(0, 2))
    assert next(store.slices(1, 2)).keys.tolist() == [[[2**32 - 1, 0], [0, 1]]]
