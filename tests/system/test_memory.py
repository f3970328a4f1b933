import sys

import numpy as np
import pytest

import rltask
from rltask import ReplayStore
from rltask.system import memory
from tests.helpers import everything

SIZE = 1 << 16


def page_of(array):
    return array.ctypes.data // 4096


@pytest.mark.skipif(sys.platform == "win32", reason="There NumPy allocates.")
def test_steps_that_find_no_memory_are_told_the_remedy():
    with pytest.raises(MemoryError, match="lower max_replay_steps"):
        memory.Recycler().zeros(2**62)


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
    monkeypatch.setattr(memory, "_mapped", lambda *given: mapped.append(given) or real(*given))
    for number in range(400):
        rows = np.full((51, 256), number, np.float32)
        store.add(rltask.Trajectory.from_arrays(rows, np.full(50, number), np.ones(50)))
        if number == 99:
            kept, before = store.trajectories()[20], len(mapped)
    assert np.unique(kept.to_np().observations).tolist() == [80]
    batch = everything(store)
    assert (batch.observations == np.repeat(np.arange(360, 400), 50)[:, None]).all()
    assert len(mapped) - before < 40  # Of the 150 blocks that it has filled since.


V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_",
    2**63 - 4096,
)
V2 = "sys/fs/cgroup", "memory.max", "memory.current", "", "max"


@pytest.mark.parametrize(("line", "kind"), [("4:memory:/job/step", V1), ("0::/job/step", V2)])
@pytest.mark.parametrize("limited", ["", "job", "job/step"])
def test_a_cgroup_leaves_its_limit_less_what_is_in_use_and_no_cache(tmp_path, line, kind, limited):
    mount, limit, used, prefix, none = kind
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"9:name=systemd:/\n{line}\n")
    for group in ["", "job", "job/step"] if limited else [""]:  # A container sees only its own.
        (folder := tmp_path / mount / group).mkdir(parents=True)
        (folder / limit).write_text(f"{1000 if group == limited else none}\n")
        (folder / used).write_text("900\n")
        stats = f"anon 600\n{prefix}inactive_file 200\n{prefix}active_file 50\nshmem 50\n"
        (folder / "memory.stat").write_text(stats)
    assert memory._below_cgroups(f"{tmp_path}/") == 350


@pytest.mark.parametrize("n_parts", range(5))
@pytest.mark.parametrize("pages", [3, 5])
def test_a_block_is_all_zeros_however_much_of_it_was_prepared(n_parts, pages):
    recycler = memory.Recycler()
    recycler.room = 1
    first = recycler.zeros(3 * memory.HUGE_PAGE)
    first[:], page = 7, page_of(first)
    del first
    assert [recycler.prepare() for _ in range(n_parts)] == [True, True, False, False][:n_parts]
    assert recycler.spare_bytes == 3 * memory.HUGE_PAGE
    second = recycler.zeros(pages * memory.HUGE_PAGE)
    assert (second.any(), recycler.spare_bytes) == (False, 0)
    assert pages > 3 or page_of(second) == page


def test_a_vector_under_a_cap_finds_its_next_block_prepared(monkeypatch):
    store, n = ReplayStore(max_replay_steps=40_000), 16  # Its blocks have two huge pages.
    seen, writer, cleared = np.zeros((n, 540), np.float32), store.writer(n), []
    real = (recycler := store._core.storage.recycler).zeros
    monkeypatch.setattr(
        recycler, "zeros", lambda size: cleared.append(recycler._next) or real(size)
    )
    writer.reset(seen)
    for t in range(1, 3000):
        writer.step(np.zeros(n, np.int32), np.ones(n), seen + t)
    assert [own and own[1] for own in cleared[-8:]] == [2 * memory.HUGE_PAGE] * 8
    batch = next(store.transitions(500))
    assert (batch.next_observations == batch.observations + 1).all()
