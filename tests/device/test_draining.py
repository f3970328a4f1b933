import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore
from rltask.device import TrajectoryRing, draining
from tests.device.test_trajectory_ring import KEY, endings_of, jitted, rollout
from tests.helpers import everything

RING, insert, sample = jitted(None)
GOES_ON = [[0], [0]]


def pieces(store):
    """Returns each trajectory's observations, first step and ending (1 terminated, 2 truncated)."""
    return sorted(
        (t.to_np().observations.tolist(), t.first_step, t.terminated + 2 * t.truncated)
        for t in store.trajectories()
    )


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 1), endings_of(1) | endings_of(3) | st.none()), max_size=14)
)
def test_episodes_of_two_states_stay_whole_unless_steps_were_overwritten(deeds):
    """A deed is a rollout for one of the states, or None for its drain."""
    store, states = ReplayStore(), [RING.init(0, 0)] * 2
    waiting, now, numbers = [[], []], [1, 1001], np.zeros((2, 2), int)
    expected, going = [], [{}, {}]
    for who, endings in [*deeds, (0, None), (1, None)]:
        if endings is not None:
            states[who] = insert(states[who], rollout(now[who], endings))
            for own in np.transpose(endings):
                waiting[who].append((now[who], numbers[who].tolist(), own.tolist()))
                now[who], numbers[who] = now[who] + 1, (numbers[who] + 1) * (own == 0)
            continue
        states[who] = RING.drain(states[who], store)
        while len(waiting[who]) > RING.capacity and going[who]:
            going[who].popitem()[1][2] = 2
        for t, own_numbers, own in waiting[who][-RING.capacity :]:
            for env, seen in enumerate([t, 100 + t]):
                if env not in going[who]:
                    expected.append(going[who].setdefault(env, [[seen], own_numbers[env], 0]))
                going[who][env][0].append(-seen if own[env] else seen + 1)
                if own[env]:
                    going[who].pop(env)[2] = 1 if own[env] & 1 else 2
        waiting[who] = []
    assert pieces(store) == sorted(map(tuple, expected))


