"""Text, bytes and Ragged lists."""

import pickle

import jax
import numpy as np
import pytest

import rltask
from rltask import Ragged, ReplayStore, Stack, Trajectory
from rltask.samplers import Keys
from tests.helpers import everything, write

pytestmark = pytest.mark.usefixtures("gather")


def features(i):
    ids = list(range(i % 4))
    return {"ids": Ragged(ids), "scored": Ragged(ids, [x + 0.5 for x in ids])}


@pytest.fixture(params=["written", "loaded", "pickled"])
def store(request, tmp_path):
    store = ReplayStore()
    write(store, [features(i) for i in range(5)], "terminated")
    store.save(tmp_path / "s.pkl")
    others = {
        "loaded": ReplayStore.load(tmp_path / "s.pkl"),
        "pickled": pickle.loads(pickle.dumps(store)),
    }
    return others.get(request.param, store)


def read(store, rows, **options):
    return next(
        store.transitions(len(rows), sampler=Keys([[row + 1, 0] for row in rows]), **options)
    )


@pytest.mark.parametrize(
    ("rows", "member", "offsets", "ids"),
    [
        ([0, 1, 2, 3], "observations", [0, 0, 1, 3], [0, 0, 1, 0, 1, 2]),
        ([0, 1, 2, 3], "next_observations", [0, 1, 3, 6], [0, 0, 1, 0, 1, 2]),
        ([3, 0, 3], "observations", [0, 3, 3], [0, 1, 2, 0, 1, 2]),
        ([2, 3], "next_actions", [0, 3], [0, 1, 2]),  # Nothing follows the terminal step.
    ],
)
def test_lists_come_as_offsets_and_values(store, rows, member, offsets, ids):
    batch = getattr(read(store, rows, next_step=True), member)
    for lists in batch.values():
        assert (lists.offsets.tolist(), lists.values.tolist()) == (offsets, ids)
    assert (batch["ids"].scores, batch["scored"].scores.tolist()) == (None, [i + 0.5 for i in ids])
    assert [array.dtype for array in batch["scored"]] == ["int32", "int64", "float32"]


def test_padded_lists_have_a_mask_and_compile_once(store):
    padded = read(store, [2, 0], ragged_size=3).observations["scored"]
    assert [a.tolist() for a in padded] == [
        [[0, 1, 0], [0, 0, 0]],
        [[0.5, 1.5, 0], [0, 0, 0]],
        [[1, 1, 0], [0, 0, 0]],
    ]
    total, stream = (
        jax.jit(lambda b: b.observations["ids"].mask.sum()),
        store.slices(2, 3, ragged_size=4),
    )
    assert {int(total(next(stream))) for _ in range(30)} == {6, 9, 12}
    assert total._cache_size() == 1
    with pytest.raises(rltask.Error, match=r"ragged_size=2.*/ids has a list of 3"):
        read(store, [3], ragged_size=2)


def test_lists_can_be_stacked_and_read_back(store):
    stacks = read(store, [1, 2], stack=Stack(3, "zeros"), ragged_size=3).observations["ids"]
    assert stacks.mask.sum(axis=-1).tolist() == [[0, 0, 1], [0, 1, 2]]
    assert [step.observation for step in store.trajectories()[0]] == [features(i) for i in range(5)]


def test_a_large_id_is_kept_and_never_cut_short_on_its_way_to_jax():
    store, ids = ReplayStore(), [2**40 + 5]
    write(store, [Ragged(ids), Ragged([])])
    ids[0] = 0
    assert read(store, [0]).observations.values.tolist() == [2**40 + 5]
    with pytest.raises(rltask.Error, match="1099511627781.*jax_enable_x64"):
        read(store, [0], ragged_size=1)


@pytest.mark.parametrize(
    "arguments",
    [([0.5],), ([[1]],), (3,), ([2**63],), (["a"],), ([1], [1, 2]), ([1], [np.nan])],
    ids=str,
)
def test_a_bad_list_is_refused(arguments):
    with pytest.raises(rltask.Error, match="Ragged's"):
        Ragged(*arguments)


