"""Saves that do not wait, and saves and loads that meet."""

import errno
import os
import pickle
import subprocess
import sys
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rltask
from rltask import ReplayStore
from rltask.checkpoint.files import paths
from rltask.checkpoint.format import part_reading
from rltask.samplers import Prioritized
from tests.helpers import (
    assert_same,
    contents,
    episode,
    everything,
    names_in,
    numbers,
    task_of,
    write,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "task.pkl"


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_snapshot_has_nothing_of_what_happens_while_it_is_written(gather, path, compression):
    store = ReplayStore(n_replay_epochs=2, seed=0)
    store.add(episode(1, 3, extras={"state": np.ones(3)}), 0)
    writer = write(store, [7.0, 8.0], extras={"state": 1.0}, epoch=1)
    store.metadata["weights"] = weights = np.zeros(2)
    store.update_priorities(keys := everything(store).keys, 2.0)
    then = pickle.loads(pickle.dumps(store))
    with paths.resolve(path).locked():  # So that no byte is written before all this is done.
        future = store.save(path, wait=False, compression=compression)
        store.annotate(keys, state=np.full(4, 5.0), new=np.ones(4))
        store.update_priorities(keys[0], 9.0)
        writer.step(0, 5, 9.0, extras={"state": 2.0}, epoch=1)
        next(store.slices(8, 1))
        store.add(episode(2, 3, extras={"state": np.ones(3)}), 5)
        weights += 1
        assert not future.done()
    assert future.result(60) is None
    seen = [
        (contents(s), s.metadata, next(s.slices(9, 2, sampler=Prioritized())))
        for s in (ReplayStore.load(path), then)
    ]
    assert_same(*seen)


def test_saves_in_the_background_land_in_order_and_write_only_what_is_new(path):
    task = task_of([], n_replay_epochs=3)
    for epoch in range(6):
        task.store.add(episode(epoch, 2), epoch)
        task.save_to_file(path, wait=False)
    task.init_from_file(path)
    assert numbers(task.store.trajectories()) == [3, 4, 5]
    assert sorted(names_in(path.parent))[1:] == [f"task_epoch{e}.pkl" for e in (3, 4, 5)]


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("is_asked", [True, False])
def test_an_error_is_raised_once_and_never_costs_the_next_save(path, caplog, wait, is_asked):
    store = task_of([episode(1, 2)]).store
    with pytest.MonkeyPatch.context() as patch:

        def fail(_):
            raise OSError(errno.EIO, "Input/output error")

        patch.setattr(os, "fsync", fail)
        futures.wait([future := store.save(path, wait=False)], 60)
    assert "Input/output" in caplog.text
    store.add(episode(2, 2))
    with pytest.raises(rltask.Error, match="task.pkl: Input/output"):
        future.result() if is_asked else store.save(path, wait=wait)
    assert is_asked or numbers(ReplayStore.load(path).trajectories()) == [1, 2]
    store.save(path)
    assert numbers(ReplayStore.load(path).trajectories()) == [1, 2]


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"wait": "no"}])
def test_a_bad_option_is_refused_at_once(path, options):
    with pytest.raises(rltask.Error, match=next(iter(options))):
        ReplayStore().save(path, **{"wait": False} | options)


def test_a_program_that_ends_first_finishes_its_save(path):
    code = """
import os, sys, time, rltask
os.fsync = lambda _: time.sleep(0.3)
store = rltask.ReplayStore()
store.add(rltask.Trajectory.from_arrays([1, 2], [0], [1]))
store.save(sys.argv[1], wait=False)
"""
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr.count(b"Finishing a save")) == (0, 1)
    assert ReplayStore.load(path).n_steps == 1


@pytest.mark.parametrize("mmap", [False, True])
def test_a_load_that_a_save_overtakes_gives_the_new_version(path, monkeypatch, mmap):
    store, read = task_of([episode(1, 2)]).store, part_reading.read_columns
    store.save(path)

    def overtaken(*arguments):
        monkeypatch.undo()
        store.remove_epoch(0)
        store.add(episode(2, 2), 0)
        store.save(path)
        read(*arguments)

    monkeypatch.setattr(part_reading, "read_columns", overtaken)
    assert numbers(ReplayStore.load(path, mmap=mmap).trajectories()) == [2]


def keep_saving(path, number, saves):
    store = ReplayStore(n_replay_epochs=3)
    for epoch in range(saves):
        store.add(episode(number, 1 + epoch % 5), epoch)
        store.metadata["holds"] = number, store.epochs
        store.save(path, overwrite=True)


def assert_one_version(path):
    store = ReplayStore.load(path)
    number, epochs = store.metadata["holds"]
    assert (numbers(store.trajectories()), store.epochs) == ([number] * len(epochs), epochs)
    return number, epochs[-1]


def test_two_processes_that_save_to_one_path_never_mix_nor_trouble_a_reader(path):
    keep_saving(path, 0, 1)
    seen = set()
    code = "import sys; from tests.checkpoint.test_background import *; "
    code += "keep_saving(sys.argv[1], int(sys.argv[2]), 60)"
    savers = [subprocess.Popen([sys.executable, "-c", code, path, n], cwd=ROOT) for n in "12"]
    while any(saver.poll() is None for saver in savers):
        seen.add(assert_one_version(path))
    assert ([saver.returncode for saver in savers], len(seen) > 3) == ([0, 0], True)
    keep_saving(path, 0, 3)
    assert len(names_in(path.parent)) == 5


def test_a_save_from_within_the_thread_that_saves_is_refused_and_does_not_hang(path, monkeypatch):
    store = task_of([episode(1, 2)]).store
    monkeypatch.setattr(os, "fsync", lambda _: store.save(path))
    with pytest.raises(rltask.Error, match="signal handler"):
        store.save(path)
    monkeypatch.undo()
    store.save(path)


def test_threads_may_save_one_store_at_once(path):
    store = task_of([episode(1, 2)]).store
    with ThreadPoolExecutor(4) as pool:
        for future in pool.map(lambda i: store.save(path, wait=i % 2), range(12)):
            assert future is None or future.result(60) is None
    assert numbers(ReplayStore.load(path).trajectories()) == [1]


def test_the_crash_drill_loses_no_finished_save():
    command = [sys.executable, ROOT / "tools/crash_drill.py", "--kills", "12"]
    assert subprocess.check_output(command, text=True, timeout=300).startswith("12 kills")
