import errno
import fcntl
import itertools
import os
import pickle
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rltask
from rltask import ReplayStore
from rltask.checkpoint import drafting
from rltask.checkpoint.files import local, paths
from rltask.cli import main
from tests.helpers import assert_same, contents, episode, names_in, numbers, task_of, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "task.pkl"


def listing(path):
    files = (file for file in path.parent.iterdir() if file.suffix != ".lock")
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def written_by(task, path):
    before = listing(path)
    task.save_to_file(path)
    return {name for name, seq in listing(path).items() if before.get(name) != seq}


def test_a_save_after_one_new_epoch_of_50_writes_that_epoch_alone(path):
    task = task_of({e: [episode(e, 5)] for e in range(50)}, n_replay_epochs=50)
    task.store.metadata["constant"] = 1
    task.save_to_file(path)
    task.store.add(episode(50, 5), 50)
    assert written_by(task, path) == {"task.pkl", "task_epoch50.pkl"}
    assert "task_epoch0.pkl" not in listing(path)
    task.store.add(episode(51, 5), 50)
    assert written_by(task, path) == {"task.pkl", "task_epoch50.1.pkl"}
    task.init_from_file(path)
    assert written_by(task, path) == {"task.pkl"}
    assert numbers(task.store.trajectories()) == list(range(1, 52))


def test_a_replaced_epoch_never_overwrites_the_file_of_the_last_save(path):
    task = task_of([episode(1, 2)])
    task.save_to_file(path)
    task.trajectories[0] = [episode(2, 2)]
    task.save_to_file(path)
    assert set(listing(path)) == {"task.pkl", "task_epoch0.1.pkl"}


def test_a_loaded_task_saves_whole_to_a_second_path(path):
    task = task_of({e: [episode(e, 2)] for e in range(3)})
    task.save_to_file(path)
    task.init_from_file(path)
    shutil.copy(path, path.with_name("copy.pkl"))  # It names the first path's files.
    task.save_to_file(path.with_name("copy.pkl"))
    assert numbers(ReplayStore.load(path).trajectories()) == [0, 1, 2]
    task_of([]).save_to_file(path)
    assert numbers(ReplayStore.load(path.with_name("copy.pkl")).trajectories()) == [0, 1, 2]


def test_two_histories_from_one_save_do_not_mix(path):
    first, second = task_of([episode(1, 2)]), task_of([])
    first.save_to_file(path)
    second.init_from_file(path)
    for number, task in ((2, first), (3, second), (4, first)):
        task.store.add(episode(number, 2))
        task.save_to_file(path)
        assert_same(contents(ReplayStore.load(path)), contents(task.store))


def test_files_that_are_not_ours_are_left_alone(path):
    path.parent.mkdir()
    others = ["task_epoch0.pkl", "task_epoch9.pkl", "task_metadata.pkl", "task_epoch0.pkl.bak"]
    for name in others:
        path.with_name(name).write_text("mine")
    task = task_of([episode(1, 2)])
    task.save_to_file(path)
    task.remove_epoch(0)
    task.save_to_file(path)
    assert set(listing(path)) == {"task.pkl", *others}
    assert all(path.with_name(name).read_text() == "mine" for name in others)


def scramble(file):
    later = file.stat().st_mtime + 1  # File times can be coarser than a test is long.
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, (later, later))


@pytest.mark.parametrize("harm", [os.remove, scramble])
@pytest.mark.parametrize("name", ["task_epoch0.pkl", "task_metadata.pkl", "task.pkl"])
def test_a_save_mends_a_file_that_was_harmed_since_the_last(path, harm, name):
    task = task_of([episode(1, 2)])
    task.store.metadata["a"] = 1
    task.save_to_file(path)
    harm(path.with_name(name))
    task.save_to_file(path)
    assert numbers(ReplayStore.load(path).trajectories()) == [1]
    assert len(names_in(path.parent)) == 3


def test_any_python_reads_the_files_and_their_columns_can_be_mapped(path):
    task_of({7: [episode(1, 2)]}).save_to_file(path)
    [entry] = pickle.loads(path.read_bytes())["epochs"][0]["parts"]
    data = path.with_name(entry["file"]).read_bytes()
    column = pickle.loads(data)["columns"]["observations"]
    assert data[:2] == path.read_bytes()[:2] == b"\x80\x05"
    assert np.frombuffer(column["data"], column["dtype"]).tolist() == [100, 101, 102]
    field, _, dtype, offset = entry["columns"][0]
    mapped = np.memmap(path.with_name(entry["file"]), dtype, "r", offset, (3,))
    assert (field, offset % 64, mapped.tolist()) == ("observations", 0, [100, 101, 102])


