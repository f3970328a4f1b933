"""The tests of both stores, on shards, and those of drawing ahead."""

import contextlib
import dataclasses
import random
import signal
import threading

import jax
import numpy as np
import pytest

import rltask
from rltask import Hindsight, Ragged, ReplayStore, Trajectory
from rltask.checkpoint.files import paths
from rltask.device import prefetch
from rltask.distributed import ShardLost
from rltask.samplers import Prioritized, Uniform, Weighted
from tests import test_stores
from tests.checkpoint.test_interrupts import on_alarm
from tests.helpers import assert_same, everything
from tests.real_ray.helpers import kill
from tests.test_stores import STEPS, add_steps, assert_in_proportion, filled, taken

globals().update({name: test for name, test in vars(test_stores).items() if name[:5] == "test_"})


Pair = dataclasses.make_dataclass("Pair", ["first", "second"])  # The shards need not import it.
jax.tree_util.register_dataclass(Pair)


@pytest.fixture
def waits(actors, monkeypatch):
    """Lists the draws that were not in flight."""
    calls, ask = [], actors._shards.ask

    def noting(method, *arguments):
        calls.extend([method] * (method == "draw"))
        return ask(method, *arguments)

    monkeypatch.setattr(actors._shards, "ask", noting)
    return calls


def test_what_shards_cannot_do_is_refused_by_name(fresh):
    store, lock = filled(fresh()), threading.Lock()
    for name in ("packed", "queue", "writer", "trajectories"):
        with pytest.raises(rltask.Error, match=rf"no {name}\(\)\. \w"):
            getattr(store, name)(1, 1)
    assert {
        name for name in dir(ReplayStore) if not hasattr(store, name) and name[0] != "_"
    } == set()
    with pytest.raises(ValueError, match="^sampler=Weighted.*Use a ReplayStore"):
        store.transitions(1, sampler=Weighted(lambda items: items.steps))
    with pytest.raises(ValueError, match="^goals=.*cannot be pickled"):
        store.transitions(1, goals=Hindsight(lambda *_: lock))
    with pytest.raises(ValueError, match="^draw_ahead=-1"):
        store.draw_ahead = -1


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()], ids=repr)
def test_drawing_ahead_changes_no_batch_of_a_store_that_does_not_change(fresh, waits, sampler):
    goals, runs = Hindsight(lambda achieved, desired, _: achieved - desired), []
    for ahead in (0, 1, 5):
        store = filled(fresh(ahead))
        store.update_priorities(everything(store).keys, 1.0 + STEPS)
        streams = [store.transitions(n, sampler=sampler, goals=goals) for n in (1, 8)]
        waits.clear()
        runs.append(taken(mixed := rltask.mix(streams), 6))
        state = mixed.get_state()
        runs[-1] += taken(mixed, 6)
        assert len(waits) == (6 if ahead else 24)
        mixed.set_state(state)
        assert_same(taken(mixed, 6), runs[-1][6:])
        runs[-1] += [next(streams[i]) for i in (0, 0, 0, 1, 0, 1, 1)]
    assert_same(runs[1:], runs[:1] * 2)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_batches_that_travel_together_come_apart_with_any_values(fresh, shape):
    runs = []
    for ahead in (0, 4):
        store = fresh(ahead)
        for n in range(4):
            seen = {"say": f"s{n}", "ids": Ragged(range(n), [0.5] * n), "no": None, "none": {}}
            seen["nest"] = Pair(Ragged([n] * n), (n, [1.5 * n]))
            (made := Trajectory(seen)).extend(n, None, 1, seen, terminated=True)
            store.add(made)
        runs.append([taken(store.slices(shape, 2, ragged_size=size), 8) for size in (None, 3)])
        runs[-1].append(taken(store.transitions(shape), 8))
    assert_same(*runs)


def test_a_batch_in_flight_has_the_odds_and_weights_of_one_recent_moment(fresh, waits):
    store = filled(fresh(ahead := 4))
    stream, ages = store.transitions(2000, sampler=Prioritized(1, 1)), []
    keys = everything(store).keys
    store.update_priorities(keys, 0)
    for t in range(20):  # At moment t, step t has all the first shard's odds, and they grow.
        store.update_priorities(keys[[max(t - 1, 0), t, 100]], [0, t + 1, 10])
        batch = next(stream)
        moment, other = np.unique(batch.actions)
        ages.append(t - moment)
        is_own = batch.actions == moment
        assert (other, is_own.mean()) == (
            100,
            pytest.approx((moment + 1) / (moment + 11), abs=0.04),
        )
        priorities = np.where(is_own, moment + 1, 10)
        np.testing.assert_allclose(batch.weights, priorities.min() / priorities, 1e-6)
    assert (min(ages), max(ages), len(waits)) == (0, ahead, 2)


