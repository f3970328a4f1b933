"""The C functions, called directly. Under the sanitizers, a missed bound ends the process."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rltask.kernel import fallback
from rltask.kernel.fallback.drawing import uniforms
from rltask.kernel.fallback.priorities import insert, power
from rltask.kernel.fallback.tree import assign
from rltask.kernel.layout import (
    MIXED,
    NOTE_BITS,
    SLOT,
    Branch,
    By,
    Form,
    Kind,
    Output,
    Owned,
    Rule,
    Step,
    Whole,
    Window,
    tree_levels,
)
from rltask.store.columns.blocks import Block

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


def rule_of(length, live_length=0, history=0, **more):
    return np.array(Rule(length, 1, live_length, 0, history, False, **more), int)


def giving(uniform):
    """Returns a generator whose next draw's first item has this number, rounded down to 53 bits."""
    x = int(uniform * 2**53) << 11
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        x = (x ^ x >> shift ^ x >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
    bits = np.random.PCG64(0)
    bits.state = bits.state | {"state": {"state": (x - 0x9E3779B97F4A7C15) % 2**64, "inc": 1}}
    return np.random.Generator(bits.advance(-1))


def tree_of(leaves):
    sizes = tree_levels(len(leaves))
    assign(nodes := np.zeros(sum(sizes + sizes[1:])), len(leaves), np.arange(len(leaves)), leaves)
    return nodes


def arguments_of(name):
    name, _, variant = name.partition(" ")
    more = {"stride": 2, "lead": 2 * (variant == "fair"), "burn_in": 1} if variant else {}
    spans, rule = np.array([[1, 3, 0], [10, 1, 0]]), rule_of(3, 3, 1, **more)
    given = np.array([[1, n, n, 1, 0, n, 0, 0] for n in (3, 2, 1, 4, 4)])
    positions, found = np.zeros((3, 8), int), np.array([[0, -1, 1], [2, 0, 0]])
    odds = [spans, rule, 3, tree_of([3, 1]), 2, table()]
    return {
        "weigh": [0 * spans, rule, table(), np.array([0, 4]), np.array([1, 0])],
        "place": [spans, rule, table(), 3, positions, found],
        "choose": [*odds, giving(0.5), 0.0, positions],
        "reweigh": [*odds, np.array([0 if variant else 1, 4]), np.array([1, 0, 1])],
        "pack": [given, 2, 4, int(variant == "whole"), 0 * given],
        "discount": [np.float32([1, 2, 4]), np.zeros(3, np.float32), 0.5],
    }[name]


def called(kernel, name, arguments):
    if (name := name.split()[0]) in ("choose", "reweigh"):
        arguments = kernel.odds(*arguments[:5], By.ITEM, 1), *arguments[5:]
    return getattr(kernel, name)(*arguments)


def tables_arguments(name):
    """Lane 0 has an open episode on rows 1 to 3. Its first step is in a run, its second a note."""
    table, runs, notes = np.zeros((3, 10), int), np.zeros((5, 4), int), np.zeros(6, int)
    table[0], notes[0] = [1, 2, 0, 24, 1, 1, 0, 1, 0, 0], 1 << NOTE_BITS | 2
    runs[:2], lanes = [[1, 1, 1, 0], [MIXED, 0, 1, 1]], np.array([[4, 2, 1, 1, 1, 1, 0]])
    counts, tally = np.array([0, 1, 0, 2, 0, 2, 2, 1, 2, 0, 0, 1, 6]), np.array([0, 1, 2, 1, 1, 1])
    tables = [table, np.zeros(4, "u4"), runs, notes, np.zeros(300, int), lanes, counts, tally]
    if name in ("evict", "runs"):
        return [*tables, *{"evict": (1, 0), "runs": (0, 9, 9)}[name]]
    tables += [1, 0, tally.copy(), 99, np.array([1, 2])]  # The limit, and the roles.
    tally[:], rewards = [1, 0, 0, 0, 0, -1], np.ones(1, np.float32)
    if name == "append":
        return [*tables, 0, np.ones((2, 3), "u1"), rewards, 0, 0, 0, 0, 1, 0]
    owned = np.array([0]), np.zeros(1)
    return [*tables, *owned, 2, np.ones((1, 3), int), rewards, np.zeros(1, bool)]


def with_tables(kernel, name, arguments):
    tables, limit = tuple(arguments[:8]), tuple(arguments[8:12])
    if name in ("evict", "runs"):
        return np.asarray(getattr(kernel, name)(tables, *limit)).tolist()
    extents, _, buffers = attached = attach_arguments()
    blocks = tuple(
        Block([buffers[2 * i].reshape(n, 3), buffers[2 * i + 1].view("f4")])
        for _, n, i, _ in extents.tolist()
    )
    examples = np.zeros((0, 3), "u1"), np.zeros(0, np.float32)
    form = Form(arguments[12], examples, (0, Branch(tuple, ()), None, None, None))
    head = tables, limit, kernel.attach(*attached), blocks, form
    if name == "append":
        lane, rows, rewards, *numbers = arguments[13:]
        return kernel.append(*head, lane, 0.5, (Whole([rows, rewards], tables[7], *numbers),))
    lanes, totals, mode, rows, rewards, flags = arguments[13:]
    step = Step(rows, (), reward=rewards, terminated=flags, truncated=flags)
    return kernel.write(*head, Owned(lanes, totals, True), mode, 9.0, step)


def gather_arguments(shift=0):
    positions = np.array([[3, 3, 3, 1, 2, 3, 0, shift], [10, 3, 2, 2, 0, 2, 1, shift]])
    outputs = [
        Output(Kind.COLUMN, Window.POSITIONS, 0, 0),
        Output(Kind.COLUMN, Window.STEPS, 1, 64, frames=2, interleave=2),
        Output(Kind.COLUMN, Window.AFTER, 0, 128, frames=4, zeros=True, interleave=1),
        Output(Kind.KEYS, Window.FIRST, 0, 192, frames=4),
        *(Output(Kind(k), Window(1 + (4 < k < 8)), 1, 192 + 64 * k) for k in range(1, 10)),
    ]
    layouts = (((768,), np.dtype("u1"), 0), None, ((2, 4), np.dtype("f4"), 768))
    return [np.array([3, 4]), np.array(outputs), layouts, 2, 4, 800, False, tuple, positions]


def packed_arguments():
    """Two rows of 4. One has two positions, and the other has one and padding."""
    positions = [[4, 2, 2, 1, 3, 2, 0, 0], [10, 2, 1, 0, 0, 2, 1, -2], [1, 2, 2, 0, 0, 5, 0, -4]]
    kinds = Kind.MASK, Kind.KEYS, Kind.TERMINATED, Kind.NUMBER, Kind.SEGMENT, Kind.BEGINS
    outputs = [
        Output(Kind.COLUMN, Window.POSITIONS, 0, 0),
        Output(Kind.COLUMN, Window.STEPS, 1, 64, frames=2, interleave=2),
        Output(Kind.STEP_DISCOUNT, Window.STEPS, 0, 128),
        *(Output(kind, Window.POSITIONS, 0, 192 + 64 * i) for i, kind in enumerate(kinds)),
    ]
    sizes = 24, 64, 32, 32, 64, 8, 32, 32, 8
    layouts = tuple(((size,), np.dtype("u1"), 64 * i) for i, size in enumerate(sizes))
    return [
        np.array([3, 4]),
        np.array(outputs),
        layouts,
        2,
        4,
        800,
        False,
        tuple,
        np.array(positions),
    ]


def gathered(kernel, arguments, columns=None):
    """Fills a buffer of nines, in which no byte beyond the plan's may change."""
    *planned, positions = arguments
    plan, spares = kernel.plan(*planned), [None]
    given = positions, plan, columns or kernel.attach(*attach_arguments()), 0.5, spares
    if kernel is not native or planned[5] != 800:
        return kernel.gather(*given)
    kernel.gather(*given)
    spares[0][0][:] = 9
    address, arrays = spares[0][0].ctypes.data, kernel.gather(*given)
    assert spares[0][0].ctypes.data == address
    assert (np.delete(spares[0][0], slice(-address % 64, -address % 64 + 800)) == 9).all()
    return arrays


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
        ("weigh", 0, [[1, 3, 0], [11, 1, 0]]),
        ("place", 4, [[3, 3, 3, 1, 2, 3, 0, 0], [*[0] * 6, -1, 0], [11, 1, 1, 2, 5, 1, 1, 0]]),
        (
            "place strided",
            4,
            [[4, 2, 2, 1, 3, 2, 0, 0], [*[0] * 6, -1, 0], [11, 1, 1, 2, 5, 1, 1, 1]],
        ),
        ("place fair", 4, [[2, 4, 4, 1, 1, 4, 0, 0], [*[0] * 6, -1, 0], [11, 1, 1, 2, 5, 1, 1, 1]]),
        ("weigh strided", 0, [[1, 2, 0], [11, 1, 0]]),
        ("weigh fair", 0, [[1, 3, 0], [11, 1, 0]]),
        (
            "pack",
            4,
            [
                [1, 3, 3, 1, 0, 3, 0, 0],
                [1, 1, 1, 1, 0, 1, 0, -1],
                [1, 2, 2, 1, 0, 2, 0, -4],
                [1, 2, 2, 0, 0, 4, 0, -6],
            ],
        ),
        (
            "pack whole",
            4,
            [
                [1, 3, 3, 1, 0, 3, 0, 0],
                [1, 1, 1, 1, 0, 1, 0, -1],
                [1, 2, 2, 1, 0, 2, 0, -4],
                [0] * 8,
            ],
        ),
        ("reweigh", 3, [0] * 9),
        ("reweigh strided", 3, [2, 1, *[0] * 6, 3, 1]),
        ("choose", 8, [[3, 3, 3, 1, 2, 3, 0, 0]]),
        ("discount", 1, [3, 4, 4]),
    ],
)
def test_each_function_agrees_with_its_fallback(name, output, expected):
    ours, theirs = arguments_of(name), arguments_of(name)
    assert called(native, name, ours) == called(fallback, name, theirs)
    assert ours[output].tolist() == theirs[output].tolist()
    assert ours[output].tolist()[: len(expected)] == expected


