"""The arrays and records that Python, the C extension and its fallback pass to one another."""

import enum
from typing import Any, NamedTuple

# A table entry, int64[10], is one trajectory.
ROW, STEPS = 0, 1  # It fills STEPS + 1 rows from ROW on.
EPOCH, FLAGS = 2, 3
ID, EPISODE = 4, 5  # IDs count up from 1. An episode's is its first trajectory's, or a spare one.
START = 6  # The number within the episode of the step at ROW.
FLOOR = 7  # The earliest row that a stack may read. After a cut, it lies before ROW.
FRESH = 8  # If LAZY, the row at which it ended when all its returns were last written.
NEXT = 9  # The ID of the trajectory after its cut, or 0.
ENTRY_SIZE = 10

ENDING = 3  # The bits of FLAGS that hold OPEN, TERMINATED or TRUNCATED.
NO_DIST_INPUTS = 4  # Set only before format 5, whose columns say that of each step.
LAZY = 8  # A writer made it, so its returns are calculated when they are read.
LIVE = 16  # Its writer may still add to it.
HEADLESS = 32  # Its first steps have been evicted.
GONE = 64  # It has left, and its entry waits to be cleared away.

# A run, int64[4], is COUNT steps of one trajectory that arrived one after another. They lie on the
# rows from ROW on, and have the sequence numbers from SEQ on. A trajectory of no steps uses one.
RUN_ID, RUN_ROW, RUN_COUNT, RUN_SEQ = range(4)

# A line of the insertion log is a run, or else has the ID MIXED and stands for the COUNT notes from
# index ROW on. A note, int64, is one step: its entry's ID, and then NOTE_BITS low bits of its row.
# Either kind may list steps that have left, which are those that their entries no longer have.
MIXED, NOTE_BITS = 0, 26
NOTE_REACH = 2 ** (NOTE_BITS - 1)  # A noted step lies fewer rows than this after its entry's first.

# A lane, int64[7], is a range of LANE_ROWS row numbers.
LANE_END = 0  # Its next unused row. Unless it is CLOSED, the last observation is on the one before.
LANE_STATE = 1
LANE_ORIGIN = 2  # The row of its episode's first observation, or 0 before its writer's first reset.
LANE_FLOOR = 3  # The earliest row of its episode that a stack may read.
LANE_EPISODE = 4
LANE_ENTRY = 5  # The ID of its episode's last trajectory, which may have left.
LANE_SPENT = 6  # No row before this one is needed.
LANE_SIZE = 7
LANE_ROWS = 2**40

# A span, int64[3], says which items a trajectory has: COUNT of them, from the row FIRST on.
# The sampler sets SINCE, the earliest row that it wants.
SPAN_FIRST, SPAN_COUNT, SPAN_SINCE = range(3)

# A position, int64[8], is one slice or n-step window. Padding has a count of 0 and an entry of -1.
POSITION_ROW = 0
POSITION_COUNT = 1  # Its rows, ...
POSITION_STEPS = 2  # ... of which all but a final state are steps.
POSITION_ENDING = 3  # Its trajectory's ending if it reaches that far, else OPEN.
POSITION_NUMBER = 4  # Its first step's number in the episode.
POSITION_LEFT = 5  # The steps from its first to the trajectory's end. Negative within a margin.
POSITION_ENTRY = 6
POSITION_SHIFT = 7  # In a batch of width L, the i-th position begins at flat index i L + this.
POSITION_SIZE = 8


class State(enum.IntEnum):
    """How far a lane's episode has come."""

    CLOSED = 0
    READY = 1  # It has an episode's first observation.
    OPEN = 2
    CUT = 3  # Open, and its next step begins another trajectory.


class Mode(enum.IntEnum):
    """What a write does in each of its lanes."""

    CLOSE = 0  # Truncates an open episode.
    RESET = 1  # Likewise, and begins the next.
    STEP = 2
    STEP_OR_RESET = 3  # Where the episode has ended, the observation begins the next.


