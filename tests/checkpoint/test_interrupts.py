"""Saves that interrupt something, and saves that are interrupted."""

import contextlib
import itertools
import pickle
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

import rltask
from rltask import ReplayStore
from rltask.checkpoint.capture import Capture
from rltask.checkpoint.files import paths
from rltask.samplers import Prioritized
from tests.helpers import at_every_bytecode, episode, everything, task_of, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "task.pkl"


def seen(store):
    """Returns a text that differs if anything that a load brings back does."""
    held = [
        [(*t.to_np(), t.extras, t.terminated) for t in store.trajectories([e])]
        for e in store.epochs
    ]
    drawn = store.n_steps and next(store.transitions(40, sampler=Prioritized(1, 1), seed=0))
    return repr((store.epochs, held, store.metadata, drawn and (drawn.keys, drawn.weights)))


def busy_task(**limits):
    """Returns a task with two open episodes, and its writers."""
    task = task_of({0: [episode(1, 2)], 1: [episode(2, 2)]}, num_stacked_frames=2, **limits)
    extras = {"extras": {"state": 1.0}, "epoch": 1}
    writers = [write(task.store, [float(start), start + 1.0], **extras) for start in (10, 20)]
    task.store.update_priorities(everything(task.store).keys, 2.0)
    return task, writers


def load_another(task, path):
    other = task_of({5: [episode(5, 1)]}, num_stacked_frames=2)
    other.store.metadata["other"] = 1
    other.save_to_file(path)
    return lambda: task.init_from_file(path)


def changes(task, writers, path):
    store, keys = task.store, everything(task.store).keys
    many = [episode(n, 1) for n in range(3, 8)]
    return {
        "step that widens": lambda: writers[0].step(0.1, 1, 0.1, terminated=True),
        "add of many": lambda: store.add(many, 2),
        "replace": lambda: task.trajectories.__setitem__(1, [episode(3, 1)]),
        "remove": lambda: store.remove_epoch(0),
        "prioritize": lambda: store.update_priorities(keys, 1.0 + keys[:, 0] % 7),
        "load": load_another(task, path),
    }


# The modules that change a store, and those that change a saver. The rest only read.
CHANGING = (
    "rltask.store",
    "rltask.task",
    "rltask.views.queue",
    "rltask.kernel",
    "rltask.system.atomic",
    "rltask.collection.task_state",
    "rltask.collection.epoch_views",
)
CAP, WINDOW = {"max_replay_steps": 6}, {"n_replay_epochs": 2}
# The commoner operations are in tests/test_interrupts.py, which also interrupts them by raising.
CASES = [("add of many", CAP), ("step that widens", WINDOW)]
CASES += [(name, {}) for name in ("replace", "remove", "prioritize", "queue", "load")]


@pytest.mark.parametrize(
    ("name", "limits", "gather"),
    [(*case, "native") for case in CASES] + [("prioritize", {}, "fallback")],
    ids=str,
    indirect=["gather"],
)
def test_a_save_at_any_bytecode_has_the_store_as_it_was_before_or_after(gather, path, name, limits):
    task, writers = busy_task(**limits)
    store, found, last = task.store, set(), None
    queue = store.queue(2, 1, max_steps=99) if name == "queue" else None
    change = changes(task, writers, path.with_name("other.pkl")).get(name, lambda: next(queue))

    def save():
        """A save writes just what it captures, so it is spared where that is the same again."""
        nonlocal last
        snapshot, *rest, frozen, _, _ = Capture.of(store._core)
        for own in frozen.values():
            rest += own.description, own.mark.changes.pending is None
            rest += [own.read(at, own.held(at)) for at in range(len(own.examples))]
        if (now := (id(snapshot.columns), pickle.dumps((snapshot[3:], rest)))) != last:
            last = now
            store.save(path)
            found.update(map(seen, [ReplayStore.load(path), pickle.loads(pickle.dumps(store))]))

    before = seen(pickle.loads(pickle.dumps(store)))
    at_every_bytecode(change, save, CHANGING)
    store.save(path)
    assert found == {before, seen(pickle.loads(pickle.dumps(store)))}
    assert seen(ReplayStore.load(path)) == seen(pickle.loads(pickle.dumps(store)))


def test_a_handler_may_read_trajectories_but_is_refused_a_write_or_a_draw_within_another():
    task, writers = busy_task(max_replay_steps=6)
    store, stream, outcomes = task.store, task.store.transitions(1), set()
    calls = [lambda: store.add(episode(1, 1)), lambda: writers[1].step(0, 1, 0.0), stream.__next__]

    def handle():
        if store._core.is_held():
            outcomes.add(len(store.trajectories([2])))
            for call in calls:
                with pytest.raises(rltask.Error, match="signal handler"):
                    call()

    at_every_bytecode(lambda: writers[0].step(11.0, 1, 12.0, epoch=2), handle)
    assert (outcomes, store.n_steps) == ({0, 1}, 6)


