import numpy as np
import pytest
from scipy import stats

import rltask
from rltask import ReplayStore
from rltask.samplers import Prioritized
from tests.helpers import assert_same, distinct, episode, everything, names_in, write

pytestmark = pytest.mark.usefixtures("gather")


def filled(n, **options):
    """Returns a store of n steps whose observations count from 0, their keys, and the writer."""
    store = ReplayStore(seed=0, **options)
    writer = write(store, range(n + 1))
    return store, everything(store).keys, writer


def assert_draws(store, sampler, masses, weights):
    batch = next(store.transitions(20_000, sampler=sampler))
    items, first, counts = np.unique(batch.observations, return_index=True, return_counts=True)
    assert batch.weights[first] == pytest.approx(weights, abs=1e-6)
    assert items.tolist() == list(masses)
    expected = 20_000 * np.array(list(masses.values())) / sum(masses.values())
    assert stats.chisquare(counts, expected).pvalue > 0.001


def test_probabilities_and_weights_follow_the_updates():
    (store, keys, writer), sampler = filled(4, max_replay_steps=8), Prioritized(0.5, 0.5)
    assert_draws(store, sampler, dict(enumerate([1, 1, 1, 1])), [1, 1, 1, 1])
    store.update_priorities(keys, [1, 4, 9, 16])
    assert_draws(store, sampler, dict(enumerate([1, 2, 3, 4])), [1, 0.707107, 0.577350, 0.5])
    sampler.beta = 1
    assert_draws(store, sampler, dict(enumerate([1, 2, 3, 4])), [1, 1 / 2, 1 / 3, 1 / 4])
    sampler.beta, weights = 0.5, [0.447214, 0.707107, 0.577350, 1]
    store.update_priorities(keys[[0, 3]], [25, 1])
    assert_draws(store, sampler, dict(enumerate([5, 2, 3, 1])), weights)
    store.update_priorities(keys[1], 4)  # The highest so far does not fall.
    writer.step(4, 0, 5)
    assert_draws(store, sampler, dict(enumerate([5, 2, 3, 1, 5])), [*weights, 0.447214])


@pytest.mark.parametrize(
    ("alpha", "masses", "weights"), [(1, {1: 1, 3: 3}, [1, 1 / 3]), (0, {1: 1, 3: 1}, [1, 1])]
)
def test_a_zero_priority_is_never_drawn(alpha, masses, weights):
    store, keys, _ = filled(4)
    store.update_priorities(keys, [0, 1, 0, 3])
    assert_draws(store, Prioritized(alpha, 1), masses, weights)
    store.update_priorities(keys, 0)
    with pytest.raises(rltask.NotEnoughData, match="priority of zero"):
        next(store.transitions(1, sampler=Prioritized(alpha)))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_a_bad_priority_is_named_and_none_changes(bad):
    store, keys, _ = filled(2)
    with pytest.raises(rltask.Error, match=rf"priorities\[1\]={bad}"):
        store.update_priorities(keys, [5, bad])
    assert_draws(store, Prioritized(1, 1), {0: 1, 1: 1}, [1, 1])


@pytest.mark.parametrize(
    ("keys", "priorities"),
    [
        ([1, 2, 3], [1, 2, 3]),
        ([[1.0, 0]], [1]),
        ([[-1, 0]], [1]),
        ([[1, 0]] * 2, [1]),
        ([[1, 0]], ["a"]),
    ],
)
def test_keys_and_priorities_of_the_wrong_form_are_refused(keys, priorities):
    with pytest.raises(rltask.Error, match="keys|priorities"):
        filled(2)[0].update_priorities(keys, priorities)


def test_the_last_of_a_repeated_key_counts_and_padding_and_foreign_keys_do_not():
    store, keys, _ = filled(2)
    others = np.uint32([[0, 0], [3, 0], [999, 0], [2**32 - 1, 2**32 - 1]])  # The second is no step.
    store.update_priorities(
        np.concatenate([keys[[0, 0]], others]).reshape(2, 3, 2), [[9, 2, 9], [9, 9, 9]]
    )
    assert_draws(store, Prioritized(1, 1), {0: 2, 1: 1}, [0.5, 1])


def test_an_update_for_a_step_that_has_left_changes_nothing():
    store, keys, writer = filled(1, max_replay_steps=2)
    next(store.transitions(1, sampler=Prioritized()))
    for t in (1, 2):
        writer.step(t, 0, t + 1)
    store.update_priorities(keys, [100])
    assert_draws(store, Prioritized(1, 1), {1: 1, 2: 1}, [1, 1])
    writer.step(3, 0, 4)
    assert_draws(store, Prioritized(1, 1), {2: 1, 3: 1}, [1, 1])


def test_prioritized_slices_stay_within_their_episodes():
    store = ReplayStore()
    for start, steps in ((0, 2), (2, 1), (3, 3), (6, 3), (9, 1)):
        write(store, range(start, start + steps + 1), "terminated")
    store.update_priorities(everything(store).keys[5], 1e6)
    batch = next(store.slices(200, 3, min_length=3, sampler=Prioritized()))
    assert distinct(batch.observations) == [[3, 4, 5], [6, 7, 8]]


def test_sums_do_not_drift():
    (store, keys, _), rng = filled(300), np.random.default_rng(0)
    stream = store.transitions(500, sampler=Prioritized(1, 1))
    next(stream)
    for _ in range(200):
        store.update_priorities(rng.choice(keys, 50), 10 ** rng.uniform(-30, 30, 50))
    store.update_priorities(keys, np.where(np.arange(300) == 77, 1e-30, 0))
    batch = next(stream)
    assert (distinct(batch.observations), distinct(batch.weights)) == ([77], [1])


def test_priorities_are_saved_in_a_file_of_their_own(tmp_path):
    store, keys, writer = filled(600, max_replay_steps=500)
    writer.reset(0)
    del writer
    store.update_priorities(keys, np.arange(500))
    store.save(tmp_path / "s.pkl")
    store.update_priorities(keys[:9], 900)
    store.save(tmp_path / "s.pkl")
    assert names_in(tmp_path) == {"s.pkl", "s_epoch0.pkl", "s_priorities.1.pkl"}
    stores = [store, ReplayStore.load(tmp_path / "s.pkl")]
    for each in stores:
        write(each, range(400))
    assert_same(*(next(each.transitions(99, sampler=Prioritized())) for each in stores))


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"alpha": 5}, {"beta": 2}, {"beta": None}], ids=str
)
def test_a_bad_exponent_is_named(options):
    with pytest.raises(rltask.Error, match=f"{next(iter(options))}="):
        Prioritized(**options)


@pytest.mark.parametrize(("others", "expected"), [(0.25, 0.25), (0, 1)])
def test_a_new_step_gets_the_highest_priority_still_held_or_1(gather, others, expected):
    store = ReplayStore(max_replay_steps=600)
    store.add(episode(0, 600))
    store.update_priorities(everything(store).keys, [1e9] + [others] * 599)
    store.add(episode(10, 2))
    store.update_priorities(everything(store).keys[-1], 0.125)
    batch = next(store.transitions(20_000, sampler=Prioritized(alpha=1, beta=1)))
    assert set(batch.weights[batch.actions == 1000].tolist()) == {0.125 / expected}
