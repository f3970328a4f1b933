"""Who fills a batch, and when its memory is filled again."""

import concurrent.futures
import functools
import sys
import weakref

import numpy as np
import pytest

import rltask
from rltask import ReplayStore, Stack, kernel
from rltask.samplers import Prioritized, Uniform
from rltask.store.drawing import odds, plan
from rltask.store.tables import priorities
from tests.helpers import assert_same, each_gather, run_python


@pytest.fixture(autouse=True)
def shared(monkeypatch):
    monkeypatch.setattr(plan, "_SHARED_FROM", 0)
    for module in (plan, odds, priorities):
        monkeypatch.setattr(module, "threads", lambda: 2)


def filled():
    store, rng = ReplayStore(seed=0), np.random.default_rng(0)
    for steps in rng.integers(1, 30, size=20):
        frames = rng.integers(256, size=(steps + 1, 999), dtype=np.uint8)
        store.add(
            rltask.Trajectory.from_arrays(frames, frames[1:, 0], frames[1:, 1], terminated=True)
        )
    return store


STREAMS = [
    lambda store: store.slices(37, 9, seed=1),
    lambda store: store.slices(11, 5, stack=Stack(4, axis=-1), seed=1),
    lambda store: store.transitions(301, n_step=3, next_step=True, seed=1),
    lambda store: store.transitions(
        33, stack=Stack(3, "zeros", 0, ("observations", "rewards")), seed=1
    ),
]


@pytest.mark.parametrize("stream_of", STREAMS)
def test_a_shared_batch_equals_the_fallbacks(stream_of):
    assert_same(*each_gather(lambda _: next(stream_of(filled()))))


@pytest.mark.parametrize("n", [700, 9001])
@pytest.mark.parametrize("steps", [40, 3000, 70_000])
def test_shared_draws_and_updates_equal_the_fallbacks(n, steps):
    def drawn(_):
        store, rng, batches = ReplayStore(seed=0), np.random.default_rng(0), []
        for part in np.array_split(np.arange(steps), 9):
            store.add(rltask.Trajectory.from_arrays(part, part[1:], part[1:], terminated=True))
        streams = [
            store.transitions(n, sampler=Prioritized(0.6)),
            store.slices(n, 2, stride=2, sampler=Prioritized(1)),
            store.transitions(n, n_step=2, sampler=Uniform("trajectory")),
        ]
        for stream in streams * 2:  # Many keys are repeated, with other priorities.
            batches.append(batch := next(stream))
            store.update_priorities(batch.keys, rng.random(batch.mask.shape) * 9)
        return batches

    assert_same(*each_gather(drawn))


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: lambda: batch.observations,
        lambda batch: lambda own=batch.observations: own,
        lambda batch: lambda view=batch.observations[:]: view,
        lambda batch: functools.partial(np.asarray, memoryview(batch.observations)),
        lambda batch: weakref.ref(batch.observations),
    ],
    ids=["batch", "array", "view", "memoryview", "weak"],
)
def test_whatever_still_refers_to_a_batch_never_sees_it_change(keep):
    stream = filled().transitions(5)
    before, kept = (batch := next(stream)).observations.copy(), keep(batch)
    del batch
    for _ in range(4):
        next(stream)
        assert kept() is None or (kept() == before).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda array: setattr(array, "shape", (999, 5)),
        lambda array: setattr(array, "dtype", np.int8),
        lambda array: array.setflags(write=False),
        lambda array: array.fill(7),
    ],
)
def test_what_is_done_to_a_batch_does_not_show_in_later_ones(change):
    stream, twin = (filled().transitions(5) for _ in range(2))
    for _ in range(4):
        batch = next(stream)
        assert_same(batch, next(twin))
        assert batch.observations.flags.writeable
        change(batch.observations)
        del batch


def test_threads_that_draw_at_once_each_get_their_own_batches():
    def draw(stream_of):
        stream = stream_of(filled())
        return [next(stream) for _ in range(30)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(draw, STREAMS)), list(map(draw, STREAMS)))


def test_one_variable_turns_the_second_thread_off(monkeypatch):
    monkeypatch.setenv("RLTASK_THREADS", "1")
    assert kernel.threads() == 1


@pytest.mark.skipif(sys.platform == "win32", reason="It has no fork.")
def test_a_forked_child_draws_the_same_without_its_parents_helper():
    code = """
import os, numpy as np, rltask
store = rltask.ReplayStore(seed=0)
store.add(rltask.Trajectory.from_arrays(np.arange(99e4).reshape(99, -1), [0] * 98, [0] * 98))
stream = store.slices(16, 8)
next(stream)
child = os.fork()
stream = store.slices(16, 8, seed=1)
os.write(1, b"%d " % sum(next(stream).observations.sum() for _ in range(9)))
os.waitpid(child, 0) if child else os._exit(0)
"""
    first, second = run_python(code).split()
    assert first == second
