import functools
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rltask.checkpoint.format import pickles, unpickling

PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
)


@given(PLAIN)
def test_it_reads_what_python_writes(value):
    value = [value, value, bytes(70_000), 2**3000]
    for data in (pickle.dumps(value, 5), pickles.push(value) + pickle.STOP):
        assert repr(unpickling.loads(data)) == repr(value)


def looped():
    held = []
    held.append(held)
    return held


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.BINBYTES8 + (2**60).to_bytes(8, "little"), "past its end"),
        (b"})" + pickle.TUPLE1 * 500_000 + b"Ns.", "keys"),
        (b")" + pickle.TUPLE1 * 500_000 + b".", "128 deep"),
        (pickle.dumps(functools.reduce(lambda x, _: [x, x], range(60), 0), 5), "32 times"),
        (pickle.dumps([bytes(10_000)] * 1000, 5), "32 times"),
        (pickle.dumps(looped(), 5), "128 deep"),
        (pickle.LONG_BINGET + b"\xff\xff\xff\x7f.", "not a whole pickle"),
        (pickle.dumps(print, 5), "refused"),
    ],
    ids=range(8),
)
def test_a_pickle_beyond_the_limits_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        unpickling.loads(data)
