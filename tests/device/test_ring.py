import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import rltask
from rltask.device import RingBuffer

ROWS = np.arange(1, 13).reshape(4, 3)
MASKS = np.array([[1, 1, 0], [1, 0, 1], [0, 0, 0], [1, 1, 1]], bool)
AFTER = [
    ([1, 2, 0, 0, 0], 2, 2),
    ([1, 2, 4, 6, 0], 4, 4),
    ([1, 2, 4, 6, 0], 4, 4),
    ([11, 12, 4, 6, 10], 2, 5),
]


def plain(state):
    return tuple(member.tolist() for member in state)


def test_a_masked_insert_wraps_and_one_trace_serves_every_mask():
    ring = RingBuffer(5)
    state, insert = ring.init(0), jax.jit(ring.insert)
    for rows, mask, expected in zip(ROWS, MASKS, AFTER, strict=True):
        state = insert(state, rows, mask)
        assert plain(state) == expected
    assert insert._cache_size() == 1


def test_more_rows_than_fit_leave_the_last():
    ring = RingBuffer(3)
    assert plain(ring.insert(ring.init(0), np.arange(1, 6))) == ([4, 5, 3], 2, 3)


INSERT = jax.jit(RingBuffer(4).insert)


@settings(max_examples=50)
@given(st.lists(st.lists(st.booleans(), min_size=7, max_size=7), max_size=5))
def test_it_agrees_with_inserting_one_row_at_a_time(masks):
    state, data, n = RingBuffer(4).init(0), [0] * 4, 0
    for i, mask in enumerate(masks):
        rows = 10 * i + np.arange(1, 8)
        state = INSERT(state, rows, np.array(mask))
        for row in rows[mask]:
            data[n % 4], n = row, n + 1
    assert plain(state) == (data, n % 4, min(n, 4))


def test_it_runs_under_scan_and_vmap():
    ring = RingBuffer(5)

    def run(rows, key):
        state, _ = jax.lax.scan(
            lambda s, x: (ring.insert(s, *x), None), ring.init(0), (rows, MASKS)
        )
        return state.data, ring.size(state), ring.sample(state, key, 99)

    data, sizes, drawn = jax.vmap(run)(
        np.stack([ROWS, -ROWS]), jax.random.split(jax.random.PRNGKey(0))
    )
    assert (data[0].tolist(), (-data[1]).tolist(), sizes.tolist()) == (
        AFTER[-1][0],
        AFTER[-1][0],
        [5, 5],
    )
    assert set(drawn[1].tolist()) == set(data[1].tolist())


def test_draws_are_uniform_over_the_filled_slots_and_keep_rows_together():
    ring, x = RingBuffer(100), np.arange(1, 8)
    state = ring.insert(
        ring.init({"x": 0, "y": (np.zeros(2, np.uint8),)}), {"x": x, "y": (np.uint8([x, x]).T,)}
    )
    drawn = ring.sample(state, jax.random.PRNGKey(0), 7000)
    counts = np.bincount(drawn["x"])
    assert (counts[0], len(counts), stats.chisquare(counts[1:]).pvalue > 0.001) == (0, 8, True)
    assert (drawn["y"][0].dtype, (drawn["y"][0][:, 1] == drawn["x"]).all()) == (np.uint8, True)


def test_a_donated_state_is_updated_in_place():
    ring = RingBuffer(100_000)
    state, batch = ring.init(jnp.zeros(8)), (jnp.ones((4, 8)), jnp.ones(4, bool))
    insert, address = jax.jit(ring.insert, donate_argnums=0), state.data.unsafe_buffer_pointer()
    assert insert.lower(state, *batch).compile().memory_analysis().temp_size_in_bytes < 10_000
    assert insert(state, *batch).data.unsafe_buffer_pointer() == address


@pytest.mark.parametrize(
    ("batch", "mask", "message"),
    [
        ({"y": np.ones(2, int)}, None, "structure"),
        ({"x": np.ones((2, 3), int)}, None, r"rows of shape \(3,\)"),
        ({"x": np.full(2, 0.5)}, None, "does not hold"),
        ({"x": np.full(2, 2**40)}, None, "cut to 32 bits"),
        ({"x": np.ones(2, int)}, [True], "mask has shape"),
        ({"x": 1}, None, "first axis"),
    ],
)
def test_what_does_not_fit_is_refused(batch, mask, message):
    with pytest.raises(rltask.Error, match=message):
        RingBuffer(3).insert(RingBuffer(3).init({"x": 0}), batch, mask)
