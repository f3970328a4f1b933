import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore
from rltask.store.columns import blocks
from tests.helpers import assert_same, contents, each_gather, everything

FLAGS = st.lists(st.sampled_from([False, False, True]), min_size=3, max_size=3)
CHANGES = st.lists(st.tuples(st.sampled_from("sssr"), FLAGS, FLAGS, st.integers(0, 1)), max_size=25)


def in_order(store):
    """Evicting after each environment's step, not after all, can make a trajectory begin anew."""
    return {
        e: sorted(held, key=lambda t: t[0].observations["x"][0])
        for e, held in contents(store).items()
    }


@settings(max_examples=60)
@given(CHANGES, st.sampled_from([None, 2, 9]), st.sampled_from([None, 2]))
def test_a_vector_writer_stores_what_single_writers_do(changes, max_steps, keep):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST_BLOCK", 100)
        options = {"max_replay_steps": max_steps, "n_replay_epochs": keep, "stack": 3}
        stores, plain = each_gather(lambda _: ReplayStore(**options)), ReplayStore(**options)
        vectors, singles = [s.writer(3) for s in stores], [plain.writer() for _ in range(3)]
        ended, epoch = np.zeros(3, bool), 0
        for t, (kind, first, second, jump) in enumerate([("r", [True] * 3, None, 0), *changes]):
            seen, epoch = (
                {"x": 10 * t + np.arange(3), "text": [f"{t} {i}" for i in range(3)]},
                epoch + jump,
            )
            starts = np.array(first) if kind == "r" else ended
            for writer in vectors:
                if kind == "r":
                    writer.reset(seen, mask=first)
                else:
                    flags = {"terminated": first & ~ended, "truncated": second & ~ended}
                    writer.step(seen["text"], 1.0 * ~ended, seen, epoch=epoch, **flags)
            for i, writer in enumerate(singles):
                one = {key: value[i] for key, value in seen.items()}
                if starts[i]:
                    writer.reset(one)
                elif kind == "s":
                    writer.step(
                        one["text"], 1, one, epoch=epoch, terminated=first[i], truncated=second[i]
                    )
            ended = ~starts & (ended if kind == "r" else np.logical_or(first, second))
            for store in stores:
                assert_same(in_order(store), in_order(plain))


def test_one_environments_mistake_stores_nothing_of_any(gather):
    store = ReplayStore()
    writer = store.writer(2)
    with pytest.raises(rltask.Error, match="Reset every environment first"):
        writer.reset([0, 10], mask=[True, False])
    writer.reset([0, 10])
    writer.step([0, 0], [1, 1], [1, 11], terminated=[False, True])
    for change, message in [
        ({"reward": [1, 1]}, "Environment 1 has ended.*reset"),
        ({"reward": [np.inf, 0]}, "Environment 0 is given a reward of inf"),
        ({"reward": 1}, r"reward is 1, but it must have shape \(2,\)"),
        ({"action": [0, 0, 0]}, "first axis of 2"),
        ({"truncated": True}, "truncated is True"),
    ]:
        with pytest.raises(rltask.Error, match=message):
            writer.step(
                **{"action": [0.5, 0], "reward": [1, 0], "new_observation": [2, 20]} | change
            )
        assert_same(everything(store).actions, np.array([0, 0]))
    writer.step([0, 0], [1, 0], [2, 20])
    assert [t.to_np().observations.tolist() for t in store.trajectories()] == [[0, 1, 2], [10, 11]]


def test_a_mistaken_first_observation_does_not_fix_the_stores_shapes():
    store = ReplayStore()
    writer = store.writer()
    writer.reset((0, {"info": 1}))
    with pytest.raises(rltask.Error, match="same structure"):
        writer.step(0, 0, 1)
    writer.reset(0)
    writer.step(0, 0, 1)
    assert store.n_steps == 1
