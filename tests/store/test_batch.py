"""Batches so large that a second thread helps with them."""

import concurrent.futures
import sys

import numpy as np
import pytest

import rltask
from rltask import ReplayStore, Stack, kernel
from rltask.store.drawing import plan
from tests.helpers import assert_same, each_gather, run_python


@pytest.fixture(autouse=True)
def shared(monkeypatch):
    monkeypatch.setattr(plan, "_SHARED_FROM", 0)
    monkeypatch.setattr(plan, "threads", lambda: 2)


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