class Status(enum.IntEnum):
    """How a write went. All but WRITTEN and OVER_LIMIT have changed nothing."""

    WRITTEN = 0
    NEEDS_ROOM = 1
    NO_EPISODE = 2
    BAD_REWARD = 3
    NOT_BLANK = 4  # A step that resets has a reward or an ending.
    NO_KEYS = 5
    MISFIT = 6  # A value does not fit the schema.
    OVER_LIMIT = 7  # It is written, but Python must remove an epoch or free blocks.


class Role(enum.IntEnum):
    """What a write puts in a column."""

    STEP = 0
    OBSERVATION = 1  # On the row after the step's.
    REWARD = 2
    RETURN = 3  # A writer leaves it for a draw to calculate.
    HAS_DIST_INPUTS = 4  # Like a STEP, which makes these two itself.
    HAS_EXTRAS = 5
    GAP = 6  # Like a STEP: 1 less its discount.


class Branch(NamedTuple):
    """A dict, tuple or dataclass of a schema. A part is a Branch, a column's number or None."""

    make: Any  # As in `nest.Structure`.
    parts: Any  # A dict for a dict, and otherwise a tuple.
    flags: Any = None  # If some parts of a dict may be absent, the key of each one's flag.


class Form(NamedTuple):
    """A schema, as a write reads it."""

    roles: Any  # int64: each column's Role.
    examples: tuple[Any, ...]  # For each column, an array of no rows.
    nests: tuple[Branch | int | None, ...]  # For each of STEP_FIELDS.
    fixed: Any = b""  # For each column, whether `dtypes` fixes its dtype, to which floats round.


class Owned(NamedTuple):
    """A writer's lanes."""

    lanes: Any  # int64[n]
    totals: Any  # float64[n]: the return so far in each.
    is_vector: bool  # Whether each value has a first axis of n.


class Step(NamedTuple):
    """One write's values, as the caller gave them. A plain tuple in this order will do."""

    observations: Any = None  # After the step.
    actions: Any = None
    dist_inputs: Any = None
    extras: Any = None
    discount_gaps: Any = None
    reward: Any = 0
    terminated: Any = False
    truncated: Any = False
    reset_observations: Any = None  # Each begins the next episode, if its step ends one.
    mask: Any = None  # Which of the lanes are meant, if not all.
    times: int | None = None  # For a rollout, the length of every value's further first axis.


class Outcome(NamedTuple):
    """What a write returns, as a plain tuple."""

    status: int
    culprit: int  # The index, over times and lanes, of the step that the status is due to.
    steps: int  # How many it has stored.
    # If it is written, float64: the total returns of the episodes that ended, or None if none did.
    # For NEEDS_ROOM, int64: the entries, lines and notes that it takes, and then each lane's rows,
    # unless the columns have those.
    detail: Any


STEP_FIELDS = Step._fields[:5]  # Those that are nests.


class Whole(NamedTuple):
    """One trajectory to append. A plain tuple in this order will do."""

    sources: list[Any]  # For each column its rows, or None for zeros or for returns to calculate.
    epoch: Any  # Its epoch's Tally.
    id: int  # 0 for the next.
    episode: int  # 0 for its own id.
    start: int
    lead: int  # How many of its rows lie before its first step, for stacks.
    steps: int
    flags: int


class Limit(NamedTuple):
    """How far a write evicts. A plain tuple in this order will do."""

    max_steps: int
    kept: int  # As in `evict`.
    oldest: Any  # The Tally of the epoch to take steps from, though never its last.
    release_at: int  # At so many UNRELEASED steps, blocks are to be freed.


class Count(enum.IntEnum):
    """A store's counters, int64[13]."""

    TABLE_LO, TABLE_HI, RUNS_LO, RUNS_HI = range(4)
    JOURNAL_SIZE, NEXT_ID, CLOCK, TRAJECTORIES, STEPS, VERSION = range(4, 10)
    UNRELEASED = 10  # The steps that have left since blocks were last freed.
    NOTES_HI, NOTES_END = 11, 12  # The notes between these are free.