@contextlib.contextmanager
def on_alarm(handler):
    before = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # Or the handler may set the timer again.
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_200_saves_from_a_timers_handler_in_mid_write_all_load_whole(path):
    """Step t has the action t, and the store holds the last 20 that were written."""
    store, chance, outcomes = ReplayStore(max_replay_steps=20), random.Random(0), []
    writer, t, n = write(store, [0]), 0, 0

    def handle(*_):
        if not store._core.is_held():
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 1e-3))
            return
        store.save(path)
        loaded = ReplayStore.load(path)
        actions = np.concatenate([[], *(own.to_np().actions for own in loaded.trajectories())])
        wanted = [list(range(max(stop - 20, 0), stop)) for stop in (t, t + n)]
        outcomes.append(sorted(actions) in wanted)
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 1e-3))

    with on_alarm(handle):
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
        while len(outcomes) < 200:
            for _ in range(20):
                n = chance.choice([1, 1, 1, 3])
                if n == 1:
                    writer.step(t, 1, 0, epoch=t // 5)
                else:
                    store.add(
                        rltask.Trajectory.from_arrays([0] * 4, range(t, t + 3), [1] * 3), t // 5
                    )
                t += n
    assert all(outcomes)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_200_saves_in_the_except_block_of_an_interrupted_one_all_win(path):
    store, chance, interrupted = ReplayStore(n_replay_epochs=2), random.Random(0), 0
    is_saving = False

    def interrupt(*_):
        if is_saving:  # A signal may come just after its timer was stopped.
            raise KeyboardInterrupt

    with on_alarm(interrupt):
        for turn in itertools.count():
            store.add(episode(turn % 99, 2), 2 * turn)
            try:
                is_saving = True
                signal.setitimer(signal.ITIMER_REAL, 10 ** chance.uniform(-5, -2.5))
                store.save(path, wait=chance.random() < 0.5)
                is_saving = False
            except KeyboardInterrupt:
                is_saving = False
                store.add(episode(0, 1), 2 * turn + 1)
                store.save(path)
                assert ReplayStore.load(path).epochs == [2 * turn, 2 * turn + 1]
                if (interrupted := interrupted + 1) == 200:
                    break
    assert not list(path.parent.glob("*replaced*"))


def test_a_handler_can_save_while_its_thread_logs_or_loads(path, caplog):
    task_of([episode(1, 2)]).save_to_file(path)
    with caplog.handler.lock, paths.resolve(path).undisturbed():
        ReplayStore().save(path)
    assert "replaced" in caplog.text


FAILING = """
import contextlib, multiprocessing, os, sys, time, rltask
def work():
    os.fsync = lambda _: time.sleep(0.05) or os.close(-1)
    store = rltask.ReplayStore()
    future = store.save("task.pkl", wait=False)
    with contextlib.suppress(OSError):
        eval(sys.argv[1])
if sys.argv[2] == "worker":
    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    worker.join()
    sys.exit(worker.exitcode)
log = open("log", "w")
log.write("not flushed")
work()
"""


@pytest.mark.parametrize(
    ("then", "where", "status"),
    [
        ("None", "main", 120),
        ("None", "worker", 1),
        ("future.result()", "main", 0),
        ("future.exception()", "worker", 0),
        ("store.save('task.pkl')", "main", 0),
    ],
)
def test_a_failure_that_nobody_asked_for_fails_the_program(tmp_path, then, where, status):
    command = [sys.executable, "-c", FAILING, then, where]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "Bad file descriptor" in result.stderr) == (status, True)
    assert where == "worker" or (tmp_path / "log").read_text() == "not flushed"


@pytest.mark.parametrize("way", ["atexit.register(store.save, 'task.pkl')", "signal.alarm(1)"])
def test_a_save_at_the_programs_end_is_finished(tmp_path, way):
    code = f"""
import atexit, os, signal, sys, time, rltask
store = rltask.ReplayStore()
store.metadata["is_saved"] = True
def preempted(*_):
    store.save("task.pkl")
    sys.exit()
signal.signal(signal.SIGALRM, preempted)
if {way} == 0:
    writer = store.writer()
    writer.reset(0)
    while True:
        writer.step(0, 0, 0)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=120)
    assert ReplayStore.load(tmp_path / "task.pkl").metadata == {"is_saved": True}
