import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import rltask
from rltask import ReplayStore
from rltask.device import Rollout, TrajectoryRing
from tests.helpers import distinct, everything

KEY = jax.random.PRNGKey(0)


def rollout(first, endings):
    """Step t of environment e observes 100 * e + t, from t = first. Its next one is minus that."""
    endings = np.array(endings)
    seen = 100 * np.arange(len(endings))[:, None] + first + np.arange(endings.shape[1])
    following = np.where(endings > 0, -seen, seen + 1)
    return Rollout(seen, 2 * seen, np.ones(seen.shape), following, endings & 1, endings & 2)


@functools.cache
def jitted(alpha):
    ring = TrajectoryRing(2, 5, alpha)
    return (
        ring,
        jax.jit(ring.insert),
        jax.jit(functools.partial(ring.sample, batch_size=400, length=3)),
    )


def endings_of(time):
    row = st.lists(st.sampled_from([0, 0, 0, 1, 2, 3]), min_size=time, max_size=time)
    return st.lists(row, min_size=2, max_size=2)


@settings(max_examples=60)
@given(st.lists(endings_of(1) | endings_of(3), max_size=6), st.sampled_from([None, 1]))
def test_slices_stop_at_an_ending_and_at_the_newest_step(rollouts, alpha):
    (ring, insert, sample), endings = jitted(alpha), np.zeros((2, 1), int)
    state = ring.init(0, 0)
    for new in rollouts:
        state, endings = insert(state, rollout(endings.shape[1], new)), np.hstack([endings, new])
    expected, end = [], endings.shape[1]
    for env in range(2):
        for first in range(max(end - 5, 1), end):
            last = next(
                t for t in range(first, end) if endings[env, t] or t in (end - 1, first + 2)
            )
            seen, ending = list(range(100 * env + first, 100 * env + last + 1)), endings[env, last]
            expected.append(
                [
                    *[*seen, 0, 0][:3],
                    len(seen),
                    -seen[-1] if ending else seen[-1] + 1,
                    ending & 1,
                    ending == 2,
                ]
            )
    batch = sample(state, KEY)
    columns = [
        batch.observations,
        batch.mask.sum(1),
        batch.last_observations,
        batch.terminated.sum(1),
        batch.truncated.sum(1),
    ]
    assert distinct(np.column_stack(columns)) == (expected or [[0] * 7])
    assert (batch.actions == 2 * batch.observations).all()
    assert (distinct(batch.weights), ring.size(state)) == ([bool(expected)], len(expected))


@functools.partial(jax.jit, static_argnums=0)
def many_steps(ring, state):
    return ring.sample(state, KEY, 20_000, 1, beta=0.5)


def keys_by_observation(ring, state):
    batch = jax.device_get(many_steps(ring, state))
    return batch.keys[np.unique(batch.observations, return_index=True)[1], 0]


def assert_draws(ring, state, masses):
    batch = jax.device_get(many_steps(ring, state))
    items, first, counts = np.unique(batch.observations, return_index=True, return_counts=True)
    q = np.array(list(masses.values()))
    assert items.tolist() == list(masses)
    assert batch.weights[first].tolist() == pytest.approx((q / q.min()) ** -0.5)
    assert stats.chisquare(counts, 20_000 * q / q.sum()).pvalue > 0.001


@pytest.mark.parametrize("capacity", [5, 300])
def test_priorities_follow_the_updates_and_new_steps_get_the_highest(capacity):
    ring = TrajectoryRing(1, capacity, alpha=0.5)
    insert, update = jax.jit(ring.insert), jax.jit(ring.update_priorities)
    state = insert(ring.init(0, 0), rollout(0, [[0] * 4]))
    keys = keys_by_observation(ring, state)
    state = update(state, keys, np.float32([1, 4, 9, 16]))
    assert_draws(ring, state, {0: 1, 1: 2, 2: 3, 3: 4})
    state = update(state, keys[np.array([0, 3, 3, 1])], np.float32([25, 99, 1, 0]))
    assert_draws(ring, insert(state, rollout(4, [[0]])), {0: 5, 2: 3, 3: 1, 4: 5})


def test_bad_priorities_are_skipped_and_counted_and_stale_keys_ignored():
    ring = TrajectoryRing(1, 3, alpha=1)
    state = ring.insert(ring.init(0, 0), rollout(0, [[0] * 3]))
    keys = keys_by_observation(ring, state)
    state = ring.insert(state, rollout(3, [[0]]))
    given_keys = jnp.concatenate([keys[np.array([0, 1, 2, 2, 2])], jnp.uint32([[0, 0], [9, 1]])])
    state = jax.jit(ring.update_priorities)(
        state, given_keys, np.float32([100, 5, np.nan, np.inf, -1, 100, 100])
    )
    assert (state.skipped, state.highest) == (3, 5)
    assert_draws(ring, state, {1: 5, 2: 1, 3: 1})
    nothing = ring.update_priorities(state, keys_by_observation(ring, state), np.zeros(3))
    assert not many_steps(ring, nothing).mask.any()


