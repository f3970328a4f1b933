"""The setting `dtypes`: values are cast on their way in, by every route, or refused."""

import copy
import pickle

import gin
import jax.numpy as jnp
import numpy as np
import pytest

import rltask
from rltask import Ragged, ReplayStore, RLTask, Trajectory
from rltask.errors import InvalidArgument, InvalidData
from tests.helpers import Counter, assert_same, contents, everything, zero_policy

THIRD = 1 / 3


def by_step(store, first, value):
    with store.writer() as writer:
        writer.reset(first)
        writer.step(0, 0, value)


def by_vector_step(store, first, value):
    with store.writer(1) as writer:
        writer.reset(np.asarray(first)[None])
        writer.step([0], [0], np.asarray(value)[None])


def by_add(store, first, value):
    store.add(Trajectory.from_arrays(np.stack([np.zeros_like(value), value]), [0], [0]))


ROUTES = by_step, by_vector_step, by_add


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", THIRD),
        ("float32", [np.inf, np.nan, 1e-60]),
        (np.float32, np.uint8([0, 255])),
        (np.float16, [65519.0, 2e-7]),
        ("bfloat16", np.float32([THIRD, -3e38])),
        (jnp.bfloat16, 256),
        ("uint8", [255.0, 0.0]),
        (bool, [0, 1]),
        ("uint64", 2**63),
        ("complex64", THIRD * 1j),
    ],
)
def test_a_value_is_cast_as_numpy_casts_it(gather, route, dtype, value):
    store = ReplayStore(dtypes={"observations": dtype})
    for _ in range(2):  # The first makes the column, and the second finds it.
        route(store, np.zeros_like(value), value)
    expected = np.asarray([value, value]).astype(store.dtypes["observations"])
    stored = everything(store).next_observations
    assert (stored.dtype, stored.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", 1e39),
        ("float32", 2**24 + 1),
        ("float16", 65520.0),
        ("bfloat16", 3.4e38),
        ("bfloat16", 257),
        ("uint8", 0.5),
        ("uint8", -1),
        ("int32", np.nan),
        ("int64", 2**63),
        ("bool", 2),
        ("float32", 1j),
    ],
)
def test_any_other_change_is_refused_with_the_value_and_changes_nothing(
    gather, route, dtype, value
):
    store, zeros = ReplayStore(dtypes={"observations": dtype}), np.zeros(3, type(value))
    row = np.array([0, value, 0], np.asarray(value).dtype)
    for _ in range(2):
        before = repr(store), contents(store)
        with pytest.raises(InvalidData, match=f"observations is given.*it {dtype}.*wider") as e:
            route(store, zeros, row)
        assert f" {row[1]}," in str(e.value)
        assert_same((repr(store), contents(store)), before)
        route(store, zeros, zeros)


def test_a_rollout_casts_what_it_reads_and_a_first_reset_is_checked_at_once(gather):
    writer = (store := ReplayStore(dtypes={"observations": "float16"})).writer(2)
    with pytest.raises(InvalidData, match="observations is given 1000000.0"):
        writer.reset([0, 1e6])
    writer.reset([0, 0])
    zeros, ends, seen = np.zeros((2, 2)), np.eye(2, dtype=bool), np.full((2, 2), THIRD)
    for _ in range(2):
        writer.rollout(
            zeros, zeros, seen, terminated=ends, reset_observation=np.where(ends, 0.1, 1e6)
        )
    with pytest.raises(InvalidData, match="observations is given 1000000.0"):
        writer.rollout(zeros, zeros, np.where(ends, 0, 1e6))
    assert_same(everything(store).next_observations, np.float16([THIRD] * 8))
    assert_same(np.unique(everything(store).observations), np.float16([0, 0.1, THIRD]))


def nested_step(writer, part, **more):
    seen = {"a/b": THIRD, "n": (1, 2), "part": part, "say": "go", "ids": Ragged([1])}
    writer.reset(seen)
    writer.step(1, 0, seen, terminated=True, **more)


def test_a_path_covers_its_nest_but_for_text_and_flags_and_the_more_exact_wins(gather):
    fixed = {"observations": "float16", "observations/n/1": "int8", "observations/a/b": "float32"}
    store = ReplayStore(stack=2, dtypes=fixed | {"observations/part/y": "uint8"})
    for part in (None, {"x": THIRD, "y": 3}, None, {"x": THIRD, "y": 3}):
        nested_step(store.writer(), part)
    seen = everything(store, stack=rltask.Stack(1, fields=())).observations
    assert [seen["a/b"].dtype, *(n.dtype for n in seen["n"])] == ["float32", "float16", "int8"]
    expected = {"x": np.float16([0, THIRD] * 2), "y": np.uint8([0, 3] * 2)}
    assert_same((seen["part"], seen["part_present"]), (expected, np.array([False, True] * 2)))
    assert (seen["say"].tolist(), seen["ids"].values.tolist()) == (["go"] * 4, [1] * 4)


