"""What a ReplayStore and a ShardedStore both do. tests/real_ray runs all of it again, on shards."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

import rltask
from rltask import Hindsight, Ragged, ReplayStore, Trajectory
from rltask.device import prefetch
from rltask.samplers import Keys, Passes, Prioritized, Uniform
from tests.helpers import assert_same, episode, everything

LENGTHS = [90, 3, 7, 10]  # One shard gets the first, and the other the rest.
ENDS = np.cumsum(LENGTHS)
FIRST, END = np.repeat(ENDS - LENGTHS, LENGTHS), np.repeat(ENDS, LENGTHS)  # Of each step's episode.
STEPS = np.arange(110)


@pytest.fixture
def fresh():
    """Gives an empty store with some settings."""
    return lambda **options: ReplayStore(seed=0, **options)


def add_steps(store, start, stop, epoch=None):
    """Step i has the action i, achieves i + 1, and has 10 i as its extras' state."""
    at = np.arange(start, stop + 1)
    seen, extras = {"achieved_goal": at, "desired_goal": at * 0 - 1}, {"state": 10 * at[:-1]}
    store.add(Trajectory.from_arrays(seen, at[:-1], np.ones(stop - start), extras=extras), epoch)


def filled(store):
    for number, stop in enumerate(ENDS):
        add_steps(store, stop - LENGTHS[number], stop, epoch=number // 2)
    return store


def taken(stream, n):
    return list(itertools.islice(stream, n))


def assert_in_proportion(stream, odds):
    actions = np.concatenate([b.actions.reshape(5000, -1)[:, 0] for b in taken(stream, 8)])
    counts = np.bincount(actions, minlength=len(odds))
    assert not counts[odds == 0].any()
    expected = odds / odds.sum() * len(actions)
    assert stats.chisquare(counts[odds > 0], expected[odds > 0]).pvalue > 1e-4
    # A row's shard says nothing of the next row's, so a large batch can be split.
    pairs = (actions < LENGTHS[0]).reshape(-1, 2) @ [2, 1]
    if (table := np.bincount(pairs, minlength=4).reshape(2, 2)).all():
        assert stats.chi2_contingency(table).pvalue > 1e-4


def test_uniform_draws_have_the_odds_that_they_should(fresh):
    store = filled(fresh())
    for stream, odds in [
        (store.transitions(5000), STEPS >= 0),
        (store.transitions(5000, epochs=[-1]), STEPS >= 93),
        (store.transitions(5000, sampler=Uniform("trajectory")), 1 / (END - FIRST)),
        (store.transitions(5000, sampler=Uniform(newest=24)), STEPS >= 86),
        (store.transitions(5000, sampler=Uniform(newest=4)), STEPS >= 106),
        (store.slices(5000, 3), END - STEPS >= 3),
        (store.slices(5000, 5, starts="any", min_length=4), END - STEPS >= 4),
        (store.slices(5000, 3, starts="any", stride=4), (STEPS - FIRST) % 4 == 0),
        (store.slices(5000, 3, starts="fair"), 1 + 2 * (STEPS == FIRST)),
    ]:
        assert_in_proportion(stream, 1.0 * odds)


@pytest.mark.parametrize("factors", [(10, 1), (1, 10)])
def test_priorities_decide_odds_and_weights_and_new_steps_get_the_highest(fresh, factors):
    store = filled(fresh())
    keys, priorities = everything(store).keys, np.repeat(factors, [90, 20]) * (1 + STEPS % 3.0)
    store.update_priorities(keys, 1000)
    store.update_priorities(keys, priorities)
    add_steps(store, 110, 111)
    masses, sampler = np.append(priorities, 30) ** 0.7, Prioritized(0.7, 0.1)
    assert_in_proportion(stream := store.transitions(5000, sampler=sampler), masses)
    sampler.beta = 0.5
    batch = next(stream)
    assert batch.weights.dtype == np.float32
    np.testing.assert_allclose(batch.weights, (masses[batch.actions] / masses.min()) ** -0.5, 1e-6)
    store.update_priorities(everything(store).keys, 0)
    with pytest.raises(rltask.NotEnoughData, match="priority of zero"):
        next(stream)
    with pytest.raises(rltask.Error, match=r"priorities\[1\]=nan"):
        store.update_priorities(keys[:2], [1, np.nan])
    store.update_priorities(keys[95], 1)
    assert set(next(stream).actions) == {95}


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(), Passes()], ids=repr)
def test_slices_have_their_burn_in_stride_padding_and_first_state(fresh, sampler):
    store = filled(fresh(stack=2))
    options = {"starts": "any", "stride": 2, "burn_in": 3, "once": iter(["extras/state"])}
    batch = next(store.slices((2, 25), 4, sampler=sampler, **options))
    drawn = batch.actions[..., 3:4]
    steps = drawn + np.arange(-3, 4)
    mask = (steps >= FIRST[drawn]) & (steps < END[drawn])
    assert not ((drawn - FIRST[drawn]) % 2).any()
    assert drawn.min() < LENGTHS[0] <= drawn.max()
    np.testing.assert_array_equal(batch.mask, mask)
    np.testing.assert_array_equal(batch.actions, steps * mask)
    np.testing.assert_array_equal(
        batch.keys, everything(store).keys[steps * mask] * mask[..., None]
    )
    np.testing.assert_array_equal(batch.observations["achieved_goal"][..., 1], steps * mask)
    np.testing.assert_array_equal(
        batch.extras["state"], 10 * np.maximum(drawn - 3, FIRST[drawn])[..., 0]
    )


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(), Passes()], ids=repr)
def test_hindsight_gives_goals_from_the_future_of_a_rows_own_episode(fresh, sampler):
    store, reached = filled(fresh(gamma=0.5)), lambda achieved, desired, _: achieved == desired
    goals = Hindsight(reached, share=0.5, terminated=reached)
    batch = next(store.transitions(100, n_step=2, goals=goals, sampler=sampler))
    goal, steps = batch.observations["desired_goal"], batch.actions
    is_new = goal >= 0
    assert abs(is_new.sum() - 50) <= 1
    assert ((steps < goal) & (goal <= END[steps]))[is_new].all()
    assert len(set((goal - steps)[is_new])) > 5
    rewards = np.select([goal == steps + 1, goal == steps + 2], [1, 0.5])
    np.testing.assert_array_equal(batch.rewards[is_new], rewards[is_new])
    np.testing.assert_array_equal(batch.terminated[is_new], rewards[is_new] > 0)
    with pytest.raises(rltask.Error, match="reward function.*ZeroDivisionError"):
        next(store.transitions(9, goals=Hindsight(lambda *_: 1 / 0), sampler=sampler))