def picked(kernel, masses, uniform, n=1):
    """Returns which of some steps with these masses a uniform number draws, and its weight."""
    size, positions, weights = len(masses), np.zeros((n, 8), int), np.zeros(n, "f4")
    slots = 0, np.arange(size) + 1, np.zeros(size, SLOT), np.zeros(2, "i4")
    index = np.array([[1, size, 0]]), rule_of(1), 1
    odds = kernel.odds(*index, tree_of(masses), size, By.MASS, 1, slots, 1.0)
    kernel.choose(odds, np.array([[1, size, *[0] * 8]]), giving(uniform), 0.5, positions, weights)
    return (positions[:, 0] - 1).tolist(), weights.tolist()


@pytest.mark.parametrize("kernel", [native, fallback])
@pytest.mark.parametrize("n", [1, 16])
def test_a_mass_on_a_boundary_belongs_to_the_item_after_it(kernel, n):
    found = [picked(kernel, [1, 2, 1, 4], at / 8, n)[0][0] for at in (0, 1, 2.99, 3, 7.99)]
    assert found == [0, 1, 1, 2, 3]


@given(
    st.lists(st.sampled_from([0, 0, 5e-324, 1e-300, 0.1, 1 / 3, 7, 1e150]), max_size=99),
    st.sampled_from([5e-324, 1e-300]),
    st.sampled_from([1, 16, 40, 300]),  # These begin on each level.
)
def test_a_descent_never_ends_on_a_zero_however_the_sums_round(values, last, n):
    masses = [*values, last, 0]
    for uniform in (0, 0.1, np.nextafter(1, 0)):
        assert (ours := picked(native, masses, uniform, n)) == picked(fallback, masses, uniform, n)
        assert np.take(masses, ours[0]).all()