def test_fields_and_annotations_that_come_later_are_cast_too(gather):
    fixed = {"extras": "float16", "extras/rnn": "bfloat16", "extras/n": "int8", "dist_inputs": "f4"}
    writer = (store := ReplayStore(dtypes=fixed)).writer()
    nested_step(writer, 1)
    nested_step(writer, 1, dist_inputs=THIRD, extras={"rnn": (THIRD, THIRD), "v": THIRD})
    keys = everything(store).keys
    store.annotate(keys, n=[1.0, 2.0], q=[THIRD, 1], v=[0.1, 0.2])
    for name, bad in (("n", 128), ("q", 1e9), ("v", 1e9), ("new", 1e9)):
        with pytest.raises(InvalidData, match=f"extras/{name} is given {bad}"):
            store.annotate(keys, **{name: [0, bad]})
    batch, rnn = everything(store), np.array([0, THIRD], jnp.bfloat16)
    expected = {"n": np.int8([1, 2]), "q": np.float16([THIRD, 1]), "v": np.float16([0.1, 0.2])}
    assert_same(batch.extras, expected | {"rnn": (rnn, rnn)})
    assert_same(batch.dist_inputs, np.float32([0, THIRD]))


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ("float32", "must be a dict"),
        ({"observation": "float32"}, "Did you mean 'observations'"),
        ({0: "float32"}, "begins with one of"),
        ({"rewards": "float64"}, "always one float32"),
        ({"returns/x": "float32"}, "always one float32"),
        *(({"actions": bad}, "is no dtype") for bad in (None, "flaot32", str, "f4,f4", "(", 3)),
    ],
)
def test_a_setting_that_can_never_work_is_refused_at_once(fixed, message):
    with pytest.raises(InvalidArgument, match=message):
        ReplayStore(dtypes=fixed)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("observations/sya", "Did you mean 'observations/say'"),
        ("observations/say", "text.* not cast"),
        ("actions/x", "no such part"),
        ("extras/rnn/2", "Did you mean 'extras/rnn/"),
        ("extras/x/y", "fits 2 parts"),
    ],
)
def test_a_path_that_names_nothing_is_refused_by_the_first_step_that_tells(path, message):
    store = ReplayStore(dtypes={path: "float32", "rewards": "float32"})
    with pytest.raises(InvalidArgument, match=message):
        nested_step(store.writer(), 1, extras={"rnn": (0, 0), "x": {"y": 0}, "x/y": 0})
    assert not store.n_steps


def test_the_setting_is_shown_and_outlives_saves_pickles_and_copies(tmp_path):
    fixed = {"observations": np.dtype("float16"), "extras/h": np.dtype(jnp.bfloat16)}
    by_step(store := ReplayStore(dtypes=fixed), 0.0, THIRD)
    store.save(path := tmp_path / "s.pkl")
    loads = [ReplayStore.load(path, mmap=mmap) for mmap in (False, True)]
    for other in (
        *loads,
        pickle.loads(pickle.dumps(store)),
        copy.deepcopy(store),
        copy.copy(store),
    ):
        assert "dtypes={'observations': 'float16', 'extras/h': 'bfloat16'}" in repr(other)
        by_step(other, 0.0, THIRD)
        assert other.dtypes == fixed
        assert_same(everything(other).next_observations, np.float16([THIRD] * 2))
    with pytest.raises(TypeError):
        store.dtypes["actions"] = "int8"
    assert ReplayStore(dtypes={}).dtypes is None


def test_a_task_casts_what_it_collects_and_is_given_and_converts_that():
    gin.parse_config("RLTask.dtypes = {'actions': 'int8', 'observations': 'float16'}")
    task = RLTask(Counter, n_replay_epochs=None, timestep_to_np=lambda t: (t[0], t[1], 0, 0, 0))
    task.collect_trajectories(zero_policy, 1, 1)
    task.collect_steps(lambda *_: ([0], None), 2, 2)
    task.trajectories[3] = [Trajectory.from_arrays([[0.0], [THIRD]], [1], [0])]
    with pytest.raises(InvalidData, match="actions is given 300"):
        task.trajectories[3] = [Trajectory.from_arrays([[0.0], [0.0]], [300], [0])]
    assert_same(task.trajectories[3][0].last_observation, np.float16([THIRD]))
    for batch in (everything(task.store), next(task.trajectory_batch_stream(1))):
        assert (batch.observations.dtype, batch.actions.dtype) == ("float16", "int8")


def test_a_task_takes_up_saved_dtypes_or_keeps_its_own_if_the_columns_have_them(tmp_path):
    RLTask(Counter, dtypes={"actions": "int8"}).save_to_file(path := tmp_path / "t.pkl")
    for own in (None, {"actions": np.int8, "extras": np.float16}):
        (task := RLTask(Counter, dtypes=own)).init_from_file(path)
        assert task.dtypes == (own or {"actions": np.int8})
    before = contents((task := RLTask(Counter, dtypes={"actions": "int16"})).store)
    with pytest.raises(rltask.Error, match="actions as int8.*int16.*initial_trajectories"):
        task.init_from_file(path)
    assert_same(contents(task.store), before)
    assert everything(RLTask(Counter, path, dtypes=task.dtypes).store).actions.dtype == "int16"