@pytest.mark.usefixtures("gather")
@pytest.mark.parametrize("first", [7, 2**29 - 2, 2**30 - 2])
@pytest.mark.parametrize("is_empty", [True, False])
def test_a_long_episode_stays_whole_where_the_counters_run_out(first, is_empty, tmp_path):
    store = ReplayStore()
    if not is_empty:
        store.add(rltask.Trajectory.from_arrays(np.int32([998, 999]), np.int32([0]), [1]))
    state = RING.init(0, 0)._replace(next_numbers=jnp.int32([first] * 2), lap=jnp.uint32(2**32 - 1))
    for t in (1, 4):
        state = insert(state, rollout(t, [[0, 0, 0], [0, t // 4, 0]]))
        batch = sample(state, KEY)
        steps = np.diff(batch.observations, axis=1)[np.asarray(batch.mask)[:, 1:] > 0]
        assert (set(steps), batch.mask.sum(axis=1).max(), batch.step_numbers.min()) == ({1}, 3, 0)
        assert not ((batch.observations[:, 1:] == 106) & (batch.mask[:, 1:] > 0)).any()
        assert batch.step_numbers.max() == min(first + t + 1, 2**30 - 1)
        state = RING.drain(state, store)
    assert pieces(store)[:3] == [
        ([1, 2, 3, 4, 5, 6, 7], first, 0),
        ([101, 102, 103, 104, 105, -105], first, 1),
        ([106, 107], 0, 0),
    ]
    store.save(tmp_path / "s.pkl")
    for own in store, ReplayStore.load(tmp_path / "s.pkl"):
        batch = everything(own, stack=3)  # No stack reaches before the first step that is held.
        mine = batch.observations[:, -1] < 100
        assert batch.observations[mine].tolist() == [[t, t + 1, t + 2] for t in range(1, 5)]
        assert batch.step_numbers[mine].tolist() == list(range(first + 2, first + 6))


def test_states_that_look_alike_are_not_taken_for_each_other():
    store, states = ReplayStore(), [RING.init(0, 0)] * 2
    for t, order in enumerate([(0, 1), (1, 0), (1, 0)]):
        for who in order:
            steps = rollout(t, GOES_ON)._replace(rewards=np.full((2, 1), who))
            states[who] = RING.drain(insert(states[who], steps), store)
    assert [t.to_np().rewards.tolist() for t in store.trajectories()] == [[0] * 3] * 2 + [
        [1] * 3
    ] * 2


def test_another_store_a_second_drain_and_an_unflagged_reset_each_begin_new_trajectories():
    here, there = ReplayStore(), ReplayStore()
    state = RING.drain(insert(RING.init(0, 0), rollout(1, GOES_ON)), here)
    state = RING.drain(insert(state, rollout(2, GOES_ON)), there)
    full = insert(pickle.loads(pickle.dumps(state)), rollout(3, GOES_ON))
    for store in here, there, there:
        state = TrajectoryRing(2, 5).drain(full, store)
    RING.drain(insert(state, rollout(50, GOES_ON)), here)
    assert pieces(here)[:3] == [([1, 2], 0, 0), ([3, 4], 2, 2), ([50, 51], 3, 0)]
    assert pieces(there)[:2] == [([2, 3, 4], 1, 0), ([3, 4], 2, 0)]


def test_a_refused_drain_changes_nothing_and_a_new_epoch_cuts():
    store = ReplayStore()
    state = RING.drain(insert(RING.init(0, 0), rollout(1, [[0], [1]])), store)
    before, steps = pieces(store), rollout(2, GOES_ON)
    for bad in state, RING.init(0, 0):
        with pytest.raises(rltask.Error, match="finite"):
            RING.drain(insert(bad, steps._replace(rewards=np.array([[1], [np.nan]]))), store)
    assert pieces(store) == before
    RING.drain(insert(state, steps), store, epoch=1)
    first, second = (t for t in store.trajectories() if t.last_observation in (2, 3))
    assert (second.episode_id, second.first_step, first.truncated) == (first.episode_id, 1, False)


def test_it_goes_on_after_a_task_has_loaded_a_save(tmp_path):
    task = rltask.RLTask("CartPole-v1", [])
    state = RING.drain(insert(RING.init(0, 0), rollout(1, GOES_ON)), task.store)
    task.save_to_file(tmp_path / "task.pkl")
    task.init_from_file(tmp_path / "task.pkl")
    RING.drain(insert(state, rollout(2, GOES_ON)), task.store)
    assert pieces(task.store)[:2] == [([1, 2], 0, 2), ([2, 3], 1, 0)]


def test_states_that_never_come_back_hold_few_writers_and_no_store():
    store = ReplayStore()
    for t in range(draining._MAX_WRITERS + 3):
        RING.drain(insert(RING.init(0, 0), rollout(t, GOES_ON)), store)
    assert [t.truncated for t in store.trajectories()] == [True] * 6 + [False] * 32
    core = weakref.ref(store._core.storage.lanes)
    del store
    gc.collect()
    assert core() is None


def test_more_environments_than_can_stay_open_are_truncated(monkeypatch):
    monkeypatch.setattr(draining, "_MAX_ENVS", 1)
    store, state, steps = ReplayStore(), RING.init(0, 0), rollout(1, GOES_ON)
    with pytest.raises(rltask.Error, match="finite"):
        RING.drain(insert(state, steps._replace(rewards=np.array([[1], [np.inf]]))), store)
    RING.drain(insert(RING.drain(insert(state, steps), store), rollout(2, GOES_ON)), store)
    assert pieces(store) == [([1, 2], 0, 2), ([2, 3], 1, 2), ([101, 102], 0, 2), ([102, 103], 1, 2)]


def test_keys_from_before_a_drain_are_stale_and_later_ones_are_not():
    ring, insert, sample = jitted(1)
    state, update = insert(ring.init(0, 0), rollout(1, GOES_ON)), jax.jit(ring.update_priorities)
    stale = sample(state, KEY).keys
    state = insert(ring.drain(state, ReplayStore()), rollout(2, GOES_ON))
    assert update(state, stale, np.full((400, 3), 5)).highest == 1
    assert update(state, sample(state, KEY).keys, np.full((400, 3), 5)).highest == 5