def test_new_steps_are_drawn_with_the_highest_priority_of_all_shards_in_time(fresh, waits):
    store = filled(fresh(4, n_replay_epochs=2))
    stream = store.transitions(5000, sampler=Prioritized(1, 1))
    taken(stream, 3)
    store.update_priorities(everything(store).keys[0], 50)
    add_steps(store, 110, 112)
    taken(stream, 4)
    assert_in_proportion(stream, np.concatenate([[50], np.ones(109), [50, 50]]))
    add_steps(store, 112, 113, epoch=3)
    assert (set(taken(stream, 5)[-1].actions), len(waits)) == ({112}, 2)
    store.remove_epoch(3)
    with pytest.raises(rltask.NotEnoughData, match="empty"):
        taken(stream, 5)


def test_prefetch_and_a_ratio_go_by_the_batches_taken_and_not_by_those_in_flight(fresh):
    store = filled(fresh(8))
    with prefetch(store.transitions(10)) as stream:
        taken(stream, 3)
        state, expected = stream.get_state(), jax.device_get(taken(stream, 3))
    (again := store.transitions(10)).set_state(state)
    assert_same([b.keys for b in taken(again, 3)], [b.keys for b in expected])
    with contextlib.closing(store.limit_ratio(1, min_steps=110, slack=50, timeout=0.05)):
        assert len(taken(again, 5)) == 5
        with pytest.raises(rltask.Error):
            next(again)
        add_steps(store, 110, 120)
        assert next(again).mask.all()


def learn(store, stream, n):
    """Returns the batches of a learner whose every update changes the odds."""
    batches = []
    for t in range(n):
        batches.append(batch := next(stream))
        store.update_priorities(batch.keys, 1.0 + (batch.actions + t) % 7)
        if t % 4 == 3:
            add_steps(store, 200 + 5 * t, 205 + 5 * t)
    return batches


def test_a_seeded_run_repeats_and_goes_on_alike_after_a_load(fresh, tmp_path):
    runs, path = [], tmp_path / "store.pkl"
    for _ in range(2):
        store = filled(fresh(4, max_replay_steps=115))
        runs.append(learn(store, stream := store.transitions(16, sampler=Prioritized()), 11))
    assert_same(*runs)
    store.save(path)
    expected = learn(store, stream, 11)
    store.take_up(paths.resolve(path))
    assert_same(learn(store, store.transitions(16, sampler=Prioritized()), 11), expected)


def test_a_handler_may_save_at_any_moment_of_a_learners_loop(fresh, tmp_path):
    store, chance, saves = filled(fresh(4)), random.Random(0), []
    stream, keys = store.transitions(16, sampler=Prioritized()), everything(store).keys

    def handle(*_):
        saves.append(store.save(tmp_path / "store.pkl"))
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-3, 0.05) * (len(saves) < 15))

    with on_alarm(handle):
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
        while len(saves) < 15:
            batch = next(stream)
            np.testing.assert_array_equal(batch.keys, keys[batch.actions])
            store.update_priorities(keys, np.equal(STEPS, len(saves)))
    store.update_priorities(keys, STEPS == 99)
    store.save(tmp_path / "store.pkl")
    loaded = ReplayStore.load(tmp_path / "store.pkl").transitions(9, sampler=Prioritized())
    assert {*next(loaded).actions, *next(stream).actions} == {99}


def test_updates_that_no_draw_takes_along_are_sent_all_the_same(fresh):
    store = filled(fresh())
    keys = everything(store).keys
    for _ in range(3):
        store.update_priorities(np.tile(keys, (2000, 1)), np.tile(STEPS == 95, 2000))
    assert len(store._updates._waiting) <= 1
    assert set(next(store.transitions(50, sampler=Prioritized())).actions) == {95}


def test_a_death_with_requests_in_flight_gives_only_right_rows(fresh, tmp_path):
    store = filled(fresh(6))
    store.save(tmp_path / "store.pkl")
    add_steps(store, 110, 120)
    stream, keys = store.transitions(400, sampler=Prioritized()), everything(store).keys
    batches = taken(stream, 3)
    kill(store._shards.actors[1])
    with pytest.warns(ShardLost, match="Shard 1.*lost 10 steps"):  # noqa: PT031
        for _ in range(7):
            batches.append(next(stream))
            store.update_priorities(batches[-1].keys, 1)
    for batch in batches:
        assert batch.mask.all()
        np.testing.assert_array_equal(batch.next_observations["achieved_goal"], batch.actions + 1)
        np.testing.assert_array_equal(batch.keys, keys[batch.actions])
    assert set(np.concatenate([batch.actions for batch in taken(stream, 8)])) == set(STEPS)
