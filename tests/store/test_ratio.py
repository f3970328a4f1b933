import concurrent.futures
import contextlib
import copy
import gc
import os
import pickle
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import rltask
from rltask import Hindsight, NotEnoughData, ReplayStore, RLTask, Trajectory
from rltask.device import prefetch
from rltask.errors import Deadlock, InvalidArgument, InvalidData
from rltask.replay import core_of
from rltask.samplers import Keys, Passes, Prioritized
from rltask.store import ratio, waits
from tests.helpers import at_every_bytecode, run_python, zero_policy

WAIT = 60  # Seconds. Only a test that fails waits so long.


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """No waiter looks of its own accord, so a lost wake-up fails a test."""
    monkeypatch.setattr(ratio, "_POLL_SECONDS", 2 * WAIT)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(ratio, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(ratio, "PATIENCE", 0.02)


def steps(n):
    return Trajectory.from_arrays(np.arange(n + 1), np.zeros(n), np.ones(n), terminated=True)


def started(function, *arguments):
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    future.thread = threading.Thread(target=run, daemon=True)
    future.thread.start()
    return future


def until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def waiting(function, *arguments):
    """Returns the future of a call in another thread, once that waits."""
    future = started(function, *arguments)
    until(lambda: future.thread in waits._waiting or future.done())
    assert not future.done()
    return future


@contextlib.contextmanager
def bystander():
    idle = started((stop := threading.Event()).wait)
    try:
        yield
    finally:
        stop.set()
        idle.thread.join()


def stepping(store, n_envs=None):
    zeros = np.zeros(n_envs or ())
    (writer := store.writer(n_envs)).reset(zeros)
    return lambda: writer.step(zeros, zeros, zeros)


def rolling(store):
    (writer := store.writer(2)).reset(np.zeros(2))
    return lambda: writer.rollout(*np.zeros((3, 3, 2)))


WRITES = {  # Each with its steps.
    "step": (stepping, 1),
    "vector": (lambda store: stepping(store, 4), 4),
    "rollout": (rolling, 6),
    "add": (lambda store: lambda: store.add([steps(2), steps(3)]), 5),
}
DRAWS = {  # Each has 6 items.
    "transitions": lambda store: store.transitions(6),
    "shaped": lambda store: store.transitions((2, 3), sampler=Prioritized()),
    "slices": lambda store: store.slices(6, 2),
    "packed": lambda store: store.packed(6, 2),
    "mix": lambda store: rltask.mix([store.transitions(6), other().transitions(5)]),
}


def other():
    (store := ReplayStore()).add(steps(3))
    return store


def attempt(call):
    try:
        call()
    except (Deadlock, NotEnoughData, TimeoutError):
        return False
    return True


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("writes", WRITES)
def test_each_way_in_and_out_follows_the_rule(writes, draws):
    store, generator = ReplayStore(max_replay_steps=30), np.random.default_rng(0)
    limit = store.limit_ratio(1.5, min_steps=40, slack=9, timeout=0)
    (make, size), stream = WRITES[writes], DRAWS[draws](store)
    write, written, drawn, refusals = make(store), 0, 0, set()
    for is_write in (generator.random(15) < 0.5).repeat(20).tolist():
        d = drawn - 1.5 * max(written - 40, 0)
        expected = d, written >= 40 and d < 9, d > -9
        assert (limit.excess, limit.may_draw, limit.may_write) == expected
        went_on = attempt(write if is_write else stream.__next__)
        assert went_on == expected[1 + is_write]
        written, drawn = written + size * (went_on and is_write), drawn + 6 * (went_on > is_write)
        refusals |= set() if went_on else {is_write}
    assert drawn
    assert refusals == {False, True}


def act(store, stop, pause):
    write = stepping(store, 3)
    while not stop.is_set():
        write()
        pause and time.sleep(pause)


@pytest.mark.parametrize(("write_pause", "draw_pause"), [(0, 0.001), (0.002, 0), (0, 0)])
def test_threads_keep_within_the_slack_and_one_batch_or_write(write_pause, draw_pause):
    store, stop, seen = ReplayStore(), threading.Event(), []

    def learn():
        stream = store.transitions(8)
        for _ in range(40):
            with core_of(store).transaction():
                before = store.n_steps, len(seen)
                next(stream)
                seen.append([before, (store.n_steps, len(seen) + 1)])
            draw_pause and time.sleep(draw_pause)

    with store.limit_ratio(2, min_steps=50, slack=10):
        actors = [started(act, store, stop, write_pause) for _ in range(3)]
        for learner in [started(learn), started(learn)]:
            learner.result(WAIT)
        stop.set()
    for actor in actors:
        actor.result(WAIT)
    written, batches = np.array(seen).T
    d = 8 * batches - 2 * np.maximum(written - 50, 0)
    assert written[1].min() >= 50
    assert -10 - 2 * 3 < d.min() <= d.max() < 10 + 8


@pytest.mark.parametrize("through", [iter, prefetch])
def test_writers_go_on_while_a_stream_has_nothing_to_draw_and_no_longer(through):
    store, stop = ReplayStore(), threading.Event()
    with store.limit_ratio(1, min_steps=0, slack=2):
        actor = waiting(act, store, stop, 0)
        stream = through(store.slices(1, 20))
        assert started(next, stream).result(WAIT).mask.all()
        assert store.n_steps == 3 * 20
        stop.set()
    actor.result(WAIT)


def test_one_thread_can_write_on_after_each_draw_that_finds_nothing():
    store = ReplayStore()
    limit, stream = store.limit_ratio(1, min_steps=0, slack=1, timeout=0), store.slices(1, 5)
    write = stepping(store)
    for _ in range(5):
        with pytest.raises((NotEnoughData, TimeoutError), match=r"(empty|complete)\. "):
            next(stream)
        write()
        assert not limit.may_write
    next(stream)
    assert limit.excess == -4


@pytest.mark.parametrize(
    "stream_of",
    [
        lambda store: store.transitions(9, sampler=Passes()),
        lambda store: store.transitions(9, sampler=Keys([[1, 0]])),
        lambda store: store.packed(9, 4, sampler=Passes()),
        lambda store: store.packed(9, 4, sampler=Passes(), whole=True),
        lambda store: store.packed(9, 4, sampler=Keys([[1, 0]])),
    ],
)
def test_a_stream_that_is_over_ends_without_waiting(stream_of):
    (store := ReplayStore()).add(steps(3))
    limit = store.limit_ratio(1, min_steps=0, slack=1, timeout=0)
    assert (len(list(stream_of(store))), limit.may_draw) == (1, False)


def test_what_is_not_a_delivered_batch_does_not_count():
    store, empty = ReplayStore(), ReplayStore()
    goals = {"achieved_goal": np.full(4, 0.5), "desired_goal": np.zeros(4, np.int8)}
    store.add(Trajectory.from_arrays(goals, np.zeros(3), np.ones(3), terminated=True))
    limit = store.limit_ratio(1, min_steps=0, slack=4)
    once = store.transitions(4, sampler=Passes(1))
    keys = next(once).keys
    store.read(keys), store.update_priorities(keys, np.ones(4)), store.trajectories()
    assert (limit.excess, limit.may_draw) == (4, False)
    store.limit_ratio(1, min_steps=0, slack=99)
    with pytest.raises(NotEnoughData):
        next(rltask.mix([store.transitions(2), empty.transitions(2)]))
    with pytest.raises(InvalidData, match="does not hold"):
        next(store.transitions(2, goals=Hindsight(lambda a, *_: a, share=1)))
    assert limit.excess == 4


def test_a_task_collects_and_draws_under_it():
    task = RLTask("CartPole-v1", initial_trajectories=0, max_steps=4, seed=0)
    limit = task.store.limit_ratio(2, min_steps=8, slack=3, timeout=0)  # It has 4.
    assert not attempt(task.trajectory_stream().__next__)
    task.collect_trajectories(zero_policy, 2)
    assert not attempt(lambda: task.collect_trajectories(pytest.fail, 1))
    next(task.trajectory_stream()), next(task.trajectory_batch_stream(7))
    assert limit.excess == 0
    assert not attempt(lambda: task.collect_steps(lambda o, _: (np.zeros(1, int), None), 9))
    assert (limit.excess, task.n_interactions()) == (-4, 10)


def test_a_save_keeps_the_episodes_of_a_task_that_waits(tmp_path):
    def policy(observations, context):
        return np.zeros(1, int), None

    task, later = (RLTask("CartPole-v1", initial_trajectories=0, seed=0) for _ in "ab")
    with task.store.limit_ratio(1, min_steps=0, slack=2):
        actor = waiting(task.collect_steps, policy, 3)
        task.save_to_file(tmp_path / "t.pkl")
    actor.result(WAIT)
    with later.store.limit_ratio(1, min_steps=0, slack=9) as limit:
        later.init_from_file(tmp_path / "t.pkl", resume_episodes=True)
        later.collect_steps(policy, 1)
        assert ([len(t) - 1 for t in later.store.trajectories()], limit.excess) == ([3], -3)


@pytest.mark.parametrize("side", ["write", "draw", "nothing to draw"])
def test_closing_ends_a_wait(side):
    store = ReplayStore()
    limit = store.limit_ratio(1, min_steps=9 * (side == "draw"), slack=1)
    store.add(steps(3))
    stream = store.transitions(2, epochs=[0] if side == "draw" else [7])
    call = waiting(store.add, steps(1)) if side == "write" else waiting(next, stream)
    limit.close()
    assert isinstance(call.exception(WAIT), NotEnoughData) == (side == "nothing to draw")
    assert attempt(lambda: store.add(steps(9)))
    assert core_of(store).limiter is core_of(store).ratio_limit is None
    assert limit.excess == (0 if side == "draw" else -3)


def test_new_terms_go_on_from_the_excess_and_reach_those_who_wait():
    (store := ReplayStore()).add(steps(100))  # These count towards min_steps, and earn nothing.
    limit = store.limit_ratio(1, min_steps=50, slack=2)
    store.add(steps(5))
    writer = waiting(store.add, steps(2))
    assert store.limit_ratio(10, min_steps=50, slack=6) is limit
    writer.result(WAIT)
    assert limit.excess == -5 - 20
    limit.close()
    later = store.limit_ratio(1, min_steps=0, slack=1)
    limit.close()
    assert (later.excess, later.may_write) == (-25, False)


def test_a_timeout_ends_a_wait_and_changes_nothing():
    store = ReplayStore(seed=0)
    limit = store.limit_ratio(1, min_steps=2, slack=1, timeout=0.01)
    with bystander():
        with pytest.raises(TimeoutError, match=r"0 steps of min_steps=2.*0\.01 s"):
            next(store.transitions(1))
        store.add(steps(4))
        with pytest.raises(TimeoutError, match="behind ratio=1 by 2 items"):
            store.add(steps(4))
    assert (store.n_steps, limit.excess) == (4, -2)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="It needs signals.")
