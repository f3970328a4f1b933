"""Saves at a URL. `tests/real_s3` runs these again on a real server."""

import contextlib
import csv
import itertools
import sys
import traceback
import uuid

import fsspec
import pytest

import rltask
from rltask import ReplayStore, RLTask
from rltask.checkpoint.files import paths, remote
from rltask.checkpoint.format import part_reading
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


def assert_late_commit_is_refused(url, condition, monkeypatch):
    """Returns the refused task. `condition` is the option that makes a server's put conditional."""
    monkeypatch.setattr(remote, "COMMIT_SECONDS", 0.2)
    task, other, call = changed_task(url), ReplayStore.load(url), remote.RemoteFile._call

    def stall(*arguments, **options):
        if condition in options:
            monkeypatch.setattr(remote.RemoteFile, "_call", call)
            other.save(url)
        return call(*arguments, **options)

    monkeypatch.setattr(remote.RemoteFile, "_call", stall)
    with pytest.raises(rltask.Error, match="Another process saved"):
        task.save_to_file(url)
    assert whole_version(url) == "old"
    return task


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_save_writes_what_is_new_deletes_what_is_old_and_loads(url, monkeypatch, compression):
    task, loaded = task_of({e: [episode(e, 2)] for e in range(7)}), task_of([])
    task.save_to_file(url, compression=compression, wait=False).result(60)
    loaded.init_from_file(url)
    assert_same(next(loaded.store.slices(9, 2)), next(task.store.slices(9, 2)))
    for each in (task, loaded):
        each.save_to_file(url, compression=compression)
        before = set(names(url))
        each.store.add(episode(7, 2), 7)
        each.remove_epoch(0)
        each.save_to_file(url, compression=compression)
        changed = before ^ set(names(url))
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


ODD_NAMES = ["hidden=[64,64]/task.pkl", "a*b/t?.pkl", "[a]/[a].pkl", "no\u00a0break/a\u00a0b.pkl"]
ODD_NAMES += ["a b+c%20d/é😀.pkl", "a/no_suffix", "a/.hidden", "a/{x}.tar.gz", "a::b/c::d.pkl"]


@pytest.mark.parametrize("name", ODD_NAMES)
def test_any_name_saves_and_loads(folder, tmp_path, name):
    for path in (f"{folder}/{name}", tmp_path / name):
        for number in (1, 2):  # The second sets the first aside.
            store = task_of([episode(number, 2)]).store
            store.save(path)
            store.add(episode(3, 2), 1)
            store.save(path)
            assert numbers(ReplayStore.load(path).trajectories()) == [number, 3]
        assert name.partition("/")[2] in names(path)


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_load_through_a_cache_gives_the_newest_save(url, cache):
    store = ReplayStore()
    for number in (1, 2):
        store.add(episode(number, 2))
        store.save(url)
        assert ReplayStore.load(f"{cache}::{url}").n_steps == 2 * number
    ReplayStore.load(f"{cache}::{url}").save(url)
    assert not [name for name in names(url) if "replaced" in name]


def test_a_commit_that_the_client_repeats_is_a_success(url, monkeypatch):
    task, replace = changed_task(url), remote.RemoteFile._replace
    monkeypatch.setattr(remote.RemoteFile, "_replace", lambda *a: [replace(*a) for _ in range(2)])
    task.save_to_file(url)
    assert (whole_version(url), len(names(url))) == ("new", 7)


class Refusing(fsspec.AbstractFileSystem):
    """Quotes the path, and the password alone, as clients do."""

    protocol = "refusing"

    def ls(self, path, *_, **__):
        raise RuntimeError(f"Bad host in {path}: {path.partition(':')[2].partition('@')[0]!r}")


@pytest.mark.parametrize(
    "password", ["hunter2", "hunter2@hunter3", "hunter2/+hunter3", "hunter2 hunter3"]
)
@pytest.mark.usefixtures("no_curve")
def test_a_password_is_in_nothing_that_is_printed(tmp_path, capsys, caplog, password):
    fsspec.register_implementation("refusing", Refusing, clobber=True)
    said = []
    for scheme in ("refusing", "unknown", "simplecache::refusing", "memory"):
        url = f"{scheme}://{'someone' * 6}:{password}@host/{uuid.uuid4().hex}/task.pkl"
        calls = [ReplayStore.load, lambda url: RLTask("CartPole-v1", url)]
        calls += [lambda url: ReplayStore().save(url + "/"), lambda url: ReplayStore(seed=url)]
        for call in calls:
            with pytest.raises(rltask.Error) as raised:
                call(url)
            said += [*traceback.format_exception(raised.value), repr(raised.value)]
        for command in (["inspect"], ["verify"], ["train"], ["convert", "absent.pkl"]):
            assert main([*command, url]) == 1
        with pytest.raises(SystemExit):
            main(["verify", "a", url])
    for _ in range(2):
        task_of([episode(1, 2)]).save_to_file(url)
    run = url.replace("task.pkl", "run")
    binding = f"--gin=RLTask.initial_trajectories='{url}'"
    arguments = ["train", "cartpole_awr", *QUICK, "--output-dir", run]
    assert main([*arguments, f"{binding}["]) == 1
    assert main(["inspect", url, "--plot", str(tmp_path / "a.svg")]) == 0
    RLTask("CartPole-v1").save_to_file(url)
    assert main([*arguments, binding]) == main([*arguments, binding]) == main(["verify", run]) == 0
    files = (paths.inside(run, name) for name in paths.inside(run, "a").names())
    said += [file.read(10**7).decode("latin-1") for file in files]
    said += [*capsys.readouterr(), caplog.text, (tmp_path / "a.svg").read_text()]
    assert "someone:***@host" in paths.inside(run, "operative_config.gin").read(10**6).decode()
    assert not [text for text in said if "hunter" in text]