def test_the_numbers_of_a_draw_are_those_of_splitmix64():
    # Its first three for the seed 0, which a generator in the state 0 gives.
    bits = np.random.PCG64(0)
    bits.state = bits.state | {"state": {"state": 0, "inc": 1}}
    known = 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F
    numbers = uniforms(np.random.Generator(bits.advance(-1)), 3)
    assert numbers.tolist() == [(x >> 11) / 2**53 for x in known]


@pytest.mark.parametrize("exponent", [0, 0.4, 0.6, 1, 2, 4])
def test_a_power_has_the_same_bits_in_both_kernels_and_ten_right_digits(exponent):
    values = np.append(10 ** np.random.default_rng(0).uniform(-70, 38, 997), [0, 1, 5e-324])
    (slots := np.zeros(1000, SLOT))["value"], nodes = values, tree_of([0] * 1000)
    insert(cells := np.full(2000, -1, "i4"), pages := np.arange(1000) + 1, pages - 1)
    index, first = (np.zeros((1, 3), int), rule_of(1), 1), np.array([0])
    odds = native.odds(*index, nodes, 1000, By.MASS, 1, (0, pages, slots, cells), exponent)
    native.reweigh(odds, np.array([[1, 1000, *[0] * 8]]), first, first)
    assert nodes.tolist() == tree_of(power(values, exponent)).tolist()
    np.testing.assert_allclose(nodes[:997], values[:997] ** exponent, 1e-10)
    assert (*nodes[997:999], nodes[999] > 0) == (0, 1, True)


