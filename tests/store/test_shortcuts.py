"""The one-call step and add, against the long way, which is the only one that the twin has."""

import collections
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore
from rltask.store.columns import blocks
from rltask.store.store import Store
from rltask.store.writing import stepping
from tests.helpers import assert_same, contents, each_gather, episode, everything, write
from tests.store.test_storage import interrupt_at

pytest.importorskip("rltask.kernel._native")

Pair = collections.namedtuple("Pair", "a b")
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
LEAVES = [3, 2**63, 0.5, True, np.int64(4), np.float32(5), np.float64(6), np.array(7), "text", None]
LEAVES += [
    GRID,
    GRID.T,
    GRID.T.copy(),
    np.asfortranarray(GRID),
    GRID.astype(">f4"),
    GRID[None],
    [1],
]
NESTS = [
    lambda x: x,
    lambda x: {"a": x, "b": 1},
    lambda x: collections.OrderedDict(b=1, a=x),
    lambda x: {"a": x, "c": 1},
    lambda x: {"a": x},
    lambda x: (x, 1),
    lambda x: Pair(x, 1),
]
VALUE = st.tuples(st.sampled_from(NESTS), st.sampled_from(LEAVES))
REWARD = st.sampled_from(
    [1, 0.1, np.float32(2), np.float64(3), True, 2**70, np.nan, 1e39, [1], None]
)
FLAG = st.sampled_from([False, False, np.False_, True, np.True_, 0, 1, np.array(True)])


def outcome_of(action):
    try:
        action()
    except rltask.Error as error:
        return str(error)
    return None


def all_of(store):
    return contents(store), store.n_steps and everything(store, n_step=2), store.epochs


@settings(max_examples=300)
@given(VALUE, st.data(), st.sampled_from([None, 2]), st.sampled_from(["observation", "action"]))
def test_any_step_is_stored_or_refused_as_the_long_way_does(first, data, cap, place):
    similar = (
        st.just(first)
        | VALUE.map(lambda v: (first[0], v[1]))
        | VALUE.map(lambda v: (v[0], first[1]))
    )
    epochs = st.sampled_from([None, None, 0, 1, True, 0.0])
    steps = data.draw(st.lists(st.tuples(similar, st.just(1.0) | REWARD, FLAG, epochs), max_size=4))

    def run(_):
        store, outcomes = ReplayStore(max_replay_steps=cap, seed=0), []
        writer, start = store.writer(), first[0](first[1]) if place == "observation" else 0
        for (nest, leaf), reward, flag, epoch in [(first, 1, False, None)] * 2 + steps:
            if not outcomes or outcomes[-1] or store.trajectories()[-1].truncated:
                outcomes.append(outcome_of(lambda: writer.reset(start)))
            action, after = (0, nest(leaf)) if place == "observation" else (nest(leaf), 0)
            given = (action, reward, after), {"truncated": flag, "epoch": epoch}
            outcomes.append(outcome_of(lambda given=given: writer.step(*given[0], **given[1])))
        return outcomes, all_of(store)

    assert_same(*each_gather(run))


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"action": np.arange(3)},
        {"action": 1},
        {"action": np.arange(4)[::2]},
        {"reward": np.float32([1, 2])},
        {"reward": np.array([1, 2])},
        {"reward": np.array([1.0, 2]).astype(">f8")},
        {"reward": np.ones((2, 1))},
        {"terminated": np.array([0, 1])},
        {"terminated": np.array([False, True, True])[::2]},
        {"terminated": True},
        {"dist_inputs": None},
        {"extras": {"x": np.ones(2)}},
    ],
)
def test_any_vector_step_is_stored_or_refused_as_the_long_way_does(change):
    usual = {
        "action": np.arange(2),
        "reward": np.ones(2),
        "new_observation": GRID,
        "dist_inputs": GRID,
    }

    def run(_):
        writer = (store := ReplayStore(max_replay_steps=5, seed=0)).writer(2)
        writer.reset(GRID)
        outcomes = [
            outcome_of(lambda s=s: writer.step(**s)) for s in [usual] * 3 + [usual | change]
        ]
        return outcomes, all_of(store)

    assert_same(*each_gather(run))


