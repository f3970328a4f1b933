"""The C functions, called directly. Under the sanitizers, a missed bound ends the process."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rltask.kernel import fallback
from rltask.kernel.layout import SLOT, Branch, Form, Kind, Output, Owned, Step, Whole, Window
from rltask.store.columns.blocks import Block
from rltask.store.tables.tree import SumTree

native = pytest.importorskip("rltask.kernel._native")

WILD = st.integers(-3, 20) | st.sampled_from([-(2**63), -(2**31), 2**31, 2**61, 2**62, 2**63 - 1])


def attach_arguments():
    """Rows 1 to 6 in two adjoining blocks, and rows 10 to 12 after a gap."""
    extents, row_bytes = np.array([[1, 4, 0, 0], [5, 2, 1, 0], [10, 3, 2, 0]]), np.array([3, 4])
    columns = [
        np.arange(n * size, dtype="u1") + at for at, n, _, _ in extents.tolist() for size in (3, 4)
    ]
    return [extents, row_bytes, tuple(columns)]


def table():
    """A terminated trajectory on rows 1 to 6, and the end of a truncated one on 10 to 12."""
    return np.array([[1, 5, 0, 1, 1, 1, 0, 1, 0, 0], [10, 2, 0, 2, 2, 2, 4, 10, 0, 0]])


def tree(kernel):
    nodes = np.zeros(24 + 2 * 9)
    kernel.assign(nodes, 20, np.array([0, 9, 19]), np.array([3.0, 1, 2]))
    return nodes


def arguments_of(name, kernel):
    spans, uniforms = np.array([[1, 3, 0], [10, 1, 0]]), np.array([0, 0.3, 0.6, np.nextafter(1, 0)])
    rule = np.array([3, 1, 3, 0, 1, 0])
    return {
        "weigh": [table(), np.array([1, 0]), rule, np.array([0, 4]), 0 * spans, np.zeros(2)],
        "place": [
            table(),
            spans,
            np.array([[0, -1, 1], [2, 0, 0]]),
            3,
            False,
            np.zeros((3, 7), int),
        ],
        "assign": [tree(kernel), 20, np.array([9, 2, 9]), np.array([5, 0.5, 0])],
        "descend": [tree(kernel), 20, uniforms, True, np.zeros((2, 4), int)],
        "discount": [np.float32([1, 2, 4]), np.zeros(3, np.float32), 0.5],
    }[name]


def tables_arguments(name):
    """Lane 0 has an open episode on rows 1 to 3, of which the table has its two steps."""
    table, runs, lanes = (
        np.zeros((3, 10), int),
        np.zeros((3, 4), int),
        np.array([[4, 2, 1, 1, 1, 1, 0]]),
    )
    table[0], runs[0] = [1, 2, 0, 24, 1, 1, 0, 1, 0, 0], [1, 1, 2, 0]
    counts, tally = np.array([0, 1, 0, 1, 0, 2, 2, 1, 2, 0, 0]), np.array([0, 1, 2, 1, 1, 1])
    tables = [table, runs, np.zeros(300, int), lanes, counts, tally]
    if name == "evict":
        return [*tables, 1, 0]
    tables += [1, 0, tally.copy(), 99, np.array([1, 2])]  # The limit, and the roles.
    tally[:], rewards = [1, 0, 0, 0, 0, -1], np.ones(1, np.float32)
    if name == "append":
        return [*tables, 0, np.ones((2, 3), "u1"), rewards, 0, 0, 0, 0, 1, 0]
    return [
        *tables,
        np.array([0]),
        np.zeros(1),
        2,
        np.ones((1, 3), int),
        rewards,
        np.zeros(1, bool),
    ]


def with_tables(kernel, name, arguments):
    tables, limit = tuple(arguments[:6]), tuple(arguments[6:10])
    if name == "evict":
        return kernel.evict(tables, *limit)
    extents, _, buffers = attached = attach_arguments()
    blocks = tuple(
        Block([buffers[2 * i].reshape(n, 3), buffers[2 * i + 1].view("f4")])
        for _, n, i, _ in extents.tolist()
    )
    examples = np.zeros((0, 3), "u1"), np.zeros(0, np.float32)
    form = Form(arguments[10], examples, (0, Branch(tuple, ()), None, None, None))
    head = tables, limit, kernel.attach(*attached), blocks, form
    if name == "append":
        lane, rows, rewards, *numbers = arguments[11:]
        return kernel.append(*head, lane, 0.5, (Whole([rows, rewards], tables[5], *numbers),))
    lanes, totals, mode, rows, rewards, flags = arguments[11:]
    step = Step(rows, (), reward=rewards, terminated=flags, truncated=flags)
    return kernel.write(*head, Owned(lanes, totals, True), mode, 9.0, step)


def gather_arguments(kernel):
    positions = np.array([[3, 3, 3, 1, 2, 3, 0], [10, 3, 2, 2, 0, 2, 1]])
    outputs = [
        Output(Kind.COLUMN, Window.POSITIONS, 0, 0),
        Output(Kind.COLUMN, Window.STEPS, 1, 64, frames=2, interleave=2),
        Output(Kind.COLUMN, Window.AFTER, 0, 128, frames=4, zeros=True, interleave=1),
        Output(Kind.KEYS, Window.FIRST, 0, 192, frames=4),
        *(Output(Kind(k), Window.STEPS, 1, 192 + 64 * k) for k in range(1, 10)),
    ]
    columns = kernel.attach(*attach_arguments())
    return [columns, positions, 4, 0.5, np.array(outputs), np.full(900, 9, "u1")]


@contextlib.contextmanager
def between_fences(arguments):
    """Moves each array between two fences, and asserts afterwards that they stand."""
    fences = []
    for i, array in enumerate(arguments):
        if type(array) is np.ndarray:
            fences.append(np.pad(array.ravel().view("u1"), 800, constant_values=1))
            arguments[i] = fences[-1][800:-800].view(array.dtype).reshape(array.shape)
    yield
    assert all((fence[:800] == 1).all() and (fence[-800:] == 1).all() for fence in fences)


def corrupt(data, arguments):
    """Sets one integer among the arguments to a wild value, or cuts an array short."""
    i = data.draw(
        st.sampled_from([i for i, a in enumerate(arguments) if type(a) in (int, np.ndarray)])
    )
    if type(arguments[i]) is int:
        arguments[i] = data.draw(WILD)
    elif arguments[i].dtype == np.int64 and data.draw(st.integers(0, 4)):
        arguments[i].flat[data.draw(st.integers(0, arguments[i].size - 1))] = data.draw(WILD)
    else:
        arguments[i] = arguments[i].ravel()[: data.draw(st.integers(0, arguments[i].size))].copy()
    return arguments


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("weigh", 4, [[1, 3, 0], [11, 1, 0]]),
        ("place", 5, [[3, 3, 3, 1, 2, 3, 0], [0, 0, 0, 0, 0, 0, -1], [10, 2, 2, 2, 4, 2, 1]]),
        ("assign", 0, [3, 0, 0.5, *[0] * 16, 2, 0, 0, 0, 0, 3.5, 0, 2, *[0] * 5, 5.5]),
        ("descend", 4, [[0, 0, 9, 19], [0, 1, 0, 1]]),
        ("discount", 1, [3, 4, 4]),
    ],
)
def test_each_function_agrees_with_its_fallback(name, output, expected):
    ours, theirs = arguments_of(name, native), arguments_of(name, fallback)
    assert getattr(native, name)(*ours) == getattr(fallback, name)(*theirs)
    assert ours[output].tolist() == theirs[output].tolist()
    assert ours[output].tolist()[: len(expected)] == expected


@given(st.lists(st.sampled_from([0, 0, 1e-300, 0.1, 1 / 3, 7, 1e150]), min_size=1, max_size=99))
def test_a_descent_never_ends_on_a_zero_however_the_sums_round(values):
    found = []
    for kernel in (native, fallback):
        sums = SumTree(kernel, len(values) + 2)
        sums.assign(np.arange(len(values) + 1), np.array([*values, 1e-300]))
        found.append(sums.descend(np.array([0, 0.1, 0.5, np.nextafter(1, 0)]), whole=False))
        assert (sums.nodes[found[-1][0]] > 0).all()
        assert sums.least == 1e-300
    assert found[0].tolist() == found[1].tolist()


def test_gather_agrees_with_its_fallback():
    results = []
    for kernel in (native, fallback):
        arguments = gather_arguments(kernel)
        shift = kernel.gather(*arguments)
        results.append(arguments[-1][shift : shift + 12 * 64 + 32].tolist())
    assert results[0] == results[1]
    assert results[0][:12] == [7, 8, 9, 10, 11, 12, 5, 6, 7, 0, 0, 0]


@pytest.mark.parametrize(
    "position",  # Row, count, steps, ending, and the step's number.
    [
        [0, 1, 1, 0, 0],
        [5, 2, 2, 0, 0],
        [7, 1, 1, 0, 0],
        [12, 1, 1, 0, 0],
        [1, 5, 5, 0, 0],
        [1, 2, 3, 0, 0],
        [1, 0, -1, 0, 0],
        [10, 1, 1, 0, 1],
        [3, 1, 1, 0, -1],
    ],
)
def test_a_slice_outside_the_columns_or_the_batch_is_refused_before_any_write(position):
    arguments = gather_arguments(native)
    arguments[1][1, :5] = position
    with pytest.raises(ValueError, match="slice"):
        native.gather(*arguments)
    assert (arguments[-1] == 9).all()


@pytest.mark.parametrize(
    ("member", "value"),
    [
        (0, 10),
        (0, 5),
        (1, 5),
        (2, 2),
        (2, -1),
        (3, -64),
        (3, 896),
        (4, 0),
        (4, 257),
        (6, 2),
        (7, 0),
        (7, 2),
    ],
)
def test_an_output_outside_the_buffer_or_the_columns_is_refused(member, value):
    arguments = gather_arguments(native)
    arguments[4][0, member] = value
    with pytest.raises(ValueError, match="output"):
        native.gather(*arguments)


@pytest.mark.parametrize("uniform", [-0.1, 1, np.nan, np.inf])
def test_a_number_that_is_no_uniform_is_refused(uniform):
    arguments = arguments_of("descend", native)
    arguments[2][2] = uniform
    with pytest.raises(ValueError, match="uniform"):
        native.descend(*arguments)


def test_objects_of_the_wrong_kind_are_refused():
    arguments = gather_arguments(native)
    with pytest.raises(ValueError, match="PyCapsule"):
        native.gather("columns", *arguments[1:])
    with pytest.raises(TypeError):
        native.gather(*arguments[:-1], bytes(760))
    with pytest.raises(ValueError, match="alignment"):
        native.gather(arguments[0], np.zeros(57, "u1")[1:], *arguments[2:])


@pytest.mark.parametrize(
    ("name", "rows"),
    [("write", [[2, 1], [3, 1]]), ("append", [[2, 1], [4, 1]]), ("evict", [[2, 1], [0, 0]])],
)
def test_writing_and_evicting_agree_with_their_fallbacks(name, rows):
    ours, theirs = tables_arguments(name), tables_arguments(name)
    assert with_tables(native, name, ours) == with_tables(fallback, name, theirs)
    assert [array.tolist() for array in ours[:6]] == [array.tolist() for array in theirs[:6]]
    assert ours[0][:2, :2].tolist() == rows


@pytest.mark.parametrize(
    "name", ["weigh", "place", "assign", "descend", "discount", "write", "append", "evict"]
)
@settings(max_examples=300)
@given(data=st.data())
def test_wild_input_is_refused_or_stays_inside_the_buffers(name, data):
    has_tables = name in ("write", "append", "evict")
    arguments = corrupt(data, tables_arguments(name) if has_tables else arguments_of(name, native))
    with between_fences(arguments), contextlib.suppress(ValueError, OverflowError):
        with_tables(native, name, arguments) if has_tables else getattr(native, name)(*arguments)


@settings(max_examples=600)
@given(st.data(), st.booleans())
def test_gather_refuses_wild_input_or_stays_inside_its_buffer(data, spoil_columns):
    arguments = gather_arguments(native)
    try:
        if spoil_columns:
            arguments[0] = native.attach(*corrupt(data, attach_arguments()))
        else:
            corrupt(data, arguments)
    except ValueError:
        return
    fenced = np.full(len(arguments[-1]) + 2000, 9, "u1")
    try:
        native.gather(*arguments[:-1], fenced[1000:-1000])
    except ValueError:
        assert (fenced == 9).all()
    assert (fenced[:1000] == 9).all()
    assert (fenced[-1000:] == 9).all()


def priority_arguments(name, kernel):
    """Pages of 4 rows. Rows 0 to 7 have slots 4 to 11, and rows 8 to 11 the first four."""
    slots = np.zeros(12, SLOT)
    slots["value"], slots["owner"][:4] = 1, 1
    head, order = [2, np.array([2, 0, 1]), slots], np.array([[0, 1, 2, 2**62], [1, 2, 0, -1]])
    spans, nodes = np.array([[1, 3, 0], [10, 1, 0]]), np.zeros(16 + 2 * 9)
    kernel.assign(nodes, 12, np.array([5, 7, 2]), np.array([1.0, 3, 4]))
    keys, runs = (
        np.uint32([[2, 0], [6, 0], [11, 0], [2, 0]]),
        np.array([[1, 1, 5, 0], [2, 10, 2, 5]]),
    )
    return (
        head
        + {
            "highest": [np.array([0.0, 9, 9, 5, 9, 9]), table()],
            "enrol": [np.ones(6), order, table(), runs, 4, 9.0],
            "moved": [order, spans, np.array([[2, 4, 0], [10, 0, 0]])],
            "prioritize": [
                np.ones(6),
                order,
                table(),
                keys,
                np.float32([7, 8, 2, 3]),
                np.zeros(4, int),
                np.zeros(4),
            ],
            "reprice": [spans, nodes, np.array([6, 8]), np.array([2.0, 2])],
            "pick": [spans, nodes, np.array([0.0, 0.5, 0.99]), np.zeros((2, 3), int)],
        }[name]
    )


@pytest.mark.parametrize(
    ("name", "result", "output", "expected"),
    [
        ("enrol", True, 2, [(1, 1), (1, 1), (9, 1), (9, 1), *[(1, 0)] * 5, (9, 0)]),
        ("moved", [5, 2, 8, 9], 1, [2, 0, 1]),
        ("highest", 1, 3, [0, 1, 1, 1, 1, 1]),
        ("prioritize", 3, 8, [6, 3, 6]),
        ("reprice", None, 4, [0, 0, 4, 0, 0, 1, 2, 3, 0]),
        ("pick", None, 6, [[1, 0, 0], [0, 0, 2]]),
    ],
)
def test_each_function_of_priorities_agrees_with_its_fallback(name, result, output, expected):
    outcomes = []
    for kernel in (native, fallback):
        arguments = priority_arguments(name, kernel)
        assert np.array(getattr(kernel, name)(*arguments)).tolist() == result
        assert arguments[output].tolist()[: len(expected)] == expected
        outcomes.append([a.tolist() for a in arguments[:7] if type(a) is np.ndarray])
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("name", ["enrol", "moved", "prioritize", "reprice", "pick"])
@settings(max_examples=300)
@given(data=st.data())
def test_wild_input_to_priorities_stays_inside_the_buffers(name, data):
    arguments = corrupt(data, priority_arguments(name, native))
    with between_fences(arguments), contextlib.suppress(ValueError, OverflowError, MemoryError):
        getattr(native, name)(*arguments)


@pytest.mark.parametrize(
    "layout",
    [((3,), "f4", 0), ((3,), np.dtype("O"), 0), ((-1,), np.dtype("u1"), 0), 7]
    + [((n,), np.dtype("f4"), offset) for n, offset in ((3, 1), (4, 0), (2**61, 0), (0, -1))],
)
def test_a_view_that_is_not_of_numbers_inside_the_buffer_is_refused(layout):
    with pytest.raises(ValueError, match="layout|too big"):
        native.views(np.zeros(16, "u1"), 4, (layout,))


@given(st.lists(st.sampled_from([1, 2, 70, 2**20, 2**40]), min_size=1, max_size=70), st.data())
def test_a_row_is_found_however_its_blocks_lie(gaps, data):
    firsts, sizes = np.cumsum([2 + gap for gap in gaps]), np.array([8])
    extents = np.array([[first, 3, 0, 3 * i] for i, first in enumerate(firsts)])
    columns = native.attach(extents, sizes, (firsts[:, None] + np.arange(3),))
    rows = firsts + data.draw(st.integers(0, 1))
    positions = np.array([[row, 1, 1, 0, 0, 1, 0] for row in rows])
    out, outputs = (
        np.zeros(8 * len(rows) + 64, "u1"),
        np.array([Output(Kind.COLUMN, Window.FIRST, 0, 0)]),
    )
    shift = native.gather(columns, positions, 1, 1.0, outputs, out)
    assert out[shift:][: 8 * len(rows)].view(np.int64).tolist() == rows.tolist()
