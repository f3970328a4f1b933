"""What `timestep_to_np` makes of each row, on a second tape with the same row numbers."""

from collections.abc import Callable, Sequence

from rltask.episodes import timestep, trajectory
from rltask.episodes.stacks import Stack
from rltask.episodes.timestep import TimestepToNp
from rltask.kernel.layout import ROW, STEPS
from rltask.store import reading
from rltask.store.columns.columns import Columns, Range
from rltask.store.columns.schema import Schema
from rltask.store.tables.table import ranges_of
from rltask.values.fields import Array


class Conversion:
    """The converter sees the stacks that the policy sees, so its results are not stacked again."""

    def __init__(self, converter: TimestepToNp, gamma: float, stack: Stack | None) -> None:
        self.converter, self._gamma, self._stack = converter, gamma, stack
        self.columns = Columns(Schema({}))
        self.pending: set[int] = set()  # The IDs of entries that writers have added to since.

    def extended(
        self,
        raw: Columns,
        entries: Array,
        held_ranges: Callable[[], Sequence[Range]],
        lane_rows: int,
    ) -> Columns:
        """Returns the tape with these entries converted. The rows of others are as they were."""
        columns = self.columns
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
            columns, [made] = columns.admitting(
                [made], lambda: [*held_ranges(), *ranges_of(entries)]
            )
            columns = columns.reserving([(row, row + steps + 1)], lane_rows)
            columns.write(row, made, steps)
        return columns