def test_a_signal_handler_can_save_during_a_wait_and_ctrl_c_ends_it(tmp_path, monkeypatch):
    monkeypatch.setattr(ratio, "_POLL_SECONDS", 0.01)  # A signal may come just before the wait.
    store, main = ReplayStore(), threading.current_thread()
    limit = store.limit_ratio(1, min_steps=0, slack=1, timeout=WAIT)
    store.add(steps(3))

    def handle(*_):
        store.save(tmp_path / "s.pkl")
        raise KeyboardInterrupt

    def interrupt():
        until(lambda: main in waits._waiting)
        with core_of(store).transaction():
            signal.pthread_kill(main.ident, signal.SIGUSR1)
        until(lambda: main not in waits._waiting)

    before, sender = signal.signal(signal.SIGUSR1, handle), started(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            store.add(steps(3))
    finally:
        signal.signal(signal.SIGUSR1, before)
    sender.result(WAIT)
    started(next, store.transitions(3)).result(WAIT)
    assert (store.n_steps, limit.excess) == (3, 0)
    assert ReplayStore.load(tmp_path / "s.pkl").limit_ratio(1, min_steps=0, slack=1).excess == -3


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="It needs signals.")
def test_ctrl_c_at_random_moments_leaves_both_sides_going():
    code = """
import os, random, signal, threading, rltask
store, drawn = rltask.ReplayStore(), []
limit = store.limit_ratio(1, min_steps=0, slack=2, timeout=60)
writer = store.writer()
writer.reset(0), writer.step(0, 0, 0)
learner = threading.Thread(target=drawn.extend, args=[(1 for _ in store.transitions(1))])
learner.daemon = True
learner.start()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for seconds in [random.uniform(1e-5, 4e-4) for _ in range(1000)]:
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        for _ in range(100):  # Python drops an interrupt that comes in a finalizer.
            writer.step(0, 0, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
for _ in range(9):
    writer.step(0, 0, 0)
print(learner.is_alive(), abs(len(drawn) - store.n_steps) <= 3, flush=True)
os._exit(0)
"""
    assert run_python(code) == "True True\n"


