"""Saves of many epochs, most of which lie in packs, and of many small parts."""

import itertools
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rltask import ReplayStore, Stack
from rltask.checkpoint.files import paths
from rltask.checkpoint.format import listing, tables
from rltask.cli import main
from tests.checkpoint.test_saving import written_by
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


@pytest.fixture(autouse=True)
def early_merges(monkeypatch):
    monkeypatch.setattr(listing, "LOOSE_EPOCHS", 2)
    monkeypatch.setattr(listing, "MERGED_AT_ONCE", 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "task.pkl"


def task_with(n_epochs, **options):
    return task_of({e: [episode(e, 2)] for e in range(n_epochs)}, **options)


def assert_saved(store, path):
    assert_same(contents(ReplayStore.load(path)), contents(store))
    saved = pickle.loads(path.read_bytes())
    epochs = listing.epochs_of(paths.resolve(path), saved | {"catalogs": []})
    entries = [*saved["packs"], *(entry for epoch in epochs for entry in epoch["parts"])]
    assert names_in(path.parent) == {path.name, *(entry["file"] for entry in entries)}


def emptied(file):
    file.write_bytes(b"")


CHANGES = st.tuples(
    st.sampled_from(["add", "add", "step", "remove", "empty", "save", "save", "elsewhere", "load"]),
    st.integers(0, 13),
)


@settings(max_examples=70)
@given(st.lists(CHANGES, max_size=25), st.sampled_from([None, 22]), st.sampled_from([1, 3]))
def test_every_save_holds_what_the_store_does_and_no_more(tmp_path_factory, changes, cap, stack):
    task, writer = task_with(10, max_replay_steps=cap, num_stacked_frames=stack), None
    path, other = (tmp_path_factory.mktemp("run") / "task.pkl" for _ in range(2))
    for change, epoch in [("save", 0), *changes, ("save", 0)]:
        if change == "add":
            task.store.add(episode(epoch, 3), epoch)
        elif change == "step":
            writer = writer or write(task.store, [0.0])
            writer.step(0, 1, 1.0, epoch=epoch)
        elif change == "remove":
            task.remove_epoch(epoch)
        elif change == "empty":
            task.trajectories[epoch] = []
        elif change == "load":
            writer = task.init_from_file(path)
        else:
            task.save_to_file(target := path if change == "save" else other)
            assert_saved(pickle.loads(pickle.dumps(task.store)), target)


def test_a_save_writes_no_more_files_in_a_larger_store(tmp_path):
    counts = []
    for n in (20, 200):
        task, path = task_with(n), tmp_path / str(n) / "task.pkl"
        task.save_to_file(path)
        task.store.add(episode(n, 2), n)
        task.remove_epoch(0)
        counts.append(len(written_by(task, path)))
        assert_saved(task.store, path)
    assert counts[0] == counts[1]


def overwritten_in_secret(file):
    """Leaves its size and its time as they were, as `cp -p` or `rsync -t` may."""
    status = file.stat()
    file.write_bytes(bytes(status.st_size))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["task_epoch11.pkl", "task_epoch0to10.pkl"])
@pytest.mark.parametrize("damage", [Path.unlink, emptied, overwritten_in_secret])
def test_a_lost_or_damaged_file_is_written_again(path, name, damage):
    task = task_with(13)
    task.save_to_file(path)
    time.sleep(0.02)  # A file's time may be no finer than the kernel's tick.
    damage(path.with_name(name))
    task.save_to_file(path)
    assert_saved(task.store, path)
    assert not path.with_name(name).exists()


def test_a_save_of_1300_parts_that_returns_can_be_loaded(path, monkeypatch):
    monkeypatch.setattr(listing, "LOOSE_EPOCHS", 1300)
    task = task_with(1300)
    task.save_to_file(path)
    for epoch in (70, 640, 1200):
        emptied(path.with_name(f"task_epoch{epoch}.pkl"))
    task.save_to_file(path)
    assert numbers(ReplayStore.load(path).trajectories()) == list(range(1300))


def test_a_file_that_was_only_touched_is_not_written_again(path):
    task = task_with(13)
    task.save_to_file(path)
    for file in path.parent.glob("task_*"):
        file.chmod(0o600)
    assert written_by(task, path) == {"task.pkl"}


def test_a_store_notices_that_another_has_saved_to_its_path(path):
    first, second = task_with(12), task_with(9)
    for task in (first, second, first):
        task.save_to_file(path)
        assert_saved(task.store, path)


