import numpy as np

import rltask
from rltask import ReplayStore
from rltask.system import memory
from tests.helpers import everything

SIZE = 1 << 16


def page_of(array):
    return array.ctypes.data // 4096


def test_bytes_are_given_again_as_zeros_once_their_last_view_is_gone():
    recycler = memory.Recycler()
    recycler.room = 2 * SIZE
    first = recycler.zeros(SIZE)
    first[:], page, view = 7, page_of(first), memoryview(first[5:])
    del first
    second = recycler.zeros(SIZE)
    assert (page_of(second) != page, view[0]) == (True, 7)
    del view
    third = recycler.zeros(SIZE)
    assert (page_of(third), third.ctypes.data % 64, len(third), third.any()) == (
        page,
        0,
        SIZE,
        False,
    )


def test_no_more_waits_than_there_is_room_for():
    recycler = memory.Recycler()
    recycler.room = 3 * SIZE
    given = [recycler.zeros(SIZE) for _ in range(9)]
    given.clear()
    assert len(recycler.spare_blocks) == 3


def test_what_was_read_outlives_many_turnovers_of_reused_blocks(gather, monkeypatch):
    store, mapped, real = ReplayStore(max_replay_steps=2000), [], memory._mapped
    monkeypatch.setattr(memory, "_mapped", lambda size: mapped.append(size) or real(size))
    for number in range(400):
        rows = np.full((51, 256), number, np.float32)
        store.add(rltask.Trajectory.from_arrays(rows, np.full(50, number), np.ones(50)))
        if number == 99:
            kept, before = store.trajectories()[20], len(mapped)
    assert np.unique(kept.to_np().observations).tolist() == [80]
    batch = everything(store)
    assert (batch.observations == np.repeat(np.arange(360, 400), 50)[:, None]).all()
    assert len(mapped) - before < 40  # Of the 150 blocks that it has filled since.
