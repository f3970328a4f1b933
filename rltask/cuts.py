"""Going on with an episode in a new trajectory, after a cut."""

import numpy as np

from rltask import fields, joining, stacks, trajectory
from rltask.fields import Field, Fields
from rltask.trajectory import OPEN, Record, Trajectory


def following(cut: Trajectory) -> Trajectory:
    """Returns a trajectory of no steps that starts where one was cut, and shows the same stack."""
    record = trajectory.record_of(cut)
    n = min(lead_of(record), stacks.history(record.stack))
    end, held = n + record.steps, with_lead(record, n)
    start = max(end - stacks.history(record.stack), 0)
    lead = {name: field.rows(start, end).copy() for name, field in held.items()}
    first = {
        "observations": held["observations"].rows(end, end + 1).copy(),
        "rewards": fields.plain(np.zeros(0, np.float32)),
    }
    origin = (record.first_step + record.steps, record.episode_id, record.stack)
    return trajectory.writable(Record(first, 0, OPEN, None, *origin, lead["observations"], lead))


def lead_of(record: Record) -> int:
    """Returns how many steps from before its cut a record has."""
    return len(record.lead["rewards"].columns[0]) if record.lead else 0


def with_lead(record: Record, n: int) -> Fields:
    """Returns the record's fields after the last n steps before it, which a stack will read."""
    if not n or not record.lead:
        return record.fields
    return {
        name: joining.concatenated(name, [_last(record.lead.get(name), n, field), field])
        for name, field in record.fields.items()
    }


def _last(earlier: Field | None, n: int, example: Field) -> Field:
    if earlier is not None:
        return earlier.rows(-n, stacks.MAX_FRAMES)
    zeros = (np.zeros((n, *column.shape[1:]), column.dtype) for column in example.columns)
    return Field(example.structure, tuple(zeros))