class Tally(enum.IntEnum):
    """An epoch's counters, int64[6]."""

    ID, TRAJECTORIES, STEPS, FIRST_ID, LAST_ID, LAST_SEQ = range(6)


class Rule(NamedTuple):
    """At which rows of a trajectory an item starts."""

    length: int  # So many positions must follow, unless the trajectory has fewer in all.
    min_length: int  # A trajectory with fewer positions has no item.
    live_length: int  # If not 0, so many steps must follow in a trajectory that is LIVE.
    margin: int  # So many positions follow the last step: the final state, and then blank ones.
    history: int  # So many earlier frames must be held, unless the episode starts among them.
    whole: bool  # Whether an item needs every step that the trajectory ever had.
    stride: int = 0  # If over 1, items start at the first step, and at multiples of this number.
    lead: int = 0  # An item may start so many rows before the first, and is then that much shorter.
    burn_in: int = 0  # So many rows come before an item: its trajectory's, or else padding.


class By(enum.IntEnum):
    """What the leaves of an index's sum tree are."""

    ITEM = 0  # For each entry, how many items it has.
    TRAJECTORY = 1  # For each entry, 1 if it has any.
    MASS = 2  # For each slot, its priority ** alpha if an item starts there, or else 0.


class Kind(enum.IntEnum):
    """What the gather writes to an output."""

    COLUMN = 0  # A column's rows.
    MASK = 1  # float32
    KEYS = 2  # uint32[2]: the low and high halves of a row number.
    TERMINATED = 3  # bool
    TRUNCATED = 4  # bool
    SUM = 5  # float32[B]: the discounted sum of a float32 column over the steps.
    COUNT = 6  # int32[B]: the steps.
    DISCOUNT = 7  # float32[B]: the product of the steps' gammas, or 0 if terminated.
    NUMBER = 8  # int32: each step's number in its episode.
    STEP_DISCOUNT = 9  # float32: each step's own discount.
    SEGMENT = 10  # int32: 1 for the first position in a row of the batch, 2 for the next, ...
    BEGINS = 11  # bool: true on each position's first row.
    WEIGHT = 12  # float32[B]: the weight of an item that it draws by mass, or else as MASK.
    BLANK = 13  # float32[B], which the gather leaves for the sampler to write.


class Window(enum.IntEnum):
    """Which rows of each position an output covers. The rest of it is zero."""

    POSITIONS = 0  # [B, L]: the steps, and a final state.
    STEPS = 1  # [B, L]
    FIRST = 2  # [B]: the first step.
    AFTER = 3  # [B]: the row after the last step.
    NEXT_STEP = 4  # [B]: the same, if it is a step of this trajectory.


class Output(NamedTuple):
    """One array of a batch."""

    kind: Kind
    window: Window
    column: int
    offset: int  # In bytes.
    frames: int = 1  # Each row comes with the frames - 1 before it.
    zeros: bool = False  # Whether frames before the episode's start are zero, not the first.
    interleave: int = 0  # The size of an element if the stack is the last axis, else 0.
    gaps: int = -1  # The column that has 1 less each step's discount, if there is one.


# A slot holds one step's priority, and the index of an entry that may hold that step.
SLOT = [("value", "f8"), ("owner", "i8")]

FAN = 8  # The children of a node of the sum tree: one cache line.


def tree_levels(leaves: int) -> list[int]:
    """Returns the size of each level of a sum tree, from the leaves to the root.

    The tree is one float64 array: the sums of all levels, and then for each node above the
    leaves its least positive leaf, or 0.
    """
    sizes: list[int] = []
    while not sizes or leaves > 1:
        leaves = -(-leaves // FAN)
        sizes.append(leaves * FAN)
    return [*sizes, 1]
