"""from_steps, on tables as users have them."""

import collections
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask.datasets import cutting, from_steps
from tests.helpers import assert_same

NAMES = {"episodes": "e", "observations": "o", "actions": "a"}


def table(**changes):
    seen = [10, 11, 12, 20, 21, 22]
    return {"e": [1, 1, 1, 2, 2, 2], "o": seen, "a": seen} | changes


def told(columns, **names):
    held = from_steps(columns, **NAMES | names).trajectories()
    assert all(t.terminated != t.truncated for t in held)
    return [(t.to_np().observations.tolist(), t.terminated) for t in held]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), max_size=9), st.booleans())
def test_episodes_equal_a_naive_loops(episodes, has_next):
    rows, expected = [], []
    for e, (n, is_terminal) in enumerate([*episodes, (12, False)]):
        seen = [100 * e + t for t in range(n + 1)]
        rows += [
            (f"e{e}", o, -o, o / 2, o + 1, is_terminal and o == seen[-2], 3 * o) for o in seen[:-1]
        ]
        seen = seen if has_next else seen[:-1] + seen[-2:-1] * is_terminal
        expected += [(seen, is_terminal)] * (len(seen) > 1)
    columns = dict(zip("eoarndx", zip(*rows, strict=True), strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutting, "_EPISODES_AT_ONCE", 3)
        options = {
            "rewards": "r",
            "terminated": "d",
            "next_observations": "n" if has_next else None,
        }
        held = from_steps(columns, **NAMES, **options).trajectories()
    assert [(t.to_np().observations.tolist(), t.terminated) for t in held] == expected
    for t in held:
        seen, actions, _, rewards, *_ = t.to_np()
        assert (np.array([-actions, 2 * rewards, t.extras["x"] / 3]) == seen[:-1]).all()
        assert set(t.extras) == ({"x"} if has_next else {"x", "n"})


def robot():
    """LeRobot's layout, with the other kinds of column that Arrow has."""
    state = np.arange(12, dtype=np.float32).reshape(6, 2)
    frames = [{"bytes": bytes([255, t, 0]), "path": None} for t in range(6)]
    columns = {
        "observation.image": pa.array(
            frames, pa.struct({"bytes": pa.binary(), "path": pa.string()})
        ),
        "observation.state": pa.FixedSizeListArray.from_arrays(state.ravel(), 2),
        "action": list(-state),
        "episode_index": pa.array(list("bbbaaa")).dictionary_encode(),
        "frame_index": [0, 1, 2] * 2,
        "next.done": [False, True, True] * 2,
        "arm/grid": [[[t, 1], [2, 3]] for t in range(6)],
        "objects": [[{"x": t, "name": "cup"}] * 2 for t in range(6)],
        "when": pa.array(range(6), pa.timestamp("ms", "Europe/Paris")),
        "nothing": [None] * 6,
    }
    return pa.table(columns)


def through_parquet(whole):
    pq.write_table(whole, file := io.BytesIO(), row_group_size=4)
    return pq.read_table(file)


FORMS = {
    "arrow": lambda t: t,
    "sliced": lambda t: pa.concat_tables([t.slice(0, 2), t.slice(2, 0), t.slice(2)]),
    "batch": lambda t: t.to_batches()[0],
    "parquet": through_parquet,
    "pandas": lambda t: t.to_pandas(),
    "nullable": lambda t: t.to_pandas().convert_dtypes(),
    "pandas on arrow": lambda t: t.to_pandas(types_mapper=pd.ArrowDtype),
    "series": lambda t: dict(t.to_pandas()),
    "lists": lambda t: t.to_pydict() | {"when": t["when"].to_numpy()},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_steps(form):
    store = from_steps(
        FORMS[form](robot()),
        episodes="episode_index",
        observations=["observation.image", "observation.state"],
        actions="action",
        terminated="next.done",
    )
    first, second = store.trajectories()
    seen, actions, _, rewards, *_ = second.to_np()
    assert (len(first), first.terminated, rewards.tolist()) == (4, True, [0, 0, 0])
    assert list(seen["observation.image"]) == ["bytes"]
    assert seen["observation.image"]["bytes"].tolist() == [bytes([255, t, 0]) for t in (3, 4, 5, 5)]
    assert (
        seen["observation.state"][:3].tolist() == (-actions).tolist() == [[6, 7], [8, 9], [10, 11]]
    )
    assert actions.dtype == (float if form == "lists" else np.float32)
    extras = second.extras
    assert list(extras) == ["frame_index", "arm/grid", "objects", "when"]
    assert extras["arm/grid"].tolist() == [[[t, 1], [2, 3]] for t in (3, 4, 5)]
    assert extras["objects"]["x"].tolist() == [[3, 3], [4, 4], [5, 5]]
    assert extras["objects"]["name"].tolist() == [["cup"] * 2] * 3
    assert extras["when"].tolist() == [3 * 10**6, 4 * 10**6, 5 * 10**6]


def test_tensors_and_nests_keep_their_form_and_a_dict_renames():
    pixels = np.arange(24, dtype=np.uint8).reshape(6, 2, 2)
    arm = collections.namedtuple("arm", "x y")(np.arange(6), {"z": pixels})
    columns = table(o=pa.FixedShapeTensorArray.from_numpy_ndarray(pixels), a=arm)
    store = from_steps(columns, **NAMES | {"observations": {"image": "o"}}, stack=2)
    own = store.trajectories()[1].to_np()
    assert_same((own.observations, own.actions.y["z"]), ({"image": pixels[3:]}, pixels[3:5]))
    assert store.stack.k == 2


TRUNCATED = [([10, 11, 12], False), ([20, 21, 22], False)]
TERMINATED = [([10, 11, 12, 12], True), ([20, 21, 22, 22], True)]


@pytest.mark.parametrize(
    ("columns", "names", "expected"),
    [
        (table(), {"terminated": True}, TERMINATED),
        (table(), {"terminated": False}, TRUNCATED),
        (table(e=np.ones((6, 1)), f=list("aaabbb")), {"episodes": ["e", "f"]}, TRUNCATED),
        (table(e=np.array([b"a"] * 3 + [b"b"] * 3)), {}, TRUNCATED),
        (table(a=[0, 0, np.nan] * 2, r=[1, 1, np.nan] * 2), {"rewards": "r"}, TRUNCATED),
        (table(t=[0, 2, 4] * 2, timestamp=[0, 1, 5] * 2, done=[0, 1, 1] * 2), {}, TRUNCATED),
        (pd.DataFrame(table(t=[0, 1, 2] * 2), index=[5, 1, 2, 0, 4, 3]), {}, TRUNCATED),
        (pd.DataFrame(table()).query("e == 2"), {}, TRUNCATED[1:]),
        (pd.DataFrame(table()).astype({"e": "category"}), {}, TRUNCATED),
        (pd.concat([pd.DataFrame(table(t=[0, 1, 2] * 2))] * 2), {}, TRUNCATED * 2),
        (
            table(d=[0, 0, 1] * 2, info={"TimeLimit.truncated": [0, 0, 1, 0, 0, 0]}),
            {"terminated": "d"},
            [TRUNCATED[0], TERMINATED[1]],
        ),
        (
            table(n=[11, 15, 13, 21, 22, 23], t=[0, 1, 5, 0, 1, 2]),
            {"next_observations": "n", "terminated": True},
            [([10, 11, 15], False), ([12, 13], True), ([20, 21, 22, 23], True)],
        ),
    ],
)
def test_episodes_end_where_the_table_says(columns, names, expected):
    assert told(columns, **names) == expected


def test_listed_next_observations_pair_with_the_observations():
    columns = table(n=[11, 12, 13, 21, 22, 23])
    store = from_steps(columns, **NAMES | {"observations": ["o"]}, next_observations=["n"])
    assert [t.last_observation for t in store.trajectories()] == [{"o": 13}, {"o": 23}]


FRAME = pd.DataFrame(table())
HOLE = [1, 2, 3, 4, None, 6]


@pytest.mark.parametrize(
    ("columns", "names", "message"),
    [
        ("steps.parquet", {}, "Read a file"),
        ([{"e": 0}], {}, "dict of columns"),
        (table(), {"actions": "A"}, "no column 'A'. Did you mean 'a'"),
        (table(), {"actions": np.zeros(6)}, "no column"),
        (table(), {"actions": []}, "no column"),
        (table(), {"actions": [["a"]]}, "no column"),
        (table(), {"terminated": 1}, "no column 1"),
        (table(), {"terminated": ["a"]}, "name of one column"),
        (table(e=[False] * 5 + [True]), {}, "booleans"),
        (table(x=np.array(["3000"] * 6, "M8[s]")), {}, "x is array.*3000"),
        (table(x=[1]), {}, r"extras/x has shape \(1,\), but there are 6"),
        (table(e=3), {}, r"episodes has shape \(\)"),
        (FRAME[FRAME.e > 2], {}, "no rows"),
        (pa.table(table()).slice(0, 0), {}, "no rows"),
        (FRAME.set_axis(list("eoo"), axis=1), {}, "Several columns are named 'o'"),
        (table(o=HOLE), {}, "'o' is null at row 4"),
        (table(o=[None] * 6), {}, "only nulls"),
        (pa.table(table(x=HOLE)), {}, "'x' is null at row 4"),
        (pa.table(table(o=[[x] for x in HOLE])), {}, r"'o\[\]' is null at item 4"),
        (pa.table(table(o=[{"x": x} for x in HOLE])), {}, "'o/x' is null at row 4"),
        (pa.table(table(o=pa.array(HOLE, pa.float32()))), {}, "null or NaN at row 4"),
        (pd.DataFrame(table(e=HOLE)), {}, "episodes is null or NaN at row 4"),
        (pd.DataFrame(table(a=HOLE)), {}, "actions is null or NaN at row 4"),
        (pd.DataFrame(table(x=HOLE)).astype("Int64"), {}, "'x' is null at row 4"),
        (pd.DataFrame(table(r=HOLE)), {"rewards": "r"}, r"rewards\[4\] is NaN"),
        (table(r=np.zeros((6, 2))), {"rewards": "r"}, "one to a row"),
        (table(r=["1"] * 6), {"rewards": "r"}, "not numeric"),
        (pa.table(table(o=[[1]] * 5 + [[1, 2]])), {}, "1 values at row 0, and 2 at row 5"),
        (table(o=[np.ones(1)] * 5 + [np.ones(2)]), {}, "1 values at row 0, and 2 at row 5"),
        (table(o=["a"] * 5 + [b"a"]), {}, "one kind of value"),
        (table(o=["[0.1 2. ]"] * 6), {}, "spells numbers"),
        (table(d=[0, 1, 0, 0, 0, 1]), {"terminated": "d"}, "'d' is set at row 1, but that"),
        (table(d=[0, 0, 2] * 2), {"terminated": "d"}, "only 0 and 1"),
        (table(truncated=[1, 0, 0] * 2), {}, "'truncated' is set at row 0"),
        (table(is_first=[1, 1, 0] * 2), {}, "'is_first' begins an episode after row 0"),
        (table(env_id=[0, 1, 0] * 2), {}, "'env_id' changes after row 0"),
        (table(timestamp=[0.1, 0.3, 0.2] * 2), {}, "'timestamp' goes back after row 1"),
        (table(frame_index=[0, 1, 3] * 2), {}, "'frame_index' skips or repeats .* row 1"),
        (FRAME.iloc[[0, 2, 1, 3, 4, 5]], {}, "index goes back.*reset_index"),
        (FRAME[FRAME.o != 11], {}, "index skips"),
        (pa.table(FRAME.iloc[[0, 2, 3, 4, 5]]), {}, "index skips"),
        (FRAME.sample(frac=1, random_state=1), {"terminated": True}, "Sort the rows"),
        (table(e=[1, 2] * 3), {"terminated": True}, "row 0 goes on at row 2"),
        (table(e=[1, 1, 2, 2, 1, 1], t=[0, 1, 0, 1, 2, 3]), {}, "row 1 goes on at row 4"),
        (FRAME.assign(timestamp=FRAME.o / 10).drop(1), {}, "frame's index skips"),
        (pa.table(table(index=[0, 2, 3, 4, 5, 6])), {}, "'index' skips or repeats .* row 0"),
        (table(index=[0, 1, 1, 2, 3, 4], timestamp=[0, 0.1, 0.1] * 2), {}, "'index' skips or rep"),
        (table(n=FRAME.o), {"next_observations": "n"}, "in 4 of 4 rows it is not the observation"),
        (
            table(p=-FRAME.o, n=FRAME.o + 1, q=-FRAME.o - 1),
            {"observations": ["o", "p"], "next_observations": ["q", "n"]},
            "order of the observations",
        ),
        (table(o=[1, 2, 3, 4, np.inf, 6]), {}, "observations is infinite at row 4"),
        (table(a=[[0, -np.inf]] * 6), {}, "actions is infinite at row 0"),
        (table(), {"truncated": "a"}, "truncated='a', but from_steps has no such argument"),
        (table(), {"reward": "a"}, "Did you mean 'rewards'"),
        (FRAME.set_index(["e", "o"]), {}, r"no column 'e'.*reset_index\(\)"),
        (table(e=range(6)), {}, "6 of the 6 rows are episodes of one step"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(columns, names, message):
    with pytest.raises(rltask.Error, match=message):
        told(columns, **names)