def test_what_a_queue_has_delivered_does_not_come_back(path):
    store = ReplayStore()
    for epoch in [5, 5, *range(12)]:
        store.add(episode(epoch, 2), epoch)
    store.save(path)
    next(store.queue(1, 2, max_steps=99))
    store.save(path)
    assert_saved(store, path)


def test_a_save_that_fails_at_any_rename_leaves_the_last_and_the_next_is_whole(path, monkeypatch):
    for failing in itertools.count():
        shutil.rmtree(path.parent)
        task, calls, replace = task_with(12), itertools.count(), os.replace
        task.save_to_file(path)
        for epoch in (4, 12, 13):
            task.store.add(episode(99, 1), epoch)
        with monkeypatch.context() as patch:
            patch.setattr(
                os,
                "replace",
                lambda *a, n=failing, calls=calls, replace=replace: (
                    replace(*a) if next(calls) != n else os.rmdir(path)
                ),
            )
            try:
                task.save_to_file(path)
                break
            except OSError:
                assert numbers(ReplayStore.load(path).trajectories()) == list(range(12))
        task.save_to_file(path)
        assert_saved(task.store, path)
    assert failing >= 4


@pytest.mark.parametrize("cap", [None, 120])
@pytest.mark.parametrize("period", [1, 7, 999])
def test_a_long_run_of_saves_keeps_few_files_and_few_amendments(path, cap, period):
    store = ReplayStore(max_replay_steps=cap, stack=2)
    (writer := store.writer(3)).reset(np.zeros(3))
    for t in range(60):
        seen, ends = np.arange(3.0) + 10 * t, np.array([False, t % 11 == 0, t % 2 == 0])
        writer.step(seen, seen, seen, terminated=ends, reset_observation=-seen, epoch=t // period)
        store.save(path)
        assert len(names_in(path.parent)) < 22
    assert len(
        pickle.loads(path.read_bytes())["amendments"]
    ) <= 60 * tables.AMENDMENT.itemsize * bool(cap)
    copy = pickle.loads(pickle.dumps(store))
    assert_saved(copy, path)
    for options in ({}, {"mmap": True}, {"compression": "zstd", "directory": path.parent}):
        both = copy, ReplayStore.load(path, **options)
        assert_same(*(everything(each, stack=Stack(50)) for each in both))


@pytest.mark.parametrize("shrink", [1, 0.99, 0.5])
def test_merging_writes_a_byte_few_times_and_leaves_few_files(shrink):
    generator, sizes, new, written = np.random.default_rng(0), [], 0, 0
    for size in generator.lognormal(7, 1, 5000).tolist():
        start = listing.due(sizes)
        sizes[start:] = [size + shrink * sum(sizes[start:])]
        new, written = new + size, written + sizes[-1]
        assert len(sizes) < 40
    assert written < 8 * new


def test_a_pack_goes_once_most_of_its_epochs_have_left(path):
    task = task_with(14)
    for gone, packs in ((0, ["0to11"]), (9, ["0to11"]), (10, ["10to11"]), (12, [])):
        for epoch in range(gone):
            task.remove_epoch(epoch)
        task.save_to_file(path)
        assert_saved(task.store, path)
        assert [f.stem[10:] for f in path.parent.glob("*to*")] == packs


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("task.pkl", [0, 1, 2, 77, 4, 5, 6, 7]),
        ("task_epoch0to5.pkl", [77, 6, 7]),
        ("task_epoch3.pkl", [0, 1, 2, 4, 5, 6, 7]),
    ],
)
def test_packs_are_recovered_without_the_epochs_that_have_left_them(path, name, kept):
    task = task_with(8)
    task.save_to_file(path)
    task.trajectories[3] = [episode(77, 2)]
    task.save_to_file(path)
    emptied(path.with_name(name))
    assert main(["recover", str(path), str(new := path.with_name("new.pkl"))]) == 0
    assert numbers(ReplayStore.load(new).trajectories()) == kept


def test_a_damaged_catalog_of_an_older_save_is_named(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "data/format_3", tmp_path / "old")
    emptied(folder / "task_catalog2.pkl")
    assert main(["recover", str(folder), str(tmp_path / "new.pkl")]) == 0
    assert "task_catalog2.pkl is damaged" in capsys.readouterr().out
    assert ReplayStore.load(tmp_path / "new.pkl").epochs == [0, 1, 4]


def test_a_task_saved_in_format_3_still_opens():
    task = task_of([])
    task.init_from_file(Path(__file__).parents[1] / "data/format_3/task.pkl")
    assert numbers(task.store.trajectories()) == task.store.epochs == list(range(5))
    assert (task.max_steps, task.time_limit, task.store.n_steps) == (2, 5, 10)
