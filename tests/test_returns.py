import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rltask
from rltask.returns import discounted_returns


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