def test_a_copy_in_mid_write_has_counted_the_steps_that_it_holds():
    store, copies = ReplayStore(), []
    store.limit_ratio(2, min_steps=0, slack=99)
    write = stepping(store)
    write()
    at_every_bytecode(write, lambda: copies.append(pickle.dumps(store)), "rltask.store.writing")
    loaded = [pickle.loads(data) for data in set(copies)]
    seen = {(own.n_steps, own.limit_ratio(2, min_steps=0, slack=1).excess) for own in loaded}
    assert seen == {(1, -2), (2, -4)}


def test_a_process_with_one_thread_gets_errors_and_one_with_held_actors_exits():
    result = run_python(
        """
import threading, rltask
from rltask.store import ratio
ratio.PATIENCE = 1e9
store, step = rltask.ReplayStore(), rltask.Trajectory.from_arrays([0, 1], [0], [1])
store.limit_ratio(1, min_steps=1, slack=1)
def forever(call, *arguments):
    try:
        while True:
            call(*arguments)
    except rltask.Error as error:
        print(f"{type(error).__name__} {error}\\n", end="")
forever(next, store.transitions(1))
forever(store.add, step)
forever(next, store.transitions(1))
for _ in range(2):
    threading.Thread(target=forever, args=(store.add, step)).start()
raise SystemExit
""",
    )
    lines = result.splitlines()
    assert [line.split()[0] for line in lines] == [
        *["NotEnoughData", "Deadlock", "NotEnoughData"],
        *["Deadlock"] * 2,
    ]
    assert all("would wait for itself" in line for line in lines)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("through", [iter, prefetch])
