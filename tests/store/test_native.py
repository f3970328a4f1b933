"""The C functions, called directly. Under the sanitizers, a missed bound ends the process."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rltask.store import twin

native = pytest.importorskip("rltask.store._native")

WILD = st.integers(-3, 20) | st.sampled_from([-(2**63), -(2**31), 2**31, 2**61, 2**62, 2**63 - 1])


def attach_arguments():
    """Rows 1 to 6 in two adjoining blocks, and rows 10 to 12 after a gap."""
    extents, row_bytes = np.array([[1, 4], [5, 2], [10, 3]]), np.array([3, 8])
    columns = [
        np.arange(n * size, dtype="u1") + first for first, n in extents.tolist() for size in (3, 8)
    ]
    return [extents, row_bytes, tuple(columns)]


def locate_arguments(by_trajectory=False):
    table = np.array([[1, 5, 0, 1], [10, 2, 0, 2]])
    cumulative = np.array([0, 1, 2] if by_trajectory else [0, 3, 4])
    uniforms = np.array([0, 0.3, 0.6, np.nextafter(1, 0)] * (1 + by_trajectory))
    return [table, cumulative, 0, 2, uniforms, 3, False, by_trajectory, np.zeros((4, 4), int)]


def gather_arguments(kernel):
    positions = np.array([[3, 3, 3, 1], [10, 3, 2, 2]])
    outputs = np.array([[kind, kind % 2, 64 * kind] for kind in range(7)])
    return [kernel.attach(*attach_arguments()), positions, 4, outputs, np.full(520, 9, "u1")]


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


@pytest.mark.parametrize("by_trajectory", [False, True])
def test_locate_agrees_with_its_twin(by_trajectory):
    ours, theirs = locate_arguments(by_trajectory), locate_arguments(by_trajectory)
    assert native.locate(*ours) == twin.locate(*theirs) == (2, 3)
    assert ours[-1].tolist() == theirs[-1].tolist()
    assert ours[-1][-1].tolist() == [10, 2, 2, 2]


def test_gather_agrees_with_its_twin():
    results = []
    for kernel in (native, twin):
        arguments = gather_arguments(kernel)
        shift = kernel.gather(*arguments)
        results.append(arguments[-1][shift : shift + 7 * 64].tolist())
    assert results[0] == results[1]
    assert results[0][:12] == [7, 8, 9, 10, 11, 12, 5, 6, 7, 0, 0, 0]


@pytest.mark.parametrize(
    "position",
    [
        [0, 1, 1, 0],
        [5, 2, 2, 0],
        [7, 1, 1, 0],
        [12, 1, 1, 0],
        [1, 5, 5, 0],
        [1, 2, 3, 0],
        [1, 0, 0, 0],
    ],
)
def test_a_slice_outside_the_tape_or_the_batch_is_refused_before_any_write(position):
    arguments = gather_arguments(native)
    arguments[1][1] = position
    with pytest.raises(ValueError, match="slice"):
        native.gather(*arguments)
    assert (arguments[-1] == 9).all()


@pytest.mark.parametrize("output", [[7, 0, 0], [0, 2, 0], [0, -1, 0], [0, 0, -64], [0, 1, 512]])
def test_an_output_outside_the_buffer_or_the_columns_is_refused(output):
    arguments = gather_arguments(native)
    arguments[3][0] = output
    with pytest.raises(ValueError, match="output"):
        native.gather(*arguments)


@pytest.mark.parametrize("uniform", [-0.1, 1, np.nan, np.inf])
def test_a_number_that_is_no_uniform_is_refused(uniform):
    arguments = locate_arguments()
    arguments[4][2] = uniform
    with pytest.raises(ValueError, match="uniform"):
        native.locate(*arguments)


def test_objects_of_the_wrong_kind_are_refused():
    arguments = gather_arguments(native)
    with pytest.raises(ValueError, match="PyCapsule"):
        native.gather("tape", *arguments[1:])
    with pytest.raises(TypeError):
        native.gather(*arguments[:-1], bytes(520))
    with pytest.raises(ValueError, match="alignment"):
        native.gather(arguments[0], np.zeros(33, "u1")[1:], *arguments[2:])


@settings(max_examples=400)
@given(st.data(), st.booleans())
def test_locate_refuses_wild_input_or_stays_inside_a_trajectory(data, by_trajectory):
    arguments = corrupt(data, locate_arguments(by_trajectory))
    try:
        native.locate(*arguments)
    except ValueError:
        return
    table = arguments[0].reshape(-1, 4).tolist()
    for row, _, steps, _ in arguments[-1].reshape(-1, 4).tolist():
        assert any(first <= row and row + steps <= first + n for first, n, _, _ in table)


@settings(max_examples=600)
@given(st.data(), st.booleans())
def test_gather_refuses_wild_input_or_stays_inside_its_buffer(data, spoil_tape):
    arguments = gather_arguments(native)
    try:
        if spoil_tape:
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
