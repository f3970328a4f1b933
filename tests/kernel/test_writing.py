"""Steps and trajectories however they are given: the C, the fallback and a naive model agree."""

import collections
import dataclasses
import gc
import pickle
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore
from rltask.store.columns import blocks
from rltask.store.columns.columns import Columns
from rltask.values import joining
from tests.helpers import assert_same, contents, each_gather, episode, everything, write
from tests.store.test_storage import interrupt_at

pytest.importorskip("rltask.kernel._native")

Pair = collections.namedtuple("Pair", "a b")
Point = dataclasses.make_dataclass("Point", ["a", "b"])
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
    lambda x: Point(x, 1),
    lambda x: types.MappingProxyType({"a": x, "b": 1}),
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
def test_any_step_is_stored_or_refused_alike_by_both_kernels(first, data, cap, place):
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
        return outcomes, repr(contents(store))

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
def test_any_vector_step_is_stored_or_refused_alike_by_both_kernels(change):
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
def test_any_trajectory_is_added_or_refused_alike_by_both_kernels(adds, limits, block_bytes):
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


DTYPES = [np.dtype(d) for d in [*"?bBhHiIlLqefdgFD", jnp.bfloat16]]
NUMBERS = [0, 1, 2, -1, 127, 128, 255, 256, -129, 2**15, 2**24 + 1, 2**31, 2**32, 2**53 + 1]
NUMBERS += [2**63 - 1, -(2**63), 2**63, 0.5, 0.1, -0.0, 1e39, 2.0**63, np.inf, np.nan, True]


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


WAYS = [
    lambda a: a,
    lambda a: a[()],
    lambda a: a.tolist(),
    lambda a: np.stack([a, a], -1)[..., 0],
    lambda a: a.astype(a.dtype.newbyteorder()) if a.dtype.kind != "V" else a,
    lambda a: jnp.asarray(a) if a.itemsize <= 4 else a,
    np.ma.array,
    unaligned,
]


@settings(max_examples=400)
@given(
    st.tuples(*[st.sampled_from(each) for each in (DTYPES, DTYPES, NUMBERS, WAYS)]),
    st.sampled_from([(), (2,)]),
    st.sampled_from([None, 2]),
)
def test_a_value_is_stored_exactly_and_changes_the_schema_only_if_it_must(case, shape, n_envs):
    (held, dtype, number, way), lead = case, (n_envs,) if n_envs else ()
    with np.errstate(all="ignore"):
        value = way(np.full(lead + shape, np.array(number).astype(dtype)))
    first, zero, exact = np.ones(lead + shape, held), np.zeros(lead), np.asarray(value)
    fits = joining.holds(held, exact)

    def run(_):
        writer = (store := ReplayStore()).writer(n_envs)
        writer.reset(zero)
        writer.step(first, zero, zero)
        with pytest.MonkeyPatch.context() as patch:
            if fits:
                patch.setattr(Columns, "admitting", None)
            refusal = outcome_of(lambda: writer.step(value, zero, zero))
        return refusal, store.trajectories()[0].to_np().actions

    results = each_gather(run)
    assert repr(results[0]) == repr(results[1])
    refusal, stored = results[0]
    assert (stored.dtype == held and not refusal) == fits
    expected = [1] if refusal else [1, exact.flat[0].item()]
    for ours, theirs in zip(stored.reshape(len(stored), -1)[:, 0].tolist(), expected, strict=True):
        assert ours == theirs or (ours != ours and theirs != theirs)


@given(st.sampled_from(DTYPES[:-3]), st.sampled_from([0, 1, 2, 0.5, np.nan]), st.sampled_from(WAYS))
def test_rewards_and_flags_are_read_from_any_array_and_refused_if_unclear(dtype, number, way):
    def run(_, n_envs, name):
        lead = (n_envs,) if n_envs else ()
        with np.errstate(all="ignore"):
            array = np.full(lead, np.array(number).astype(dtype))
        zero, exact = np.zeros(lead), array.flat[0].item()
        writer = (store := ReplayStore()).writer(n_envs)
        writer.reset(zero)
        writer.step(zero, zero, zero)
        given = {"action": zero, "reward": zero, "new_observation": zero, name: way(array)}
        refusal, held = outcome_of(lambda: writer.step(**given)), store.trajectories()[0]
        if exact != exact or (name != "reward" and dtype.kind == "f" and exact not in (0, 1)):
            assert (bool(refusal), len(held.to_np().rewards)) == (True, 1)
        elif name == "reward":
            assert held.to_np().rewards.tolist() == [0, np.float32(exact)]
        else:
            assert getattr(held, name) == bool(exact)

    for n_envs in (None, 2):
        for name in ("reward", "terminated", "truncated"):
            each_gather(lambda native, n=n_envs, name=name: run(native, n, name))


@pytest.mark.parametrize("value", [GRID, GRID.T.copy().T, GRID.astype(int), [[1] * 3] * 2, GRID[0]])
def test_a_step_keeps_no_reference_to_its_values(value):
    writer = write(ReplayStore(), [{"x": (GRID, "a")}] * 2)
    text, reward = np.array("b"), np.ones(1, int)
    parts = [
        value,
        text,
        reward,
        pair := (value, text),
        nest := types.MappingProxyType({"x": pair}),
    ]
    gc.collect()
    before = list(map(sys.getrefcount, parts))
    for _ in range(9):
        outcome_of(
            lambda: writer.step(
                nest, reward, nest, truncated=reward - 1, reset_observation=nest, mask=reward
            )
        )
    gc.collect()
    assert list(map(sys.getrefcount, parts)) == before


@given(st.lists(st.lists(st.integers(0, 6), max_size=3), max_size=3), st.sampled_from([70, 999]))
def test_both_kernels_append_many_trajectories_as_they_were_given(groups, block_bytes):
    def told(n):
        return rltask.Trajectory.from_arrays(np.array(list("abcdefg"[: n + 1])), range(n), range(n))

    def run(_):
        core = (store := ReplayStore(seed=0))._core
        records = {at: core.records([told(n) for n in own]) for at, own in enumerate(groups)}
        core.replace_all(records)
        for at, own in enumerate(groups):
            held = [t.to_np().observations.tolist() for t in store.trajectories([at]) if len(t) > 1]
            assert [texts[-1] for texts in held] == ["abcdefg"[len(texts) - 1] for texts in held]
            assert [len(t) for t in store.trajectories([at])] == [n + 1 for n in own]
        return core.storage.table.held(), core.storage.insertions.held(), repr(contents(store))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST_BLOCK", block_bytes)
        assert_same(*each_gather(run))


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


def test_an_interrupt_while_the_notes_move_loses_none():
    for line in range(999):
        writer, zeros = (store := ReplayStore(max_replay_steps=9)).writer(2), np.zeros(2)
        writer.reset(zeros)
        log = store._core.storage.insertions
        while not 0 < log.notes_hi < log.notes_end < len(log.notes):  # Until the ring has wrapped.
            writer.step(zeros, zeros, zeros)
        before, notes = log.held().tolist(), log.notes
        is_cut = interrupt_at(line, lambda log=log: log.make_note_room(99, 0))
        assert log.held().tolist() == before
        if not is_cut:
            break
    assert log.notes is not notes
