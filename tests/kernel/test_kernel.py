from tests.helpers import run_python

DRAW = """
import os, sys, warnings
{setup}
import rltask
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        store = rltask.ReplayStore()
        store.add(rltask.Trajectory.from_arrays([1, 2], [3], [4]))
        batch = next(store.slices(1, 1))
print(store._core.kernel.__name__, batch.actions.item(), len(caught))
"""


def test_without_the_extension_the_fallback_serves_with_one_warning():
    setup = "os.environ.pop('RLTASK_NATIVE', 0); sys.modules['rltask.kernel._native'] = None"
    assert run_python(DRAW.format(setup=setup)).split() == ["rltask.kernel.fallback", "3", "1"]


def test_the_fallback_can_be_chosen_and_then_warns_of_nothing():
    setup = "os.environ['RLTASK_NATIVE'] = '0'"
    assert run_python(DRAW.format(setup=setup)).split() == ["rltask.kernel.fallback", "3", "0"]