def test_a_thread_that_does_both_gets_errors_though_others_idle(through):
    store = ReplayStore()
    store.limit_ratio(1, min_steps=0, slack=3)
    store.add(steps(1))
    with bystander():
        stream = through(store.transitions(2))
        with pytest.raises(NotEnoughData, match=r"ahead of ratio=1 by 3 items.*wait for itself"):
            list(stream)
        with pytest.raises(Deadlock, match="wait for itself"):
            [store.add(steps(1)) for _ in range(99)]
        assert next(stream).mask.all()


@pytest.mark.usefixtures("impatient")
def test_a_thread_from_before_the_store_is_not_waited_for_but_a_new_one_is(caplog):
    with bystander():
        (store := ReplayStore()).limit_ratio(1, min_steps=1, slack=1)
        with pytest.raises(NotEnoughData, match="wait for itself"):
            next(store.transitions(1))
    actor = started(lambda: (until(lambda: caplog.messages), store.add(steps(1))))
    next(store.transitions(1))
    actor.result(WAIT)
    [message] = caplog.messages
    assert "min_steps=1" in message


@pytest.mark.usefixtures("impatient")
def test_a_learner_waits_for_a_slow_actor_until_that_dies():
    store, dies = ReplayStore(), threading.Event()
    store.limit_ratio(1, min_steps=2, slack=1)
    started(lambda: (store.add(steps(1)), dies.wait()))
    until(lambda: store.n_steps)
    learner = waiting(next, store.transitions(1))
    assert not concurrent.futures.wait([learner], 5 * ratio.PATIENCE).done
    dies.set()
    assert isinstance(learner.exception(WAIT), NotEnoughData)


@pytest.mark.usefixtures("impatient")
def test_two_threads_that_wait_for_each_other_on_two_stores_get_an_error():
    stores = ReplayStore(), ReplayStore()
    limits = [
        store.limit_ratio(k, min_steps=0, slack=4) for store, k in zip(stores, (1, 2), strict=True)
    ]
    stream = rltask.mix([store.transitions(1) for store in stores])
    actor = started(lambda: [store.add(steps(1)) for _ in range(99) for store in stores])
    learner = started(list, stream)
    assert isinstance(actor.exception(WAIT), Deadlock)
    assert isinstance(learner.exception(WAIT), NotEnoughData)
    assert limits[0].excess >= 4