def test_passes_give_every_step_once_and_keys_stay_in_line(fresh):
    store = filled(fresh())
    batches = list(store.transitions(64, sampler=Passes(2)))
    assert [int(batch.mask.sum()) for batch in batches] == [64, 46] * 2
    seen = np.concatenate([batch.actions[batch.mask > 0] for batch in batches[:2]]).tolist()
    assert sorted(seen) == list(range(110)) != seen
    shares = [next(store.transitions(55, sampler=Passes(shard=(i, 2)))).actions for i in (0, 1)]
    assert sorted(np.ravel(shares)) == list(range(110))
    for stride, times in [(None, 1), (1, 3)]:
        [batch] = store.slices(200, 3, starts="fair", stride=stride, sampler=Passes())
        assert np.bincount(batch.actions[batch.mask > 0]).tolist() == [times] * 110
    keys = [*everything(store).keys[[95, 3]], [0, 0], [1, 255 << 24]]
    [batch] = store.transitions(5, sampler=Keys(keys))
    assert (batch.actions.tolist(), batch.mask.tolist()) == ([95, 3, 0, 0, 0], [1, 1, 0, 0, 0])


@pytest.mark.parametrize("fill", ["zeros", "edge"])
def test_read_stays_within_each_keys_own_trajectory(fresh, fill):
    store, chosen, offsets = filled(fresh()), np.array([[0], [92], [89], [100]]), np.arange(-2, 3)
    keys = everything(store).keys
    batch = store.read(keys[chosen], offsets, fill=fill, fields=iter(["actions", "present"]))
    steps = chosen + offsets
    nearest = steps.clip(FIRST[chosen], END[chosen] - 1)
    mask = nearest == steps
    np.testing.assert_array_equal(batch.mask, mask)
    np.testing.assert_array_equal(batch.actions, nearest * (mask | (fill == "edge")))
    np.testing.assert_array_equal(batch.present, mask | (steps == END[chosen]))
    np.testing.assert_array_equal(batch.keys, keys[nearest] * mask[..., None])
    assert (batch.rewards, store.read(keys[95]).actions.tolist()) == (None, 95)
    assert store.read(keys[:0]).actions.shape == (0,)
    store.remove_epoch(0)
    assert store.read([keys[0], keys[95], [1, 255 << 24]]).actions.tolist() == [0, 95, 0]
    with pytest.raises(rltask.Error, match="^fill='wrap'"):
        store.read(keys, fill="wrap")