@pytest.mark.parametrize("other", [Ragged([1], [1]), "text", 1])
def test_a_leaf_keeps_its_kind(other):
    with pytest.raises(rltask.Error, match="earlier steps have ids"):
        Trajectory(Ragged([1])).extend(0, None, 0, other)


def test_any_text_comes_back_exactly_and_a_long_one_costs_only_itself(tmp_path):
    texts = ["", "go\0", "naïve 🙂", "\ud800", "x" * 100_000, *["same"] * 999]
    store = ReplayStore()
    store.add(Trajectory.from_arrays(texts, [["a", "b"]] * 1003, [0] * 1003))
    store.save(tmp_path / "s.pkl")
    assert (tmp_path / "s_epoch0.pkl").stat().st_size < 150_000
    loaded = ReplayStore.load(tmp_path / "s.pkl")
    assert loaded.trajectories()[0].to_np().observations.tolist() == texts
    assert everything(loaded).next_observations.tolist() == texts[1:]
    stack = Stack(2, "zeros", -1, ("actions",))
    assert everything(loaded, stack=stack).actions[0].tolist() == [["", "a"], ["", "b"]]


def test_evicted_text_in_a_saved_part_is_skipped(tmp_path):
    store = ReplayStore(max_replay_steps=3)
    writer = write(store, "abcd")
    store.save(tmp_path / "s.pkl")
    writer.step("d", 0, "e")
    store.save(tmp_path / "s.pkl")
    assert everything(ReplayStore.load(tmp_path / "s.pkl")).actions.tolist() == list("bcd")


BYTES = [b"", b"\0", b"\xff\xd8\0\0", b"text", b"\xff" * 999]


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, np.bytes_])
def test_any_bytes_come_back_exactly(form, tmp_path):
    given = [form(value) for value in BYTES]
    store, vector = ReplayStore(), ReplayStore()
    write(store, given, "terminated")
    store.add(Trajectory.from_arrays(given, np.array(BYTES[:-1], object), [0] * 4))
    writer = vector.writer(5)
    writer.reset(given)
    writer.step([0] * 5, [0] * 5, given[::-1], extras={"pair": [[x, x] for x in given]})
    assert everything(vector).extras["pair"][:, 1].tolist() == BYTES
    store.save(tmp_path / "s.pkl")
    loaded = (ReplayStore.load(tmp_path / "s.pkl", mmap=mmap) for mmap in (False, True))
    for each in (store, *loaded, pickle.loads(pickle.dumps(store))):
        batch = everything(each)
        assert batch.next_observations.tolist() == BYTES[1:] * 2
        assert {type(value) for value in batch.actions} == {bytes}
        assert each.read(batch.keys[2], [-9, 0]).observations.tolist() == [b"", BYTES[2]]
        assert [step.observation for step in each.trajectories()[1]] == BYTES
        assert "observations: bytes[]" in repr(each)


def test_bytes_stay_on_the_host_in_a_prefetch():
    write(store := ReplayStore(), BYTES[1:3])
    assert next(rltask.device.prefetch(store.transitions(1))).next_observations[0] == BYTES[2]


def test_a_buffer_is_copied_and_one_of_floats_is_an_array():
    buffer = bytearray(b"ab")
    t = Trajectory({"b": buffer, "s": np.array([b"a", b"bc"]), "f": np.ones(1).data})
    buffer[0] = 0
    seen = t.last_observation
    assert (seen["b"], seen["s"].tolist(), seen["f"].tolist()) == (b"ab", [b"a", b"bc"], [1.0])


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        (b"a", "a", "given text, but earlier steps have bytes"),
        ("a", b"a", "given bytes, but earlier steps have text"),
        (Ragged([]), b"", "given bytes, but earlier steps have ids"),
        (np.uint8([1]), bytearray(b"a"), "given bytes, but earlier steps have numbers"),
        (np.uint8([1]), memoryview(b"a"), "given bytes, but earlier steps have numbers"),
        ([b"a", b"b"], [b"a", "b"], "one kind of value"),
    ],
)
def test_bytes_are_never_taken_for_another_kind(first, then, message):
    writer = write(ReplayStore(), [first, first])
    with pytest.raises(rltask.Error, match=message):
        writer.step(first, 0, then)