@pytest.mark.usefixtures("impatient")
def test_prefetch_times_out_only_for_a_batch_that_is_wanted_and_closes():
    store = ReplayStore()
    limit = store.limit_ratio(1, min_steps=1, slack=1, timeout=0.02)
    with bystander(), prefetch(store.transitions(2)) as stream:
        time.sleep(0.06)
        store.add(steps(1))
        until(lambda: limit.excess == 2)
        next(stream)
        with pytest.raises(TimeoutError):
            next(stream)
    with prefetch(store.transitions(2)) as stream:
        until(lambda: limit.is_awaited)
    stream._stage.thread.join(WAIT)
    assert not stream._stage.thread.is_alive()


@pytest.mark.parametrize("how", ["save", "pickle"])
def test_a_resumed_run_takes_the_same_turns(how, tmp_path):
    def run(store, n):
        limit, stream = store.limit_ratio(0.3, min_steps=7, slack=0.6), store.transitions(1)
        return [
            next(stream).keys.tolist() if limit.may_draw else store.add(steps(1)) for _ in range(n)
        ]

    expected = run(ReplayStore(max_replay_steps=5, seed=0), 40)
    store, turns = ReplayStore(max_replay_steps=5, seed=0), []
    for _ in range(8):
        turns += run(store, 5)
        store.save(tmp_path / "s.pkl")
        store = ReplayStore.load(tmp_path / "s.pkl") if how == "save" else copy.deepcopy(store)
        assert core_of(store).ratio_limit is None
    assert turns == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs forks.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_not_held():
    store = ReplayStore()
    with store.limit_ratio(1, min_steps=0, slack=1, timeout=WAIT):
        store.add(steps(3))
        writer = waiting(store.add, steps(1))
        if not (child := os.fork()):
            try:
                store.add(steps(1)), next(store.transitions(9)), next(store.transitions(9))
                os._exit(0)
            finally:
                os._exit(1)
        assert (os.waitpid(child, 0)[1], writer.done()) == (0, False)
    writer.result(WAIT)


def test_it_holds_with_no_handle_and_does_not_keep_the_store():
    (store := ReplayStore()).limit_ratio(1, min_steps=1, slack=1, timeout=0)
    store.add(steps(2))
    with pytest.raises((Deadlock, TimeoutError)):
        store.add(steps(2))
    limit, core = store.limit_ratio(1, min_steps=1, slack=1), weakref.ref(core_of(store))
    gc.disable()
    try:
        del store
        assert core() is None
    finally:
        gc.enable()
    limit.close()
    assert repr(limit) == "<RatioLimit of ratio=1.0, min_steps=1, slack=1.0: closed>"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ratio", [0, -1, np.nan, np.inf, 1e-12, 1e300, "4", None, True]),
        ("slack", [0, -1, np.nan, np.inf, None]),
        ("min_steps", [-1, 0.5, None]),
        ("timeout", [-1, np.nan, 1e300, "1"]),
    ],
)
def test_bad_arguments_are_refused(name, values):
    store = ReplayStore()
    for value in values:
        with pytest.raises(InvalidArgument, match=f"^{name}="):
            store.limit_ratio(**{"ratio": 1, "min_steps": 0, "slack": 1, name: value})
    assert core_of(store).limiter is None


def test_a_store_has_a_limit_or_a_queue():
    store = ReplayStore()
    with store.limit_ratio(1, min_steps=0, slack=1) as limit:
        with pytest.raises(InvalidArgument, match="has a limit_ratio"):
            store.queue(1, 1, max_steps=1)
        with pytest.raises(InvalidData, match="cannot be pickled"):
            pickle.dumps(limit)
        store.n_replay_epochs = 2
        store.n_replay_epochs = None
    with store.queue(1, 1, max_steps=1), pytest.raises(InvalidArgument, match="a queue's"):
        store.limit_ratio(1, min_steps=0, slack=1)
