"""Whole draws: both kernels give the same bytes, and what a stream keeps between them."""

import numpy as np

from rltask import ReplayStore, Stack
from rltask.samplers import Prioritized, Uniform
from tests.helpers import assert_same, episode


def side_by_side(n_envs, steps, **options):
    """Yields a store after each step of a writer of many environments."""
    store, rng = ReplayStore(seed=0, **options), np.random.default_rng(0)
    with store.writer(n_envs) as writer:
        writer.reset(rng.random((n_envs, 3), "f4"))
        for _ in range(steps):
            writer.step(rng.random((n_envs, 2)), rng.random(n_envs), rng.random((n_envs, 3), "f4"))
            yield store


def test_both_kernels_draw_the_same_batches_from_many_lanes(monkeypatch):
    drawn = {"1": [], "0": []}
    for native, batches in drawn.items():
        monkeypatch.setenv("RLTASK_NATIVE", native)
        for t, store in enumerate(side_by_side(20, 70, max_replay_steps=900)):
            if t % 14 == 13:
                batches += [
                    next(store.transitions(70, n_step=3, next_step=True)),
                    next(store.slices(50, 9, sampler=Uniform(by="trajectory"))),
                    next(store.slices(9, 5, stack=Stack(3), sampler=Uniform(newest=300))),
                    next(store.transitions((2, 150), sampler=Prioritized())),
                ]
                store.update_priorities(batches[-1].keys, batches[-1].rewards)
    assert_same(*drawn.values())


def test_no_batch_is_written_over_a_view_that_is_still_held():
    store = ReplayStore(seed=0)
    store.add(episode(0, 90))
    stream, held = store.transitions(8), []
    for turn in range(30):
        view = next(stream).observations[2:]
        if turn % 3 == 0:
            held.append((memoryview(view), view.tolist()))
    assert [view.tolist() for view, _ in held] == [values for _, values in held]


def test_short_lanes_leave_few_slots_of_priorities_unused():
    *_, store = side_by_side(300, 60)
    next(store.transitions(1, sampler=Prioritized()))
    assert len(store._core.priorities.values) < 1.5 * store.n_steps
