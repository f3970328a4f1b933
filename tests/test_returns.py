import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rltask
from rltask.returns import discounted_returns, gae, td_lambda


@given(st.lists(st.floats(-100, 100), max_size=30), st.floats(0, 1))
def test_each_return_is_the_discounted_sum_of_what_follows(rewards, gamma):
    naive = [sum(r * gamma**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
    np.testing.assert_allclose(discounted_returns(rewards, gamma), naive, rtol=1e-6, atol=1e-9)


def test_integer_rewards_give_float32_returns():
    expected = np.float32([2.71, 1.9, 1])
    np.testing.assert_array_equal(discounted_returns([1, 1, 1], 0.9), expected, strict=True)


def test_sums_are_accumulated_in_float64():
    assert discounted_returns(np.float32([-1e8, 1, 1e8]), 1)[0] == 1


@pytest.mark.parametrize(
    ("rewards", "gamma", "message"),
    [([1], 1.5, "gamma=1.5"), ([[1]], 1, "shape"), ([3e38, 3e38], 1, r"returns\[0\]")],
)
def test_bad_input_is_named(rewards, gamma, message):
    with pytest.raises(rltask.Error, match=message):
        discounted_returns(rewards, gamma)


ON_POLICY = {"gamma": 0.5, "mask": [[1, 1, 1, 1, 1]], "terminated": [[0, 0, 1, 0, 0]]}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_gae_stops_at_a_terminal_step_and_bootstraps_at_a_cut(wrap):
    arrays = np.array([[1, 2, 3, 4, 5]]), np.array([[2, 4, 2, 4, 6]]), np.array([10])
    advantages, targets = (wrap(functools.partial(f, **ON_POLICY)) for f in (gae, td_lambda))
    assert advantages(*arrays, lam=0.5).tolist() == [[0.8125, -0.75, 1, 4, 4]]
    assert targets(*arrays, lam=0.5).tolist() == [[2.8125, 3.25, 3, 8, 10]]
    assert targets(*arrays, lam=1.0).tolist() == [[2.75, 3.5, 3, 9, 10]]
    result = advantages(*arrays, lam=0.0)
    assert (result.tolist(), result.dtype) == ([[1, -1, 1, 3, 4]], np.float32)
    assert isinstance(result, jax.Array if wrap is jax.jit else np.ndarray)


@pytest.mark.parametrize("xp", [np, jax.numpy])
@pytest.mark.parametrize("terminated", [[0, 1, 0], [[0, 0, 0], [0, 1, 0], [0, 0, 0]]])
def test_nothing_is_read_from_padding_or_after_a_terminal_step(xp, terminated):
    rewards = xp.array([[4, 5, np.nan]] * 2 + [[np.nan] * 3])
    mask, last_values = ~np.isnan(rewards), [10, np.nan, np.nan]
    options = {"mask": mask, "terminated": terminated, "gamma": 0.5, "lam": 0.5}
    values = rewards + xp.array([0, 1, 0])
    assert gae(rewards, values, last_values, **options).tolist() == [
        [4, 4, 0],
        [2.75, -1, 0],
        [0] * 3,
    ]


@pytest.mark.parametrize("name", ["rewards", "values", "last_values", "mask", "terminated", "lam"])
def test_a_wrong_shape_is_named(name):
    good = dict.fromkeys(["rewards", "values", "mask", "terminated"], np.ones((2, 3)))
    with pytest.raises(ValueError, match=f"^{name}"):
        gae(**good | {"last_values": np.ones(2), "gamma": 1, "lam": 1, name: np.ones((2, 1, 1))})


@pytest.mark.parametrize("xp", [np, jax.numpy])
def test_a_masked_position_between_two_episodes_holds_the_final_states_value(xp):
    values, options = xp.array([[1.0, 1, 1, 100, 100, 7]]), {"gamma": 0.5, "lam": 1}
    options["mask"] = xp.array([[1, 1, 0, 1, 1, 0]])

    def advantages(terminated):
        given = xp.zeros((1, 6)), values, xp.array([100.0])
        return rltask.returns.gae(*given, terminated=xp.array(terminated), **options).tolist()

    assert advantages([False]) == [[-0.75, -0.5, 0, -75, -50, 0]]
    assert advantages([True]) == [[-0.75, -0.5, 0, -100, -100, 0]]
    assert advantages([[0, 1, 0, 0, 0, 0]]) == [[-1, -1, 0, -75, -50, 0]]


def test_a_flag_that_is_no_number_is_refused():
    with pytest.raises(rltask.Error, match="terminated is .* True or False"):
        rltask.returns.gae([[0]], [[0]], [0], mask=[[1]], terminated=[np.nan], gamma=1, lam=1)