def with_returns(trajectory):
    trajectory.calculate_returns(0.25)
    return trajectory


TRAJECTORIES = [
    episode(1, 3, terminated=True),
    episode(2, 9, truncated=True),
    episode(3, 0),
    episode(4, 6)[2:4],
    episode(5, 2, dist_inputs=[0.5, 1]),
    episode(6, 2, extras={"x": [1, 2]}),
    with_returns(episode(7, 3)),
    rltask.Trajectory.from_arrays([1, 2], [0.5], [1]),
    rltask.Trajectory.from_arrays(GRID, [0], [1]),
    rltask.Trajectory.from_arrays(np.float32([1, 2, 3]), [0, 0], [3e38, 3e38]),
]


@given(
    st.lists(st.tuples(st.sampled_from(TRAJECTORIES), st.none() | st.integers(0, 2)), max_size=9),
    st.sampled_from([{}, {"max_replay_steps": 7}, {"n_replay_epochs": 2}]),
    st.sampled_from([70, 999]),
)
def test_any_trajectory_is_added_or_refused_as_the_long_way_does(adds, limits, block_bytes):
    def run(_):
        store = ReplayStore(gamma=0.5, seed=0, **limits)
        store.add(episode(0, 1))
        outcomes = [outcome_of(lambda add=add: store.add(*add)) for add in adds]
        return (
            outcomes,
            all_of(store),
            next(store.slices(9, 3)),
            all_of(pickle.loads(pickle.dumps(store))),
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST_BLOCK", block_bytes)
        assert_same(*each_gather(run))


def test_usual_steps_and_adds_take_the_shortcut(monkeypatch):
    monkeypatch.setenv("RLTASK_NATIVE", "1")
    stepped, added = (ReplayStore(max_replay_steps=3) for _ in range(2))
    writer = write(stepped, [{"x": (GRID, 1.0)}] * 4, rewards=[1.0] * 3)
    added.add([episode(1, 2)] * 2)
    added.add(episode(1, 2))
    monkeypatch.setattr(stepping, "attempt", None)
    monkeypatch.setattr(Store, "write", None)
    writer.step(
        {"x": (GRID, 2.0)}, np.float32(7), {"x": (GRID, np.float64(3))}, terminated=np.True_
    )
    added.add(episode(2, 2))
    assert everything(stepped).rewards.tolist() == [1, 1, 7]
    assert everything(added).actions.tolist() == [101, 200, 201]


def test_an_interrupt_at_any_line_of_one_add_leaves_all_of_it_or_none():
    outcomes = set()
    for line in range(999):
        store = ReplayStore(max_replay_steps=3, seed=0)
        for number in (0, 1):
            store.add(episode(number, 1), number)
        if not interrupt_at(line, lambda store=store: store.add(episode(2, 2))):
            break
        outcomes.add((*store.epochs, *everything(store).actions.tolist()))
    assert outcomes == {(0, 1, 0, 100), (1, 100, 200, 201)}


def test_an_interrupt_while_the_runs_move_loses_none():
    for line in range(999):
        store = ReplayStore(seed=0)
        for number in range(9):
            store.add(episode(number, 1), number)
        runs = store._core.storage.insertions
        runs._hold(runs.held(), 0)
        for number in range(9, len(runs.array)):
            store.add(episode(number, 1), number)
            store.remove_epoch(number - 9)
        before, array = runs.held().tolist(), runs.array
        is_cut = interrupt_at(line, lambda runs=runs: runs.make_room(1))
        assert runs.held().tolist() == before
        if not is_cut:
            break
    assert (runs.array is array, runs.lo) == (True, 0)
