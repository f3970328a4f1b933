"""A draw in one call of the kernel, beside the same draw in two."""

import numpy as np
import pytest
from scipy import stats

from rltask import Ragged, ReplayStore
from rltask.samplers import Passes, Prioritized, Uniform
from rltask.views.streams import reader_of
from tests.helpers import assert_same, each_gather, write

SAMPLERS = Uniform(), Uniform("trajectory"), Uniform(newest=900), Prioritized()
VIEWS = {
    "plain": lambda store, n, **own: store.transitions(n, **own),
    "windows": lambda store, n, **own: store.transitions(n, n_step=3, next_step=True, **own),
    "stacks": lambda store, n, **own: store.transitions((n, 2), stack=3, **own),
    "slices": lambda store, n, **own: store.slices(n, 5, fields=["observations"], **own),
    "strides": lambda store, n, **own: store.slices(n, 4, stride=2, fields=["actions"], **own),
}


def played():
    """Returns a store that has evicted, of 40 writers whose episodes cross extents."""
    rng, store = np.random.default_rng(0), ReplayStore(max_replay_steps=3000, gamma=0.5, seed=0)
    writer, lead = store.writer(40), (20, 40)
    writer.reset({"x": np.zeros((40, 37), np.float32)})
    for _ in range(6):
        seen, ends = {"x": rng.random((*lead, 37), np.float32)}, rng.random(lead) < 0.05
        given = rng.integers(9, size=lead), rng.random(lead), seen
        writer.rollout(*given, terminated=ends, reset_observation=seen)
    keys = next(store.transitions(3000, sampler=Passes())).keys
    store.update_priorities(keys, rng.random(3000))
    return store


@pytest.mark.parametrize("view", VIEWS)
def test_one_call_gives_the_batch_of_two_in_both_kernels(view):
    def batches(_):
        store, drawn = played(), []
        for sampler in SAMPLERS:
            for n in (1, 33, 2100):
                one, two = (VIEWS[view](store, n, sampler=sampler, seed=n) for _ in range(2))
                assert reader_of(one)._direct
                reader_of(two)._direct = None
                assert_same(batch := next(one), next(two))
                drawn.append(batch)
        return drawn

    first, *others = each_gather(batches)
    for own in others:
        assert_same(own, first)


@pytest.mark.parametrize("n", [7, 300, 5000])
def test_an_update_is_the_same_whether_or_not_its_keys_are_the_last_draws(n):
    def next_batch(is_last):
        stream = (store := played()).transitions(n, sampler=Prioritized(), seed=0)
        keys = next(stream).keys
        if not is_last:
            next(store.transitions(n, sampler=Prioritized(), seed=1))
        store.update_priorities(keys, np.arange(n) % 11.0)
        return next(stream)

    assert_same(next_batch(True), next_batch(False))


def test_a_batch_that_cannot_be_built_takes_its_draw_back(gather):
    writer = (store := ReplayStore(seed=0)).writer()
    writer.reset(Ragged([1, 2, 3]))
    writer.step(0, 0, Ragged([1]))
    stream = store.transitions(4, ragged_size=2)
    before = stream.get_state()
    with pytest.raises(ValueError, match="ragged_size"):
        next(stream)
    assert stream.get_state() == before


@pytest.mark.parametrize("sampler", [Uniform(), Uniform("trajectory"), Prioritized()])
def test_items_are_independent_within_a_batch_and_between_batches(sampler):
    write(store := ReplayStore(seed=0), range(9), "terminated")
    stream = store.transitions(64, sampler=sampler)
    items = np.array([next(stream).observations for _ in range(500)])
    for a, b in ((items[:, ::2], items[:, 1::2]), (items[::2], items[1::2])):
        assert stats.chisquare(np.bincount((8 * a + b).ravel(), minlength=64)).pvalue > 0.001