@pytest.mark.parametrize("entries", [1, 9, 700])
def test_a_number_gives_the_same_item_whichever_level_the_guide_has_reached(entries):
    rng, rule = np.random.default_rng(entries), rule_of(1)
    counts = rng.choice([0, 0, 1, 2, 900], entries)
    counts[-1] += 1
    held = np.zeros((entries, 10), int)
    held[:, 0], held[:, 1] = counts.cumsum() - counts, counts  # So a unit's number is its row.
    odds = native.odds(held[:0, :3], rule, 1, tree_of(counts), entries, By.ITEM, 2)
    for n in (1, 5, 30, 200, 2000, 9000, 1):
        native.choose(odds, held, np.random.default_rng(n), 0, positions := np.zeros((n, 8), int))
        units = uniforms(np.random.default_rng(n), n) * counts.sum()
        assert positions[:, 0].tolist() == units.astype(int).tolist()


@given(st.lists(st.integers(0, 5), min_size=40, max_size=150), st.integers(1, 40), st.booleans())
def test_both_kernels_pack_alike(counts, n, is_whole):
    given = np.array([[i + 1, c, c, 1, 0, c, i, 0] for i, c in enumerate(counts)])
    ours, theirs = 0 * given, 0 * given
    laid = native.pack(given, n, 5, is_whole, ours)
    assert laid == fallback.pack(given, n, 5, is_whole, theirs)
    assert ours[:laid].tolist() == theirs[:laid].tolist()


