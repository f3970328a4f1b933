import gc
import os
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore, Trajectory
from rltask.checkpoint import mapped_file, mapping
from rltask.checkpoint.files import paths
from rltask.samplers import Keys, Passes, Prioritized
from tests.checkpoint.test_loading import rewrite
from tests.helpers import assert_same, contents, episode, everything, numbers, task_of, write

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(autouse=True)
def map_small_parts(monkeypatch):
    monkeypatch.setattr(mapping, "MAPPED_FROM", 0)


@pytest.fixture
def path(tmp_path):
    task_of({e: [episode(e, 50)] for e in (1, 2)}).save_to_file(tmp_path / "task.pkl")
    return tmp_path / "task.pkl"


def use(store):
    """Draws in every way, changes the store, and draws again."""
    seen = [contents(store), next(store.slices(9, 3)), next(store.transitions(9, n_step=2))]
    store.annotate(seen[-1].keys, note=np.arange(9))
    store.add(store.trajectories()[-1])
    return *seen, next(store.slices(9, 2, sampler=Prioritized())), contents(store)


CHANGES = ["step", "step", "other", "end", "epoch", "widen", "field", "save", "save", "add"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(CHANGES), max_size=30), st.sampled_from([None, 9]))
def test_a_mapped_store_does_all_that_a_read_one_does(gather, tmp_path_factory, changes, cap):
    path = tmp_path_factory.mktemp("run") / "task.pkl"
    store, epoch, dist_inputs = ReplayStore(max_replay_steps=cap, stack=2, seed=0), 0, None
    writers = [write(store, [np.int8(t) for t in range(3)]) for _ in range(2)]
    for t, change in enumerate([*changes, "add", "save"]):
        epoch, dist_inputs = epoch + (change == "epoch"), t if change == "field" else dist_inputs
        if change == "save":
            store.save(path)
        elif change == "add":
            store.add(Trajectory.from_arrays(np.int8([t, 1, 2]), [0, 1], [1, 2]), epoch)
        elif change == "end":
            writers[0].reset(t)
        else:
            seen = t + 0.5 * (change == "widen")
            writers[change == "other"].step(t, t, seen, dist_inputs=dist_inputs, epoch=epoch)
    assert_same(*(use(ReplayStore.load(path, mmap=mmap)) for mmap in (True, False)))


@pytest.mark.parametrize("name", ["1/task", "2/task", "3/task", "4/plain", "5/task"])
def test_every_format_can_be_mapped(name):
    stores = (ReplayStore.load(DATA / f"format_{name}.pkl", mmap=mmap) for mmap in (True, False))
    assert_same(*(next(store.slices(20, 2, ragged_size=9)) for store in stores))


def mappings(path):
    gc.collect()
    return Path("/proc/self/maps").read_text().count(str(path.parent))


def test_steps_stay_in_their_files_until_they_are_pruned_even_if_those_are_deleted(path):
    store = ReplayStore.load(path, mmap=True)
    before = mappings(path)
    task_of([]).save_to_file(path, overwrite=True)
    assert everything(store).actions.tolist() == [*range(100, 150), *range(200, 250)]
    store.save(path)
    assert numbers(ReplayStore.load(path).trajectories()) == [1, 2]
    store.remove_epoch(1)
    assert 0 < mappings(path) < before
    del store
    assert mappings(path) == 0


def test_drawing_and_annotating_leave_the_files_as_they_are(path):
    write(store := ReplayStore(gamma=0.5), [1, 2, 3], "terminated", extras={"state": 1})
    store.save(path)
    before, store = (
        path.with_name("task_epoch0.pkl").read_bytes(),
        ReplayStore.load(path, mmap=True),
    )
    batch = next(store.slices(1, 2))
    store.annotate(batch.keys, state=[[5, 6]])
    store.save(path.with_name("copy.pkl"))
    assert batch.returns.tolist() == [[1.5, 1]]
    assert path.with_name("task_epoch0.pkl").read_bytes() == before
    assert everything(ReplayStore.load(path.with_name("copy.pkl"))).extras["state"].tolist() == [
        5,
        6,
    ]


def damaged(path, steps=100_000):
    """Saves two epochs of many chunks each, and makes one observation late in the first 777."""
    store = ReplayStore(seed=0)
    for epoch in (1, 2):
        frames = np.full(steps + 1, epoch, np.float32)
        store.add(Trajectory.from_arrays(frames, np.arange(steps), np.ones(steps)), epoch)
    store.save(path, overwrite=True)
    [entry] = pickle.loads(path.read_bytes())["epochs"][0]["parts"]
    with open(path.with_name(entry["file"]), "r+b") as file:
        file.seek(entry["columns"][0][3] + 4 * (steps - 10))
        file.write(np.float32(777).tobytes())
    return ReplayStore.load(path, mmap=True)


