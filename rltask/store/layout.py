"""The integer arrays that Python, `_native.c` and its twin pass to one another."""

import enum

ALIGNMENT = 64  # JAX on CPU takes an array so aligned without a copy.

# A table entry, int64[4], is one trajectory. It fills steps + 1 rows of the tape from ROW on.
ROW, STEPS, EPOCH, FLAGS = range(4)
ENDING = 3  # The bits of FLAGS that hold OPEN, TERMINATED or TRUNCATED.
NO_DIST_INPUTS = 4  # Its dist_inputs are zeros that stand in for none.

# A position, int64[4], is one slice: its first row, its number of rows, how many of those are
# steps (all but a final state), and its trajectory's ending if it reaches that far, else OPEN.
POSITION_COUNT, POSITION_STEPS, POSITION_ENDING = 1, 2, 3


class Kind(enum.IntEnum):
    """What the gather writes to an output, which is int64[3]: kind, column, byte offset."""

    ROWS = 0  # [B, L, ...]: a column's rows, padded with zeros
    NEXT = 1  # [B, ...]: a column's row after the last step
    MASK = 2  # float32[B, L]
    TERMINATED = 3  # bool[B, L]
    TRUNCATED = 4  # bool[B, L]
    KEYS = 5  # uint32[B, L, 2]: the low and high halves of each step's row number
    ONES = 6  # float32[B]


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT
