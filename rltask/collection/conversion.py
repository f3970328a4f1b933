"""A task's `timestep_to_np`, whose results its batch streams draw in place of the stored steps."""

from typing import Any

from rltask.episodes import timestep, trajectory
from rltask.episodes.trajectory import Record
from rltask.store import Derived
from rltask.values.fields import Fields


class Conversion(Derived):
    """The converter sees the stacks that the policy sees, so its results are not stacked again."""

    converter: Any = None

    def set(self, converter: Any) -> None:
        """Converts what is held, or raises and changes nothing. Later steps wait for a draw."""

        def make(record: Record) -> Fields:
            if (marks := record.fields.get("has_dist_inputs")) and not marks.columns[0].any():
                del record.fields["dist_inputs"]  # The same input whenever it is converted.
            given = trajectory.from_record(record)
            if isinstance(converter, timestep.WholeConverter):
                return converter(given)
            return timestep.converted(given, record.fields, converter)

        self.define(None if converter is None else make)
        self.converter = converter