def test_it_is_emptied_into_a_store_with_its_endings_and_goes_on(tmp_path):
    ring, store = TrajectoryRing(2, 4, alpha=1), ReplayStore()
    state = ring.insert(ring.init(0, 0), rollout(1, [[0, 0, 1], [2, 0, 0]]))
    state = ring.drain(ring.insert(state, rollout(4, [[0, 0], [0, 2]])), store)
    assert (ring.size(state), ring.sample(state, KEY, 9, 2).mask.sum()) == (0, 0)
    ring.drain(ring.insert(state, rollout(6, [[1], [0]])), store)
    store.save(tmp_path / "s.pkl")
    held = ReplayStore.load(tmp_path / "s.pkl").trajectories()
    assert [
        (t.to_np().observations.tolist(), t.first_step, t.terminated, t.truncated) for t in held
    ] == [
        ([2, 3, -3], 1, True, False),
        ([102, 103, 104, 105, -105], 0, False, True),
        ([4, 5, 6, -6], 0, True, False),
        ([106, 107], 0, False, True),  # A save truncates what is open.
    ]
    assert everything(store).actions.tolist() == [2 * o for o in everything(store).observations]


@pytest.mark.parametrize("alpha", [None, 0.5])
def test_it_runs_under_scan_and_vmap_and_a_donated_state_is_not_copied(alpha):
    ring, steps = TrajectoryRing(2, 50_000, alpha), rollout(1, [[0, 1], [0, 0]])

    def step(state, key):
        state = ring.insert(state, steps)
        batch = ring.sample(state, key, 8, 2)
        state = ring.update_priorities(state, batch.keys, batch.rewards) if alpha else state
        return state, batch.observations

    def run(state, key):
        return jax.lax.scan(step, state, jax.random.split(key, 3))

    states, drawn = jax.vmap(lambda key: run(ring.init(0, 0), key))(jax.random.split(KEY))
    assert (states.size.tolist(), distinct(drawn[..., 0].ravel())) == ([6, 6], [1, 2, 101, 102])
    compiled = jax.jit(run, donate_argnums=0).lower(ring.init(0, 0), KEY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


def test_a_rollout_that_does_not_fit_is_refused():
    ring = TrajectoryRing(2, 3)
    state, good = ring.init(0, 0), rollout(0, [[0], [0]])
    for bad, message in [
        (rollout(0, [[0]]), "n_envs=2"),
        (rollout(0, [[0] * 4] * 2), "capacity=3"),
        (good._replace(rewards=np.ones(2)), r"rewards has shape \(2,\)"),
        (good._replace(actions=good.rewards), "does not hold"),
        (tuple(good), "Rollout"),
    ]:
        with pytest.raises(rltask.Error, match=message):
            ring.insert(state, bad)
    with pytest.raises(rltask.Error, match="alpha=None"):
        ring.update_priorities(state, np.zeros((1, 2)), np.zeros(1))


def test_a_state_that_is_not_its_own_and_a_traced_size_are_refused():
    ring = TrajectoryRing(2, 3)
    state, rows = ring.init(0, 0), rltask.device.RingBuffer
    for misuse, message in [
        (lambda: TrajectoryRing(2, 4).sample(state, KEY, 1, 1), r"room for \[2, 3\]"),
        (lambda: rows(8).insert(rows(4).init(0), np.arange(6)), r"room for \[4\]"),
        (lambda: jax.jit(lambda s: ring.drain(s, ReplayStore()))(state), "outside jit"),
        (lambda: jax.jit(ring.sample)(state, KEY, 1, 1), "Make sizes static"),
    ]:
        with pytest.raises(rltask.Error, match=message):
            misuse()


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from([1, 3, 5]) | st.tuples(st.integers(0, 4), st.sampled_from([0, 0.5, 1e9])),
        max_size=8,
    )
)
def test_a_new_step_gets_the_highest_priority_still_held(deeds):
    (ring, insert, _), held, now = jitted(1), {}, 0  # By time, of the first environment's steps.
    state = ring.init(0, 0)
    for deed in deeds:
        if isinstance(deed, int):
            state, now = insert(state, rollout(now, np.zeros((2, deed), int))), now + deed
            held = {t: priority for t, priority in held.items() if t >= now - 5}
            held |= dict.fromkeys(range(now - deed, now), max(held.values(), default=0) or 1)
        elif (t := now - 1 - deed[0]) in held:
            keys = np.uint32([[5 * env + t % 5, 1 + t // 5] for env in range(2)])
            state, held[t] = ring.update_priorities(state, keys, np.full(2, deed[1])), deed[1]
    assert {t: float(state.masses.leaves[t % 5]) for t in held} == held


def test_typed_keys_are_stored_and_drained_as_their_data():
    keys, ring, store = (
        jax.random.split(jax.random.key(0), (1, 2)),
        TrajectoryRing(1, 2),
        ReplayStore(),
    )
    state = ring.init(0, 0, extras={"key": keys[0, 0]})
    state = jax.jit(ring.insert)(state, rollout(0, [[0, 1]])._replace(extras={"key": keys}))
    batch = ring.sample(state, KEY, 4, 2)
    assert (batch.extras["key"][:, 0] == keys[0, batch.observations[:, 0]]).all()
    ring.drain(state, store)
    assert everything(store).extras["key"].tolist() == jax.random.key_data(keys[0]).tolist()
    rows = rltask.device.RingBuffer(1)
    assert rows.sample(rows.insert(rows.init(keys[0, 0]), keys[0]), KEY, 1)[0] == keys[0, 1]
    with pytest.raises(rltask.Error, match="does not hold"):
        rows.insert(rows.init(0), keys[0])
