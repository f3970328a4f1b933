"""A save destroys only what its store has loaded or written."""

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import rltask
from rltask import ReplayStore, RLTask
from rltask.checkpoint import salvage
from rltask.checkpoint.files import paths
from rltask.cli import main
from rltask.replay import around
from tests.checkpoint.test_saving import intercept
from tests.checkpoint.test_trax import DATA
from tests.helpers import Counter, episode, names_in, numbers, task_of


@pytest.fixture(params=["disk", "disk without links", "url"])
def path(request, tmp_path, monkeypatch):
    if request.param == "disk without links":
        monkeypatch.setattr(os, "link", lambda *_: os.close(-1))
    return f"{f'memory://{uuid.uuid4().hex}' if request.param == 'url' else tmp_path}/task.pkl"


def asides(path):
    file = paths.resolve(path)
    return [str(file.within(name)) for name in sorted(file.names()) if ".replaced-" in name]


def held(path):
    return numbers(ReplayStore.load(path).trajectories())


def test_another_save_is_set_aside_whole_and_one_line_says_where(path, caplog):
    task_of({1: [episode(1, 2)], 2: [episode(2, 2)]}).save_to_file(path)
    task = task_of([episode(7, 2)])
    for _ in range(2):
        task.save_to_file(path)
    [aside] = asides(path)
    [line] = caplog.messages
    assert (held(path), held(aside), aside in line) == ([7], [1, 2], True)
    assert not [name for name in paths.resolve(path).names() if "epoch1" in name]


@pytest.mark.parametrize("data", [b"", b"a model" * 20_000])
def test_a_file_that_is_no_save_is_set_aside(path, data):
    (file := paths.resolve(path)).publish([data])
    ReplayStore().save(path, wait=False).result(60)
    [aside] = asides(path)
    assert (paths.resolve(aside).read(10**6), file.read(10**6) != data) == (data, True)


def test_overwrite_deletes_instead(path, caplog):
    task_of([episode(1, 2)]).save_to_file(path)
    task_of([]).save_to_file(path, overwrite=True)
    assert [name for name in paths.resolve(path).names() if "lock" not in name] == ["task.pkl"]
    assert not caplog.messages


@pytest.mark.parametrize("lost", ["task_epoch2", "task.pkl"])
def test_starting_afresh_after_a_failed_load_leaves_recover_every_sound_part(path, tmp_path, lost):
    task_of({e: [episode(e, 2)] for e in (1, 2, 3)}).save_to_file(path)
    file = paths.resolve(path)
    file.beside(next(name for name in file.names() if name.startswith(lost))).delete()
    task = task_of([episode(9, 2)])
    with pytest.raises(rltask.Error) as raised:
        task.init_from_file(path)
    assert isinstance(raised.value, FileNotFoundError) == (lost == "task.pkl")
    task.save_to_file(path)
    assert main(["recover", *asides(path), str(tmp_path / "new.pkl")]) == 0
    assert held(tmp_path / "new.pkl") == ([1, 2, 3] if lost == "task.pkl" else [1, 3])


def test_of_two_jobs_from_one_save_neither_loses_its_steps(path):
    task_of([episode(1, 2)]).save_to_file(path)
    jobs = [ReplayStore.load(path) for _ in range(2)]
    for number, job in enumerate(jobs, 2):
        job.add(episode(number, 2))
        job.save(path)
    assert [held(own) for own in [*asides(path), path]] == [[1, 2], [1, 3]]


def test_a_store_that_has_loaded_another_save_no_longer_owns_its_own(path):
    task = task_of([episode(1, 2)])
    task.save_to_file(path)
    task_of([episode(2, 2)]).save_to_file(f"{path}.other")
    task.init_from_file(f"{path}.other")
    task.save_to_file(path)
    assert [held(own) for own in [*asides(path), path]] == [[1], [2]]


def test_a_store_owns_each_of_many_paths_and_a_folder_that_was_renamed(tmp_path):
    store = task_of([episode(1, 2)]).store
    for turn in range(24):
        store.add(episode(turn, 1), turn)
        store.save(tmp_path / f"old/{turn % 12}.pkl")
    (tmp_path / "old").rename(tmp_path / "new")
    store.save(tmp_path / "new/11.pkl")
    assert not list(tmp_path.glob("*/*replaced*"))


def test_traxs_header_is_set_aside_with_its_epochs_unless_it_was_loaded(tmp_path):
    for name, make in (("loaded", ReplayStore.load), ("fresh", lambda _: ReplayStore())):
        path = shutil.copytree(DATA / "t141_cartpole", tmp_path / name) / "trajectories.pkl"
        before = names_in(path.parent)
        make(path).save(path)
        assert before <= names_in(path.parent)
        assert [ReplayStore.load(own).n_steps for own in asides(path)] == [93] * (name == "fresh")


def test_a_kill_at_any_moment_of_setting_aside_loses_nothing_even_after_the_next_save(tmp_path):
    path, moments = tmp_path / "run/task.pkl", []
    task_of({1: [episode(1, 2)], 2: [episode(2, 2)]}).save_to_file(path)

    def freeze():
        moments.append(shutil.copytree(path.parent, tmp_path / str(len(moments))) / "task.pkl")

    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, freeze)
        task_of([episode(7, 2)]).save_to_file(path)
    assert [own for own, _ in itertools.groupby(map(held, moments))] == [[1, 2], [7]]
    for moment in moments:
        ReplayStore.load(moment).save(moment)
        assert [1, 2] in map(held, [moment, *asides(moment)])