def changed_task(path):
    """Saves, then prunes an epoch, adds to one, adds another and changes the metadata."""
    task = task_of({0: [episode(0, 2)], 1: [episode(1, 2)]}, n_replay_epochs=2)
    task.store.metadata["version"] = "old"
    task.save_to_file(path)
    task.store.add(episode(2, 2), 1)
    task.store.add(episode(3, 2), 2)
    task.store.metadata["version"] = "new"
    keys = next(task.store.transitions(2)).keys
    task.store.update_priorities(keys, 2.0)
    task.store.annotate(keys, note=[1, 1])
    return task


def whole_version(path):
    store = ReplayStore.load(path)
    version = store.metadata["version"]
    assert numbers(store.trajectories()) == {"old": [0, 1], "new": [1, 2, 3]}[version]
    return version


def intercept(patch, before_each):
    """Calls `before_each` ahead of every sync, rename and delete, and some writes of each file."""
    for name in ("fsync", "replace", "unlink"):
        real = getattr(os, name)
        patch.setattr(os, name, lambda *a, real=real, **k: before_each() or real(*a, **k))
    publish = local.LocalFile.publish

    def publish_in_steps(path, chunks, *rest):
        def steps():
            for at, chunk in enumerate(chunks):
                if at % 7 == 0:
                    before_each()
                yield chunk
            before_each()

        publish(path, steps(), *rest)

    patch.setattr(local.LocalFile, "publish", publish_in_steps)


def test_a_kill_at_any_moment_leaves_a_whole_save_and_the_next_clears_up(path, tmp_path):
    task, moments = changed_task(path), []

    def freeze():
        moments.append(shutil.copytree(path.parent, tmp_path / str(len(moments))) / "task.pkl")

    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, freeze)
        task.save_to_file(path)
    versions = [whole_version(moment) for moment in moments]
    assert [version for version, _ in itertools.groupby(versions)] == ["old", "new"]
    for moment in moments:
        (heir := task_of([])).init_from_file(moment)
        heir.trajectories, heir.store.metadata = {}, {}
        heir.save_to_file(moment)
        assert {
            name
            for name in listing(moment)
            if "priorities" not in name and "annotations" not in name
        } == {"task.pkl"}


FILLING = """
import os, subprocess, sys
import numpy as np, rltask
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", sys.argv[1]], check=True)
store, path = rltask.ReplayStore(), sys.argv[1] + "/task.pkl"
try:
    for epoch in range(9):
        before = sorted(os.listdir(sys.argv[1]))
        store.add(rltask.Trajectory.from_arrays(np.ones((3, 12_000)), [0, 0], [1, 1]), epoch)
        store.save(path)
except rltask.Error as error:
    print(error.errno, sorted(os.listdir(sys.argv[1])) == before)
print(rltask.ReplayStore.load(path).epochs)
store.remove_epoch(3)
store.remove_epoch(0)
store.save(path)
print(rltask.ReplayStore.load(path).epochs)
"""


def test_a_full_disk_keeps_the_last_save_and_a_smaller_one_then_fits(tmp_path):
    alone = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("A small disk takes a mount namespace.")
    command = [*alone, sys.executable, "-c", FILLING, tmp_path]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert lines == [f"{errno.ENOSPC} True", "[0, 1, 2]", "[1, 2]"]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize(("compression", "threaded_from"), [(None, 2**30), ("zstd", 0)])
def test_a_failure_at_any_step_leaves_a_whole_save(
    tmp_path, monkeypatch, fault, compression, threaded_from
):
    monkeypatch.setattr(drafting, "THREADED_FROM", threaded_from)
    for failing in itertools.count():
        path, calls = tmp_path / str(failing) / "task.pkl", itertools.count()
        task, raised = changed_task(path), None
        before = listing(path)

        def fail(calls=calls, failing=failing):
            if next(calls) == failing:
                raise fault

        with pytest.MonkeyPatch.context() as patch:
            intercept(patch, fail)
            try:
                task.save_to_file(path, compression=compression)
            except (rltask.Error, KeyboardInterrupt) as error:
                raised = error
        if whole_version(path) == "old":
            assert isinstance(raised, type(fault))
            assert listing(path) == before
        task.save_to_file(path)
        assert whole_version(path) == "new"
        if next(calls) <= failing:
            break
    assert failing > 20


def test_parts_are_synced_before_the_commit_and_the_commit_before_any_delete(path):
    task, log = changed_task(path), []
    with pytest.MonkeyPatch.context() as patch:
        replace, unlink = os.replace, os.unlink
        patch.setattr(os, "fsync", lambda _: log.append("sync"))
        patch.setattr(os, "replace", lambda a, b: log.append(Path(b).name) or replace(a, b))
        patch.setattr(os, "unlink", lambda p: unlink(p) or log.append("delete"))
        task.save_to_file(path)
    parts = "sync task_priorities.pkl sync task_annotations.pkl"
    parts += " sync task_epoch1.1.pkl sync task_epoch2.pkl sync task_metadata.1.pkl"
    assert " ".join(log) == f"{parts} sync sync task.pkl sync delete delete"


