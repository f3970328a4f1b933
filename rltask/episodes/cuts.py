"""Going on with an episode in a new trajectory, after a cut."""

from collections.abc import Callable, Sequence

import numpy as np

from rltask.episodes import stacks, trajectory
from rltask.episodes.stacks import Stack
from rltask.episodes.trajectory import OPEN, Record, Trajectory
from rltask.values import fields, joining
from rltask.values.fields import Field, Fields


def following(cut: Trajectory) -> Trajectory:
    """Returns a trajectory of no steps that starts where one was cut, and shows the same stack."""
    record = trajectory.record_of(cut)
    lead, end = _tail(record, stacks.history(record.stack)), record.steps
    observation = record.fields["observations"].rows(end, end + 1).copy()
    return starting_at(observation, record.first_step + end, record.episode_id, record.stack, lead)


def starting_at(
    observation: Field, step: int, episode_id: int | None, stack: Stack | None, lead: Fields
) -> Trajectory:
    """Returns a trajectory of no steps that begins after so many of its episode.

    Args:
        observation: Its first, as one row.
        lead: The last of those steps, as far as the stack reaches.
    """
    first = {"observations": observation, "rewards": fields.plain(np.zeros(0, np.float32))}
    origin = step, episode_id, stack, lead.get("observations"), lead
    return trajectory.writable(Record(first, 0, OPEN, None, *origin))


def _tail(record: Record, n: int) -> Fields:
    """Returns a copy of the last n steps that a record and its lead have."""
    before = min(lead_of(record), n)
    end, held = before + record.steps, with_lead(record, before)
    return {name: field.rows(max(end - n, 0), end).copy() for name, field in held.items()}


def rejoined(records: Sequence[Record], new_id: Callable[[], int], history: int) -> list[Record]:
    """Gives each run of pieces that go on from one another a new episode id, and others none.

    Their old ids may come from several stores, so a piece must also begin with the observation
    with which the one before it ends. It gets so many steps of that one, for its stacks.
    """
    result = [record._replace(episode_id=None) for record in records]
    unended: dict[tuple[int, int], list[int]] = {}  # By old id, and by the next step's number.
    for at in sorted(range(len(records)), key=lambda at: records[at].first_step):
        if (episode := (piece := records[at]).episode_id) is None:
            continue
        waiting = unended.get((episode, piece.first_step), [])
        if (last := next((i for i in waiting if _meet(records[i], piece)), None)) is not None:
            waiting.remove(last)
            before = result[last] = result[last]._replace(
                episode_id=result[last].episode_id or new_id()
            )
            lead = _tail(before, history) if lead_of(piece) < history else piece.lead
            result[at] = piece._replace(episode_id=before.episode_id, lead=lead)
        if piece.ending == OPEN:
            unended.setdefault((episode, piece.first_step + piece.steps), []).append(at)
    return result


def _meet(before: Record, after: Record) -> bool:
    last = before.fields["observations"].row(before.steps)
    first = after.fields["observations"].row(0)
    return last.structure == first.structure and all(
        np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        for a, b in zip(last.columns, first.columns, strict=True)
    )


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
