"""What `timestep_to_np` makes of each row, on a second tape with the same row numbers."""

from collections.abc import Callable, Sequence

from rltask import timestep, trajectory
from rltask.fields import Array
from rltask.stacks import Stack
from rltask.store import reading
from rltask.store.layout import ROW, STEPS
from rltask.store.schema import Schema
from rltask.store.table import ranges_of
from rltask.store.tape import Range, Tape
from rltask.timestep import TimestepToNp


class Conversion:
    """The converter sees the stacks that the policy sees, so its results are not stacked again."""

    def __init__(self, converter: TimestepToNp, gamma: float, stack: Stack | None) -> None:
        self.converter, self._gamma, self._stack = converter, gamma, stack
        self.tape = Tape(Schema({}))
        self.pending: set[int] = set()  # The IDs of entries that writers have added to since.

    def extended(
        self, raw: Tape, entries: Array, held_ranges: Callable[[], Sequence[Range]], lane_rows: int
    ) -> Tape:
        """Returns the tape with these entries converted. The rows of others are as they were."""
        tape = self.tape
        for entry in entries.tolist():
            row, steps = entry[ROW], entry[STEPS]
            record = reading.whole_record(raw, entry, self._gamma, self._stack)
            if (marks := record.fields.get("has_dist_inputs")) and not marks.columns[0].any():
                del record.fields["dist_inputs"]  # The same input whenever it is converted.
            given = trajectory.from_record(record)
            if isinstance(self.converter, timestep.WholeConverter):
                made = self.converter(given)
            else:
                made = timestep.converted(given, record.fields, self.converter)
            tape, [made] = tape.admitting([made], lambda: [*held_ranges(), *ranges_of(entries)])
            tape = tape.reserving([(row, row + steps + 1)], lane_rows)
            tape.write(row, made, steps)
        return tape