def test_several_positions_share_a_row_in_both_kernels():
    ours, theirs = (gathered(kernel, packed_arguments()) for kernel in (native, fallback))
    assert [array.tolist() for array in ours] == [array.tolist() for array in theirs]
    assert ours[4].view(int).tolist() == [4, 5, 10, 11, 1, 2, 0, 0]
    assert ours[8].tolist() == [1, 0, 1, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("shift", [0, 1])
def test_gather_agrees_with_its_fallback(shift):
    ours, theirs = (gathered(kernel, gather_arguments(shift)) for kernel in (native, fallback))
    for start, size in zip(range(0, 768, 64), [24, 64, 24, 64, 32, 64, *[8] * 5, 32], strict=True):
        assert ours[0][start:][:size].tolist() == theirs[0][start:][:size].tolist()
    assert (ours[1], ours[2].tolist()) == (None, theirs[2].tolist())
    assert (
        ours[0][:12].tolist()
        == np.roll([7, 8, 9, 10, 11, 12, 5, 6, 7, 0, 0, 0], 3 * shift).tolist()
    )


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
def test_a_slice_outside_the_columns_or_the_batch_is_refused(position):
    arguments = gather_arguments()
    arguments[-1][1, :5] = position
    with pytest.raises(ValueError, match="slice"):
        gathered(native, arguments)


@pytest.mark.parametrize("shifts", [(-1, 0), (2, 0), (0, -2), (0, 2), (0, 2**63 - 1), (5, -4)])
def test_positions_that_overlap_or_leave_the_batch_are_refused(shifts):
    arguments = gather_arguments()
    arguments[-1][:, 7] = shifts
    with pytest.raises(ValueError, match="slice"):
        gathered(native, arguments)


def test_more_positions_than_rows_are_refused_if_an_output_has_one_value_for_each():
    with pytest.raises(ValueError, match="wrong size"):
        gathered(native, [*gather_arguments()[:-1], packed_arguments()[-1]])


@pytest.mark.parametrize(
    ("member", "value"),
    [
        (0, 13),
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
    arguments = gather_arguments()
    arguments[1][0, member] = value
    with pytest.raises(ValueError, match="output"):
        gathered(native, arguments)


def test_objects_of_the_wrong_kind_are_refused():
    *planned, positions = gather_arguments()
    with pytest.raises(ValueError, match="PyCapsule"):
        gathered(native, gather_arguments(), native.plan(*planned))
    with pytest.raises(ValueError, match="alignment"):
        gathered(native, [*planned, np.zeros(positions.nbytes + 1, "u1")[1:]])
    arguments = arguments_of("choose")
    with pytest.raises(AttributeError, match="bit_generator"):
        called(native, "choose", [*arguments[:6], np.random.RandomState(), *arguments[7:]])


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("write", [[2, 1], [3, 1]]),
        ("append", [[2, 1], [4, 1]]),
        ("evict", [[2, 1], [0, 0]]),
        ("runs", [[1, 2], [0, 0]]),
    ],
)
def test_writing_and_evicting_agree_with_their_fallbacks(name, rows):
    ours, theirs = tables_arguments(name), tables_arguments(name)
    assert with_tables(native, name, ours) == with_tables(fallback, name, theirs)
    assert [array.tolist() for array in ours[2:8]] == [array.tolist() for array in theirs[2:8]]
    assert ours[0].tolist() == theirs[0].tolist()
    assert ours[0][:2, :2].tolist() == rows


@pytest.mark.parametrize(
    "name",
    [
        *("weigh", "weigh fair", "place", "place strided", "place fair", "pack", "pack whole"),
        *("reweigh", "choose", "discount", "write", "append", "evict", "runs"),
    ],
)
@settings(max_examples=150)
@given(data=st.data())
def test_wild_input_is_refused_or_stays_inside_the_buffers(name, data):
    has_tables = name in ("write", "append", "evict", "runs")
    arguments = corrupt(data, tables_arguments(name) if has_tables else arguments_of(name))
    with between_fences(arguments), contextlib.suppress(ValueError, OverflowError):
        with_tables(native, name, arguments) if has_tables else called(native, name, arguments)


@settings(max_examples=600)
@given(st.data(), st.booleans(), st.sampled_from([gather_arguments, packed_arguments]))
def test_gather_refuses_wild_input_or_stays_inside_its_buffer(data, spoil_columns, make):
    with contextlib.suppress(ValueError, MemoryError):
        if spoil_columns:
            gathered(native, make(), native.attach(*corrupt(data, attach_arguments())))
        else:
            gathered(native, corrupt(data, make()))


def priority_arguments(name, stride=0):
    """Pages of 4 rows. Rows 0 to 7 have slots 4 to 11, and rows 8 to 11 the first four."""
    slots, cells, pages = np.zeros(16, SLOT), np.full(8, -1, "i4"), np.array([2, 0, 1, -1])
    slots["value"], slots["owner"][:4] = 1, 1
    insert(cells, pages[:3], np.arange(3))
    own, rule = [2, pages, slots, cells], rule_of(2, stride=stride)
    spans, nodes = np.array([[1, 3, 0], [10, 1, 0]]), tree_of([0, 0, 4, 0, 0, 1, 0, 3, *[0] * 8])
    keys, given = np.uint32([[2, 0], [6, 0], [11, 0], [2, 0]]), np.float32([7, 8, 2, 3])
    runs, own = np.array([[1, 1, 5, 0], [2, 10, 3, 5]]), [*own, spans, rule, 2, nodes, 16]
    return (
        own
        + {
            "highest": [np.array([0.0, 9, 9, 9, 5, 9, 9, 0]), table()],
            "enrol": [np.ones(8), table(), runs, 4, 9.0, 0],
            "reweigh": [table(), np.array([0]), np.array([0, 0])],
            "prioritize": [np.ones(8), table(), keys, given],
            "choose": [table(), giving(0.5), 1.0, np.zeros((3, 8), int), given[:3]],
            "draw": [table(), giving(0.5), 1.0, 3],
        }[name]
    )


def with_priorities(kernel, name, arguments):
    slots, rest = tuple(arguments[:4]), arguments[9:]
    odds = kernel.odds(*arguments[4:9], By.MASS, 1, slots, 1.0)
    if name == "prioritize":
        return kernel.prioritize(slots, *rest, {0: odds}, 1)
    if name == "draw":
        outputs = Output(Kind.WEIGHT, Window.FIRST, 0, 0), Output(Kind.COLUMN, Window.STEPS, 0, 64)
        layouts = ((3,), np.dtype("f4"), 0), ((3, 2, 3), np.dtype("u1"), 64)
        plan = kernel.plan(
            np.array([3, 4]), np.array(outputs), layouts, rest.pop(), 2, 99, 0, tuple
        )
        batch = kernel.draw(odds, *rest, plan, kernel.attach(*attach_arguments()), 0.5, [])
        return batch and [array.tolist() for array in batch]
    return getattr(kernel, name)(slots if name in ("highest", "enrol") else odds, *rest)


@pytest.mark.parametrize(
    ("name", "result", "output", "expected"),
    [
        (
            "enrol",
            3,
            2,
            [(1, 1), (1, 1), (9, 1), (9, 1), *[(1, 0)] * 5, (9, 0), (1, 0), (1, 0), (9, 1)],
        ),
        ("highest", 1, 9, [0, 1, 1, 1, 1, 1, 1, 0]),
        ("prioritize", True, 7, [0, 0, 4, 0, 0, 1, 3, 3, 0]),
        ("reweigh", None, 7, [0, 0, 4, 0, 0, 1, 0, 3, 1, 0]),
        ("choose", (2, 2, False), 12, [[1, 2, 2, 0, 0, 5, 0, 0]]),
    ],
)
def test_each_function_of_priorities_agrees_with_its_fallback(name, result, output, expected):
    outcomes = []
    for kernel in (native, fallback):
        arguments = priority_arguments(name)
        assert with_priorities(kernel, name, arguments) == result
        assert arguments[output].tolist()[: len(expected)] == expected
        outcomes.append([a.tolist() for a in arguments if type(a) is np.ndarray])
    assert outcomes[0] == outcomes[1]


def test_a_draw_in_one_call_agrees_with_its_fallback():
    ours, theirs = (
        with_priorities(k, "draw", priority_arguments("draw")) for k in (native, fallback)
    )
    assert ours == theirs
    assert (ours[0][0], ours[1][0]) == (1, [[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize("kernel", [native, fallback])
def test_only_keys_and_priorities_that_need_no_conversion_are_plain(kernel):
    keys, given = np.zeros((4, 3, 2), "u4"), np.zeros((4, 3), "f4")
    plain = (keys, given), (keys, given.astype(float)), (keys[0, 0], given[0, 0, ...])
    assert all(kernel.are_plain(*pair) for pair in plain)
    for own in (keys[::-1], keys.astype("i4"), keys.astype(">u4"), keys[..., 0], keys[1:], [0, 0]):
        assert not kernel.are_plain(own, given)
    for own in (given[::-1], given.astype("f2"), given.astype(">f4"), given.ravel(), given.T, 1.0):
        assert not kernel.are_plain(keys, own)
    assert not kernel.are_plain(keys, np.ma.masked_array(given))


@pytest.mark.parametrize("name", ["enrol", "reweigh", "prioritize", "choose", "draw"])
@settings(max_examples=300)
@given(data=st.data(), stride=st.sampled_from([0, 2]))
def test_wild_input_to_priorities_stays_inside_the_buffers(name, data, stride):
    arguments = corrupt(data, priority_arguments(name, stride))
    with between_fences(arguments), contextlib.suppress(ValueError, OverflowError, MemoryError):
        with_priorities(native, name, arguments)


@pytest.mark.parametrize(
    "layout",
    [((3,), "f4", 0), ((3,), np.dtype("O"), 0), ((-1,), np.dtype("u1"), 0), 7]
    + [((n,), np.dtype("f4"), offset) for n, offset in ((3, 1), (4, 0), (2**61, 0), (0, -1))],
)
def test_a_view_that_is_not_of_numbers_inside_the_buffer_is_refused(layout):
    with pytest.raises(ValueError, match="layout"):
        native.plan(np.zeros(0, int), np.zeros(0, int), (layout,), 1, 1, 12, False, tuple)


@given(st.lists(st.sampled_from([1, 2, 70, 2**20, 2**40]), min_size=1, max_size=70), st.data())
def test_a_row_is_found_however_its_blocks_lie(gaps, data):
    firsts, sizes = np.cumsum([2 + gap for gap in gaps]), np.array([8])
    extents = np.array([[first, 3, 0, 3 * i] for i, first in enumerate(firsts)])
    columns = native.attach(extents, sizes, (firsts[:, None] + np.arange(3),))
    rows = firsts + data.draw(st.integers(0, 1))
    positions = np.array([[row, 1, 1, 0, 0, 1, 0, 0] for row in rows])
    outputs, n = np.array([Output(Kind.COLUMN, Window.FIRST, 0, 0)]), len(rows)
    plan = native.plan(sizes, outputs, (((n,), rows.dtype, 0),), n, 1, 8 * n, False, tuple)
    assert native.gather(positions, plan, columns, 1.0, [])[0].tolist() == rows.tolist()
