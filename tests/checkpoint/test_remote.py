"""Saves at a URL. `tests/real_s3` runs these again on a real server."""

import contextlib
import csv
import itertools
import sys
import uuid

import fsspec
import pytest

import rltask
from rltask import ReplayStore, RLTask
from rltask.checkpoint import listing, part_reading, paths, remote
from rltask.cli import main
from tests.checkpoint.test_saving import changed_task, whole_version
from tests.checkpoint.test_trax import DATA
from tests.helpers import QUICK, assert_same, contents, episode, numbers, task_of


@pytest.fixture
def folder():
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def url(folder):
    return f"{folder}/task.pkl"


def names(url):
    return paths.resolve(url).names()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_save_writes_what_is_new_deletes_what_is_old_and_loads(url, monkeypatch, compression):
    monkeypatch.setattr(listing, "CATALOG_EPOCHS", 2)
    task, loaded = task_of({e: [episode(e, 2)] for e in range(7)}), task_of([])
    task.save_to_file(url, compression=compression, wait=False).result(60)
    loaded.init_from_file(url)
    assert_same(next(loaded.store.slices(9, 2)), next(task.store.slices(9, 2)))
    for each in (task, loaded):
        each.save_to_file(url, compression=compression)
        before = {name for name in names(url) if "catalog" not in name}
        each.store.add(episode(7, 2), 7)
        each.remove_epoch(0)
        each.save_to_file(url, compression=compression)
        changed = before ^ {name for name in names(url) if "catalog" not in name}
        assert sorted(name.split(".")[0] for name in changed) == ["task_epoch0", "task_epoch7"]
        assert_same(contents(ReplayStore.load(url)), contents(each.store))


@pytest.mark.parametrize("is_done_anyway", [False, True])
def test_a_failure_of_any_request_leaves_a_whole_save(folder, monkeypatch, is_done_anyway):
    monkeypatch.setattr(remote, "COMMIT_SECONDS", 0.2)
    call, versions = remote.RemoteFile._call, set()
    for failing in itertools.count():
        url, calls = f"{folder}/{failing}/task.pkl", itertools.count()
        task, has_raised = changed_task(url), True

        def fail(*arguments, calls=calls, failing=failing, **options):
            if next(calls) != failing:
                return call(*arguments, **options)
            if is_done_anyway and arguments[1] != "open":
                call(*arguments, **options)
            raise ConnectionResetError

        with monkeypatch.context() as patch, contextlib.suppress(rltask.Error):
            patch.setattr(remote.RemoteFile, "_call", fail)
            has_raised = task.save_to_file(url)
        versions.add((whole_version(url), bool(has_raised)))
        task.save_to_file(url)
        assert whole_version(url) == "new"
        if next(calls) <= failing:
            break
    assert (
        {("old", True), ("new", False)}
        <= versions
        <= {("old", True), ("new", False), ("new", True)}
    )


def test_of_two_saves_at_once_the_second_to_finish_is_refused(url, monkeypatch):
    task, other = changed_task(url), ReplayStore.load(url)
    commit = remote.RemoteFile.commit

    def overtaken(*arguments):
        monkeypatch.undo()
        other.save(url)  # It has nothing new, and deletes the other's parts.
        commit(*arguments)

    monkeypatch.setattr(remote.RemoteFile, "commit", overtaken)
    with pytest.raises(rltask.Error, match="Another process saved"):
        task.save_to_file(url)
    assert whole_version(url) == "old"
    task.save_to_file(url)
    assert (whole_version(url), len(names(url))) == ("new", 7)


def test_a_load_that_saves_keep_overtaking_has_them_put_off_their_deletions(url, monkeypatch):
    store, read, count = (
        task_of([episode(0, 2)]).store,
        part_reading.read_columns,
        itertools.count(1),
    )
    store.save(url)

    def overtaken(*arguments):
        store.remove_epoch(0)
        store.add(episode(next(count), 2), 0)
        store.save(url)
        read(*arguments)

    monkeypatch.setattr(part_reading, "read_columns", overtaken)
    assert numbers(ReplayStore.load(url).trajectories()) == [1]
    store.save(url)
    assert len(names(url)) == 2


def test_the_commands_take_urls(folder, url, tmp_path, capsys):
    arguments = ["train", "cartpole_awr", *QUICK, "--output-dir", folder, "--tensorboard"]
    assert main(arguments) == main([*arguments, "--gin=train.n_epochs=2"]) == 0
    with fsspec.open(f"{folder}/metrics.csv", "r") as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["1", "2"]
    [*_, log] = sorted(name for name in names(url) if "tfevents" in name)
    with fsspec.open(f"{folder}/{log}") as file:
        assert file.read().count(b"actor_loss") == 2
    assert main(["inspect", folder]) == main(["verify", folder]) == 0
    [part] = (name for name in names(url) if "epoch1" in name)
    paths.resolve(url).beside(part).publish([b"damaged"])
    assert (main(["verify", url]), main(["recover", url, str(tmp_path)])) == (1, 0)
    assert ReplayStore.load(tmp_path / "task.pkl").epochs == [0, 2]
    assert "Resuming" in capsys.readouterr().err


def test_what_trax_saved_in_a_bucket_opens(folder):
    for file in (DATA / "t141_cartpole").glob("*.pkl"):
        paths.inside(folder, file.name).publish([file.read_bytes()])
    expected = ReplayStore.load(DATA / "t141_cartpole/trajectories.pkl").n_steps
    assert RLTask("CartPole-v1", folder).store.n_steps == expected


def test_what_cannot_be_done_at_a_url_is_said(url, monkeypatch):
    with pytest.raises(FileNotFoundError, match="task.pkl is missing"):
        ReplayStore.load(url)
    task_of([episode(1, 2)]).save_to_file(url)
    with pytest.raises(rltask.Error, match="mmap=True.*local disk"):
        ReplayStore.load(url, mmap=True)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match="extra 'cloud'"):
        ReplayStore.load(url)