def test_annotations_reach_all_steps_or_none_and_are_saved(fresh, tmp_path):
    store = filled(fresh())
    keys, states = everything(store).keys, 10.0 * STEPS
    store.annotate([[0, 0]], unheard=[1])
    store.save(tmp_path / "store.pkl")
    store.annotate(keys[[95, 95]], value=[[1, 2], [3, 4]])
    store.annotate(keys[[[1], [100]]], state=[[0.5], [7]])
    store.annotate(keys[2], value=[0.25, 0])
    values = np.zeros((110, 2))
    values[[2, 95]], states[[1, 100]] = [[0.25, 0], [3, 4]], [0.5, 7]
    for bad in ({"value": [1, 2]}, {"rewards": [1, 2]}, {"other": [1]}):
        with pytest.raises(rltask.Error, match=next(iter(bad))):
            store.annotate(keys[[0, 95]], state=[1, 1], **bad)
    store.save(tmp_path / "store.pkl")
    for held in (store, ReplayStore.load(tmp_path / "store.pkl")):
        assert_same(everything(held).extras, {"state": states, "value": values})
    add_steps(store, 110, 111)
    assert everything(store).extras["value"][-1].tolist() == [0, 0]
    assert store.memory_usage()["extras/value"] >= values.nbytes


def test_text_lists_and_absent_parts_come_in_their_rows(fresh):
    store = fresh()
    for n, reply, dtype in [(2, None, int), (0, 1, int), (3, 1, float), (1, None, int)]:
        seen = {"say": f"s{n}", "ids": Ragged(range(n)), "reply": reply, "x": dtype(n + 0.5)}
        (made := Trajectory(seen)).extend(n, None, 1, seen, terminated=True)
        store.add(made)
    drawn = next(store.transitions(20))
    for batch in (drawn, store.read(drawn.keys)):
        seen, ns = batch.observations, batch.actions.tolist()
        assert seen["say"].tolist() == [f"s{n}" for n in ns]
        assert seen["ids"].values.tolist() == [i for n in ns for i in range(n)]
        assert seen["reply_present"].tolist() == [n in (0, 3) for n in ns]
        assert seen["x"].tolist() == [n + 0.5 * (n == 3) for n in ns]
        assert (batch.rewards.flags.writeable, batch.rewards.ctypes.data % 64) == (True, 0)
    [batch] = store.transitions(5, sampler=Passes(shuffle=False), ragged_size=4)
    assert batch.observations["ids"].mask.sum(-1).tolist() == [2, 0, 3, 1, 0]


def test_windows_take_each_steps_own_discount(fresh):
    (store := fresh(gamma=1)).add([episode(1, 1), episode(2, 3, discounts=[0.5, -1, 0.25])])
    batch = everything(store, n_step=2, fields=["rewards", "discounts"])
    assert (batch.rewards.tolist(), batch.actions) == ([1, 1.5, 0, 1], None)
    assert batch.discounts.tolist() == [1, -0.5, -0.25, 0.25]


def test_a_stream_says_what_is_lacking_and_works_once_it_is_there(fresh):
    stream = (store := fresh()).slices(2, 4, min_length=4, epochs=[1])
    for steps, epoch, message in [(9, 0, "empty"), (2, 1, r"epochs \[0\]"), (4, 1, "min_length=4")]:
        with pytest.raises(rltask.NotEnoughData, match=message):
            next(stream)
        store.add(episode(steps, steps), epoch)
    assert next(stream).actions.tolist() == [[400, 401, 402, 403]] * 2


@pytest.mark.parametrize("kind", [Uniform, Prioritized, Passes, Keys])
def test_a_state_repeats_the_batches_of_a_prefetched_mix(fresh, kind):
    store, other = filled(fresh()), filled(ReplayStore(seed=1))
    sampler = Keys(everything(store).keys) if kind is Keys else kind()

    def mixed():
        return rltask.mix([store.transitions(10, sampler=sampler), other.transitions(4)])

    with prefetch(mixed()) as stream:
        taken(stream, 3)
        state, expected = stream.get_state(), jax.device_get(taken(stream, 3))
    (again := mixed()).set_state(state)
    for batch, wanted in zip(taken(again, 3), expected, strict=True):
        assert (batch.actions.tolist(), *batch.keys.flat) == (
            wanted.actions.tolist(),
            *wanted.keys.flat,
        )
    again.update_priorities(batch.keys, 0)
    left = next(store.transitions(5000, sampler=Prioritized())).actions
    assert set(STEPS) - set(left) == set(batch.actions[again.sources == 0])


def test_a_mix_that_fails_takes_the_draw_back(fresh):
    store = filled(fresh())
    state = (stream := store.transitions(8)).get_state()
    with pytest.raises(rltask.NotEnoughData):
        next(rltask.mix([stream, ReplayStore().transitions(1)]))
    assert stream.get_state() == state
    goals = Hindsight(lambda achieved, *_: achieved)
    with pytest.raises(rltask.Error, match="goals"):
        store.transitions(8, goals=goals).set_state(state)