def test_a_save_does_not_wait_for_ever_for_another(path, monkeypatch):
    task = changed_task(path)
    monkeypatch.setattr(local, "LOCK_SECONDS", 0.05)
    with paths.resolve(path).locked(), pytest.raises(rltask.Error, match="Another save"):
        task.save_to_file(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "path=''"),
        (None, "path=None"),
        ("nothing://b/t", "fsspec cannot open"),
        (Path("s3://b/t"), "two slashes"),
        (".", "folder"),
        ("file/t", "Cannot"),
    ],
)
def test_a_path_that_cannot_be_saved_to_is_named(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(rltask.Error, match=message):
        task_of([]).save_to_file(name)
    assert os.listdir() == ["file"]


def test_a_snapshot_never_replaces_a_part_of_another_save_nor_is_taken_for_one(path):
    task = task_of([episode(1, 2)])
    task.save_to_file(path)
    with pytest.raises(rltask.Error, match="task_epoch0.pkl is part of another"):
        task.save_to_file(path.with_name("task_epoch0.pkl"))
    task.store.add(episode(2, 2), 1)
    for name in ("task_epoch1.pkl", "task.pkl"):
        task.save_to_file(path.with_name(name))
    for name in ("task_epoch1.pkl", "task.pkl"):
        assert numbers(ReplayStore.load(path.with_name(name)).trajectories()) == [1, 2]


def test_an_endless_episode_is_saved_in_parts_that_go_when_their_steps_have(path):
    store = ReplayStore(max_replay_steps=2500)
    writer = write(store, [0])
    for t in range(9000):
        writer.step(t, 1, t + 1)
        if t % 1000 == 999:
            store.save(path)
    sizes = [file.stat().st_size for file in path.parent.glob("task_epoch*")]
    assert (len(sizes), max(sizes) < 1.1 * 1000 * 24) == (3, True)
    [held] = ReplayStore.load(path).trajectories()
    assert (held.to_np().actions.tolist(), held.truncated) == (list(range(6500, 9000)), True)
    assert_same(held.to_np(), store.trajectories()[0].to_np())


def test_a_part_that_another_history_evicted_is_written_again(path):
    first = ReplayStore(max_replay_steps=4)
    for start in (0, 10):
        write(first, range(start, start + 3), "terminated")
        first.save(path)
    second = ReplayStore.load(path)
    write(first, range(20, 23), "terminated")
    for store in (first, second):
        store.save(path)
        assert_same(contents(ReplayStore.load(path)), contents(store))


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_new_files_have_the_old_manifests_mode_and_so_do_copies(path, mode):
    task = changed_task(path)
    path.chmod(mode)
    new = written_by(task, path)
    for command in ("convert", "recover"):
        assert main([command, str(path), str(path.with_name(f"{command}.pkl"))]) == 0
    files = [*map(path.with_name, new), *path.parent.glob("[cr]*.pkl")]
    assert (len(files), {file.stat().st_mode & 0o777 for file in files}) == (18, {mode})


def test_a_folder_that_cannot_be_synced_is_saved_to(path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync)
    changed_task(path).save_to_file(path)
    assert whole_version(path) == "new"


def test_the_lock_holds_where_it_needs_a_file_open_for_writing_as_on_nfs(path, monkeypatch):
    task, flock = changed_task(path), fcntl.flock

    def as_on_nfs(descriptor, operation):
        if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_RDWR | os.O_WRONLY):
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    monkeypatch.setattr(local, "LOCK_SECONDS", 0.05)
    with paths.resolve(path).locked(), pytest.raises(rltask.Error, match="Another save"):
        task.save_to_file(path)


def test_a_folder_that_is_read_only_loads_also_on_a_second_try(path, monkeypatch):
    changed_task(path)

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "open", refuse)
    with paths.resolve(path).undisturbed():
        assert whole_version(path) == "old"


@pytest.mark.parametrize(("folder", "lock"), [(0o755, 0o600), (0o775, 0o660), (0o777, 0o666)])
def test_whoever_may_write_in_the_folder_may_take_the_lock(tmp_path, folder, lock):
    tmp_path.chmod(folder)
    for _ in range(2):
        ReplayStore().save(tmp_path / "task.pkl", overwrite=True)
    assert (tmp_path / ".task.pkl.lock").stat().st_mode & 0o777 == lock
