"""`interleave` trusts no argument, and leaves to Python what is not alike."""

import numpy as np
import pytest

from rltask.kernel import _native, fallback
from tests.helpers import assert_same

ROWS = np.array([2, 0]), np.array([1])


@pytest.mark.parametrize("kernel", [_native, fallback])
def test_only_like_members_are_joined(kernel):
    pairs, one, left = np.arange(6).reshape(2, 3), np.full((1, 3), 9), []
    members = [(pairs, one), (None, one), (None, None), (pairs[:, :0], one[:, :0])]
    members += [(pairs, one * 1.0), (pairs, one[:, :2]), (pairs[::-1], one), ({}, None)]
    members += [(pairs.astype(object), one.astype(object))]
    joined = kernel.interleave(tuple(zip(*members, strict=True)), ROWS, (3,), 1, left, [])
    whole = np.array([[3, 4, 5], [9, 9, 9], [0, 1, 2]])
    assert_same(joined, (whole, whole * (whole == 9), None, whole[:, :0], *[None] * 5))
    assert left == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    "bad",
    [
        {"rows": (np.array([3, 0]), ROWS[1])},
        {"rows": (np.array([-1, 0]), ROWS[1])},
        {"rows": (np.int32([2, 0]), ROWS[1])},
        {"rows": ROWS[:1]},
        {"shape": (4,)},
        {"shape": (2**40, 2**40)},
        {"shape": (-1, -3)},
        {"rank": -1},
        {"parts": ((np.ones(2),), ())},
        {"parts": ((np.ones(2),), [np.ones(1)])},
        {"parts": ()},
    ],
)
def test_the_c_refuses_what_would_take_it_outside_an_array(bad):
    good = {"parts": ((np.ones(2),), (np.ones(1),)), "rows": ROWS, "shape": (3,), "rank": 1}
    with pytest.raises((ValueError, IndexError)):
        _native.interleave(*(good | bad).values(), [], [])