def test_a_failed_save_leaves_no_copy_of_what_is_still_there(tmp_path, monkeypatch):
    task_of([episode(1, 2)]).save_to_file(path := tmp_path / "task.pkl")
    before, replace = set(os.listdir(tmp_path)), os.replace
    monkeypatch.setattr(
        os, "replace", lambda a, b: os.close(-1) if b == str(path) else replace(a, b)
    )
    with pytest.raises(rltask.Error, match="Cannot save"):
        task_of([episode(2, 2)]).save_to_file(path)
    assert (set(os.listdir(tmp_path)), held(path)) == (before, [1])


def test_a_pipe_or_a_device_is_never_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(rltask.Error, match="not a regular file"):
        ReplayStore().save(path, overwrite=True)
    assert path.is_fifo()


WHO = st.integers(0, 2)
LIMITS = [{}, {}, {"n_replay_epochs": 2}, {"n_replay_epochs": None}, {"max_replay_steps": 6}]


class OnePath(RuleBasedStateMachine):
    """Two tasks and a store load, collect, save and fail at one path.

    The model keeps each one's episodes by epoch, under the limits that a caller has set. An episode
    that any save has held must be at the path or set aside, unless a save has left it out because
    of such a limit, or of the caller's own removal.
    """

    def __init__(self):
        super().__init__()
        self.path = Path(tempfile.mkdtemp()) / "task.pkl"
        self.counter, self.saved, self.excused = itertools.count(1), set(), set()
        self.users, self.models, self.at_path, self.read = [None] * 3, [None] * 3, None, {}
        self.files, self.found = None, set()
        for who in range(3):
            self.start(who, {"n_replay_epochs": None})

    def teardown(self):
        shutil.rmtree(self.path.parent)

    def store(self, who):
        return self.users[who] if who == 2 else self.users[who].store

    @rule(who=WHO, limits=st.sampled_from(LIMITS))
    def start(self, who, limits):
        """One with no limits resumes at once, if it can, as a plain script does."""
        own = limits if limits or self.at_path else {"n_replay_epochs": None}
        self.users[who] = ReplayStore(**own) if who == 2 else RLTask(Counter(), [], **own)
        self.models[who] = {"held": {}, "limits": own, "given": own, "removed": set()}
        if not own and not self.load(who):
            self.start(who, {"n_replay_epochs": None})

    @precondition(lambda self: self.at_path)
    @rule(who=WHO)
    def load_again(self, who):
        self.load(who)

    def load(self, who):
        try:
            if who == 2:
                self.users[who] = ReplayStore.load(self.path)
            else:
                self.users[who].init_from_file(self.path)
        except rltask.Error:
            assert self.at_path["is_damaged"]
            return False
        model = self.models[who]
        limits = (who != 2 and model["given"]) or self.at_path["limits"]
        model |= {"held": dict(self.at_path["held"]), "limits": limits, "removed": set()}
        self.trim(model, epoch=None)
        return True

    def trim(self, model, epoch):
        held, keep = model["held"], model["limits"].get("n_replay_epochs")
        gone = [n for n, own in held.items() if keep and epoch and own <= epoch - keep]
        gone += list(held)[: -model["limits"].get("max_replay_steps", 10**6) // 2]
        for number in gone:
            model["removed"].add(number)
            held.pop(number, None)

    @rule(who=WHO, is_new_epoch=st.booleans())
    def collect(self, who, is_new_epoch):
        model, number = self.models[who], next(self.counter)
        epoch = model["held"][number] = max(model["held"].values(), default=1) + is_new_epoch
        self.store(who).add(episode(number, 2), epoch)
        self.trim(model, epoch)

    @rule(who=WHO)
    def remove_oldest(self, who):
        held = self.models[who]["held"]
        self.store(who).remove_epoch(oldest := min(held.values(), default=0))
        for number in [number for number, epoch in held.items() if epoch == oldest]:
            self.models[who]["removed"].add(number)
            del held[number]

    @rule(who=WHO, wait=st.booleans(), failing=st.none() | st.integers(0, 40))
    def save(self, who, wait, failing):
        calls, store = itertools.count(), self.store(who)
        store.metadata["save"] = mark = next(self.counter)

        def fail():
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left")

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(rltask.Error):
            intercept(patch, fail)
            if future := store.save(self.path, wait=wait):
                future.result(60)
        try:
            has_landed = ReplayStore.load(self.path).metadata["save"] == mark
        except rltask.Error:
            has_landed = False
        if has_landed:
            model = self.models[who]
            self.at_path = model | {"held": dict(model["held"]), "is_damaged": False}
            self.saved, self.excused = (
                self.saved | set(model["held"]),
                self.excused | model["removed"],
            )
            assert held(self.path) == list(model["held"])

    @precondition(lambda self: self.at_path and self.at_path["held"])
    @rule()
    def lose_a_part(self):
        """The caller's own doing, which excuses that epoch and no other."""
        self.at_path["is_damaged"], epoch = True, min(self.at_path["held"].values())
        self.excused |= {number for number, own in self.at_path["held"].items() if own == epoch}
        for part in self.path.parent.glob(f"task_epoch{epoch}.*"):
            part.unlink()

    @invariant()
    def no_saved_step_is_gone(self):
        files = {file: file.read_bytes() for file in self.path.parent.iterdir() if file.is_file()}
        if files != self.files:  # Equal files hold equal steps, and most rules change none.
            self.files, self.found = files, recovered(self.path)
        for aside in set(asides(self.path)) - self.read.keys():
            self.read[aside] = recovered(aside)
        assert self.saved - self.excused <= self.found.union(*self.read.values())


def recovered(path):
    with contextlib.suppress(FileNotFoundError):
        core = salvage.recover(paths.resolve(path)).store
        return set(numbers(around(core).trajectories()))
    return set()


TestOnePath = OnePath.TestCase
TestOnePath.settings = settings(max_examples=60, stateful_step_count=30)