READS = {
    "transitions": lambda store, _: list(store.transitions(4096, sampler=Passes())),
    "slices": lambda store, _: next(store.slices(1, 100_000, epochs=[1])),
    "trajectory": lambda store, _: store.trajectories()[0],
    "add": lambda store, _: ReplayStore().add(store.trajectories()),
    "widen": lambda store, _: store.add(Trajectory.from_arrays([0, 1], [0.5], [1])),
    "pickle": lambda store, _: pickle.dumps(store),
    "save": lambda store, path: store.save(path),
    "copy": lambda store, path: store.save(path.with_name("copy.pkl")),
}


@pytest.mark.parametrize("steps", [100_000, 100])
@pytest.mark.parametrize("read", READS)
def test_damage_is_found_when_it_is_first_read_in_any_way(gather, path, read, steps):
    store = damaged(path, steps)
    for _ in range(2):
        with pytest.raises(rltask.Error, match=r"task_epoch1.*pkl is damaged"):
            READS[read](store, path)
    assert not list(path.parent.glob("copy*"))
    assert set(everything(store, epochs=[2]).observations) == {2}
    store.remove_epoch(1)
    store.save(path.with_name("copy.pkl"))


def test_only_the_chunks_that_a_draw_reads_are_checked(gather, path):
    store = damaged(path)

    def drawn(step, **options):
        sampler = Keys([[1 + step, 0]])
        return next(store.transitions(1, sampler=sampler, **options)).observations.max()

    assert drawn(30_000) == drawn(50_000, stack=4) == drawn(50_000, n_step=9) == 1
    with pytest.raises(rltask.Error, match="damaged"):
        drawn(30_000, n_step=69_990)


@pytest.mark.parametrize(
    "change", [{"checksum": "?", "chunks": None}, {"chunks": (0.5, 1, 1, "")}, {"chunks": (1,) * 4}]
)
def test_checksums_that_make_no_sense_are_refused_on_opening(path, change):
    rewrite(path, lambda contents: contents["epochs"][0]["parts"][0].update(change))
    with pytest.raises(rltask.Error, match="damaged"):
        ReplayStore.load(path, mmap=True)


def test_a_part_of_an_earlier_format_is_checked_whole(tmp_path):
    part = shutil.copytree(DATA / "format_3", tmp_path / "old") / "task_epoch3.pkl"
    part.write_bytes(part.read_bytes()[:-1] + b"?")
    store = ReplayStore.load(part.with_name("task.pkl"), mmap=True)
    assert next(store.transitions(9, epochs=[2])).mask.all()
    with pytest.raises(rltask.Error, match="task_epoch3.pkl is damaged"):
        next(store.transitions(9, epochs=[3]))


def test_each_part_takes_one_mapping_and_those_beyond_the_limit_are_read(path, monkeypatch):
    task_of({e: [episode(e, 1 + e)] for e in range(9)}).save_to_file(path, overwrite=True)
    gc.collect()
    monkeypatch.setattr(mapping, "MOST_MAPPED", len(mapped_file.alive) + 12)
    stores = [ReplayStore.load(path, mmap=True) for _ in range(2)]
    assert mappings(path) == 12
    assert_same(*map(contents, stores))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:192] + b"?" + data[193:]]
)
def test_a_short_part_and_a_damaged_table_are_found_at_once(path, damage):
    part = path.with_name("task_epoch1.pkl")
    part.write_bytes(damage(part.read_bytes()))
    with pytest.raises(rltask.Error, match="task_epoch1.pkl is damaged"):
        ReplayStore.load(path, mmap=True)


@pytest.mark.parametrize("name", ["format_4/zstd.pkl", "trax/t2020_cartpole/trajectories.pkl"])
def test_what_cannot_be_mapped_is_refused_with_a_remedy(name):
    with pytest.raises(rltask.Error, match="mmap=True, but.*rltask convert"):
        ReplayStore.load(DATA / name, mmap=True)


def test_a_file_may_be_larger_than_memory(tmp_path):
    size = 4 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with open(tmp_path / "sparse", "wb+") as file:
        os.pwrite(file.fileno(), b"\7", size - 1)
    entry = {"size": size, "chunks": None, "checksum": "0"}
    mapped = mapped_file.MappedFile(paths.resolve(tmp_path / "sparse"), entry, is_random=True)
    assert np.asarray(mapped)[-1] == 7


def test_there_may_be_more_parts_than_open_files(path):
    task_of({e: [episode(e, 1)] for e in range(300)}).save_to_file(path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 50, limits[1]))
    try:
        assert numbers(ReplayStore.load(path, mmap=True).trajectories()) == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
