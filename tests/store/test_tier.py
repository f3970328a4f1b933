"""What `compression` and `directory` do to memory and disks. test_tier_model.py has the batches."""

import errno
import gc
import itertools
import os
import pickle
import resource
import stat
import tempfile
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import zstandard

import rltask
from rltask import ReplayStore, RLTask, Trajectory
from rltask.checkpoint import mapping
from rltask.errors import DiskError, InvalidArgument, InvalidFile
from rltask.replay import core_of
from rltask.samplers import Passes
from rltask.store import chunks, tier
from tests.helpers import Counter, assert_same, contents
from tests.test_interrupts import ctrl_c, interrupt, trace

WIDTH = 1024


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tier, "HOT_BYTES", 16 << 10)
    monkeypatch.setattr(mapping, "MAPPED_FROM", 0)


def frames(numbers):
    """Each spells out its number."""
    return np.asarray(numbers, np.int32)[..., None].repeat(WIDTH // 4, -1)


def step(writer, times, n=1):
    """Environment i sees 10^5 i + t at time t."""
    for t in times:
        numbers = 10**5 * np.arange(n) + t
        if t == 0:
            writer.reset(frames(numbers))
        writer.step(numbers, np.ones(n), frames(numbers + 1))
    return writer


def filled(steps, n=1, **options):
    step((store := ReplayStore(seed=0, **options)).writer(n), range(steps // n), n)
    return store


def assert_right(store, n_steps):
    [batch] = store.transitions(n_steps, sampler=Passes())
    assert (store.n_steps, len(set(batch.actions))) == (n_steps, n_steps)
    assert (batch.observations == frames(batch.actions)).all()
    assert (batch.next_observations == frames(batch.actions + 1)).all()


def in_memory(store):
    return sum(core_of(store).storage.columns.memory())


def scratch_bytes(folder):
    """Returns how many bytes of nameless files in a folder this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if f"{folder}/#" in line]
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


@pytest.fixture
def unpacked(monkeypatch):
    """Lists the frames that are decompressed."""
    real, seen = chunks.Reading.unpacked, []

    def noting(reading, *arguments):
        seen.extend(reading._frames)
        return real(reading, *arguments)

    monkeypatch.setattr(chunks.Reading, "unpacked", noting)
    return seen


@pytest.mark.parametrize(("n", "steps"), [(1, 2000), (64, 25_600)])
def test_memory_follows_the_compressed_size(n, steps):
    store = filled(steps, n, compression="zstd", max_replay_steps=steps * 3 // 4)
    assert in_memory(store) < store.nbytes / 6


def test_one_large_write_is_compressed_at_once():
    added, rolled = ReplayStore(compression="zstd"), ReplayStore(compression="zstd")
    for n in (3, 2000):  # The first makes the schema, and the second takes the quick way.
        added.add(Trajectory.from_arrays(frames(range(n + 1)), np.arange(n), np.ones(n)))
    (writer := rolled.writer()).reset(frames(0))
    writer.rollout(np.arange(2000), np.ones(2000), frames(range(1, 2001)))
    assert max(in_memory(added), in_memory(rolled)) < rolled.nbytes / 10
    assert_right(rolled, 2000)


def test_noise_stays_as_it_is_beside_a_column_that_shrinks(unpacked):
    noise = np.random.default_rng(0).integers(256, size=(1001, WIDTH), dtype=np.uint8)
    store, seen = ReplayStore(compression="zstd"), {"frame": frames(range(1001)), "noise": noise}
    store.add(Trajectory.from_arrays(seen, np.arange(1000), np.ones(1000)))
    frame_bytes, noise_bytes, *_ = core_of(store).storage.columns.memory()
    assert (frame_bytes < noise.nbytes / 10, noise_bytes) == (True, noise.nbytes)
    batch = next(store.transitions(9, fields=["observations/noise", "actions"]))
    assert (batch.observations["noise"] == noise[batch.actions]).all()
    assert not unpacked


def test_a_draw_unpacks_only_the_ends_of_its_windows(unpacked):
    batch = next(filled(1000, compression="zstd").transitions(3, n_step=200))
    assert (batch.next_observations == frames(batch.actions + batch.steps)).all()
    assert batch.steps.max() == 200
    assert 1 <= len(unpacked) <= 6


def test_rows_may_be_larger_than_a_chunk(tmp_path):
    seen = np.arange(4, dtype=np.uint8).repeat(2**20 + 1).reshape(4, -1)
    (store := ReplayStore(compression="zstd")).add(Trajectory.from_arrays(seen, [0] * 3, [0] * 3))
    store.save(path := tmp_path / "task.pkl")
    for options in ({}, {"mmap": True}, {"compression": False}):
        [own] = ReplayStore.load(path, **options).trajectories()
        assert own.to_np().observations.tobytes() == seen.tobytes()


@pytest.mark.parametrize("mmap", [False, True])
def test_chunks_go_through_a_save_and_a_load_as_they_are(tmp_path, unpacked, mmap):
    store = filled(1200, 3, compression="zstd")
    store.save(path := tmp_path / "task.pkl")
    loaded = ReplayStore.load(path, mmap=mmap)
    loaded.save(tmp_path / "again.pkl")
    assert (loaded.compression, len(unpacked)) == ("zstd", 0)
    assert in_memory(loaded) < store.nbytes / (40 if mmap else 12)
    assert_right(loaded, 1200)
    columns = pickle.loads((tmp_path / "again_epoch0.pkl").read_bytes())["columns"]
    whole = b"".join(map(zstandard.decompress, columns["observations"]["data"]))
    assert whole == frames(10**5 * np.arange(3)[:, None] + np.arange(401)).tobytes()


@pytest.mark.parametrize("saved_as", [None, "zstd"])
@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_any_save_loads_into_any_tier(tmp_path, saved_as, scheme):
    filled(900, 3).save(path := f"{scheme}{tmp_path}/task.pkl", compression=saved_as)
    for compression, directory in ("zstd", None), (None, tmp_path), ("zstd", tmp_path):
        loaded = ReplayStore.load(path, compression=compression, directory=directory)
        assert (loaded.compression, loaded.directory) == (compression, directory and str(directory))
        assert in_memory(loaded) < loaded.nbytes / 10
        assert_right(loaded, 900)


def test_damage_to_a_chunk_is_reported(tmp_path):
    filled(300, compression="zstd").save(path := tmp_path / "task.pkl")
    data = bytearray((part := tmp_path / "task_epoch0.pkl").read_bytes())
    data[data.index(zstandard.FRAME_HEADER) + 20] ^= 1
    part.write_bytes(data)
    for mmap in (False, True):
        with pytest.raises(InvalidFile, match="task_epoch0.pkl is damaged"):
            assert_right(ReplayStore.load(path, mmap=mmap), 300)


def test_a_chunk_of_the_wrong_size_is_not_unpacked():
    column = chunks.Chunks.of(frames([]), [(2, chunks.compress(frames([1, 2, 3])))])
    with pytest.raises(InvalidFile, match="chunk .* is not valid"):
        column[:1]


def test_a_worker_maps_the_chunks_of_a_mapped_save(tmp_path):
    filled(3000, compression="zstd").save(path := tmp_path / "task.pkl")
    loaded = ReplayStore.load(path, mmap=True)
    copy = pickle.loads(ForkingPickler.dumps(loaded))
    assert in_memory(copy) == in_memory(loaded) < in_memory(pickle.loads(pickle.dumps(loaded)))
    assert_right(copy, 3000)


def test_scratch_files_are_private_nameless_and_given_back(tmp_path, monkeypatch):
    real, modes, folder = tempfile.TemporaryFile, set(), tmp_path / "new"

    def noting(**options):
        status = os.fstat((file := real(**options)).fileno())
        modes.add((stat.S_IMODE(status.st_mode), status.st_nlink))
        return file

    monkeypatch.setattr(tempfile, "TemporaryFile", noting)
    descriptors = len(os.listdir("/proc/self/fd"))
    store = filled(6000, 4, directory=folder, max_replay_steps=2000)
    assert (modes, os.listdir(folder)) == ({(0o600, 0)}, [])
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert in_memory(store) < store.nbytes / 8
    assert 0.8 < scratch_bytes(folder) / store.nbytes < 1.2
    assert_right(store, 2000)
    del store
    gc.collect()
    assert scratch_bytes(folder) == 0


def test_a_large_store_has_larger_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tier, "_USUAL_BLOCKS", 4)
    columns = core_of(filled(8000, 8, directory=tmp_path)).storage.columns
    assert len(columns.blocks) < 8000 * WIDTH / columns.tier.block_bytes / 2


@pytest.mark.parametrize("is_added", [False, True])
def test_a_full_disk_refuses_the_write_and_loses_nothing(tmp_path, is_added):
    store, done = ReplayStore(directory=tmp_path), 0
    writer, limits = store.writer(1), resource.getrlimit(resource.RLIMIT_FSIZE)

    def go_on(until):
        nonlocal done
        for t in range(done, until):
            if is_added:
                store.add(Trajectory.from_arrays(frames([t, t + 1]), [t], [1]))
            else:
                step(writer, [t])
            done += 1

    go_on(300)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        for _ in range(2):
            with pytest.raises(DiskError, match=f"directory='{tmp_path}'.*too large") as raised:
                go_on(600)
            assert raised.value.errno == errno.EFBIG
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_right(store, done)
    go_on(600)
    assert_right(store, 600)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_and_its_parent_do_not_see_each_others_changes(tmp_path):
    store = ReplayStore(compression="zstd", directory=tmp_path, max_replay_steps=400)
    writer, (ready, go) = step(store.writer(1), range(400)), os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            os.read(ready, 1)
            assert_right(store, 400)
            step(writer, range(400, 700))
            assert_right(store, 400)
            status = 0
        finally:
            os._exit(status)
    step(writer, range(5000, 5900))
    before = contents(store)
    os.write(go, b"1")
    assert os.waitpid(child, 0)[1] == 0
    assert_same(contents(store), before)
    os.close(ready), os.close(go)


def test_threads_read_and_save_while_another_writes(tmp_path):
    store = ReplayStore(compression="zstd", directory=tmp_path, max_replay_steps=900)
    writer = step(store.writer(3), range(100), 3)
    (thread := threading.Thread(target=step, args=(writer, range(100, 1200), 3))).start()
    for _ in range(4):
        store.save(tmp_path / "task.pkl", wait=False)
        batch = next(store.transitions(32))
        assert (batch.observations == frames(batch.actions)).all()
        for own in (t.to_np() for t in store.trajectories()):
            assert (own.observations[:-1] == frames(own.actions)).all()
    thread.join()
    store.save(tmp_path / "task.pkl")
    assert_right(ReplayStore.load(tmp_path / "task.pkl"), 900)


def test_a_handler_or_an_interrupt_finds_it_whole_while_rows_move(tmp_path):
    """It tries the first bytecode of every call, and every bytecode that stores an attribute."""

    def start():
        store = ReplayStore(compression="zstd")
        return store, step(store.writer(1), range(n))

    store, writer = ReplayStore(compression="zstd"), None
    writer = store.writer(1)
    for n in itertools.count():
        if step(writer, [n]) and core_of(store).storage.columns.blocks[0].is_cold:
            break
    (store, writer), seen, copies = start(), [], set()
    trace(lambda: step(writer, [n]), seen.append)
    store, writer = start()
    trace(lambda: step(writer, [n]), lambda at: at.turn % 40 or copies.add(pickle.dumps(store)))
    for copy in map(pickle.loads, copies):
        assert_right(copy, max(copy.n_steps, n))
    for at in [own for own in seen if not own.is_unguardable][::97]:
        store, writer = start()
        interrupt(lambda writer=writer: step(writer, [n]), at, ctrl_c)
        step(writer, range(store.n_steps, n + 2))
        assert_right(store, n + 2)


def test_a_task_takes_up_the_saved_compression_and_keeps_its_own_directory(tmp_path):
    task = RLTask(Counter(), 2, compression="zstd", directory=tmp_path / "theirs")
    task.save_to_file(path := tmp_path / "task.pkl")
    for directory in (None, str(tmp_path / "ours")):
        (other := RLTask(Counter(), [], directory=directory)).init_from_file(path)
        assert (other.compression, other.directory) == ("zstd", directory)
        assert_same(contents(other.store), contents(task.store))
    assert "compression='zstd', directory=" in repr(other)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"compression": "lz4"}, "must be 'zstd' or None"),
        ({"compression": True}, "must be 'zstd' or None"),
        ({"directory": "s3://bucket/scratch"}, "on a local disk"),
        ({"directory": ""}, "on a local disk"),
        ({"directory": 3}, "on a local disk"),
        ({"directory": __file__}, "no file can be written there"),
    ],
)
def test_bad_options_are_refused(options, words):
    for make in (ReplayStore, lambda **own: rltask.ReplayStore.load("missing.pkl", **own)):
        with pytest.raises(InvalidArgument, match=words):
            make(**options)
