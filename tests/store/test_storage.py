import itertools
import sys

import pytest

from rltask import ReplayStore
from tests.helpers import episode, numbers


def interrupt_at(line, action):
    """Runs `action`, with a Ctrl-C before its nth line in the store. Says whether that came."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return (
            trace
            if frame.f_globals["__name__"].startswith(
                ("rltask.store.", "rltask.kernel", "rltask.system")
            )
            else None
        )

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_interrupt_at_any_line_of_an_add_of_two_leaves_all_of_it_or_none(order):
    outcomes = set()
    for line in itertools.count():
        store = ReplayStore(n_replay_epochs=2, seed=0)
        for epoch in order:
            store.add(episode(epoch, 2), epoch)
        stream = store.slices(60, 2)
        next(stream)
        new = [episode(2, 2), episode(3, 2)]
        if not interrupt_at(line, lambda store=store, new=new: store.add(new, 2)):
            break
        held = numbers(store.trajectories())
        assert (store.epochs, held, store.n_steps) in [([0, 1], [0, 1], 4), ([1, 2], [1, 2, 3], 6)]
        assert set(next(stream).observations[:, 0] // 100) == set(held)
        outcomes.add(store.n_steps)
    assert outcomes == {4, 6}
