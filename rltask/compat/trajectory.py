"""Trajectory, as a view of rltask's own."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rltask.compat import timesteps
from rltask.compat.converter import Converter, TimestepToNp
from rltask.compat.timesteps import TimeStepBatch
from rltask.episodes import trajectory as plain
from rltask.episodes import trax_masks
from rltask.episodes.timestep import TimeSteps
from rltask.episodes.trajectory import OPEN, TERMINATED, Record
from rltask.errors import InvalidData, ReadOnly
from rltask.store import Schema, check_fits
from rltask.values import checks, fields
from rltask.values.pickling import Pickled, Plain

MAX_MARGIN = 2**31 - 1


class Trajectory(Pickled):
    """T steps and T + 1 observations. Values are copied on the way in and on the way out."""

    _OWN = "_plain", "_is_stored", "_is_shared", "_given_returns"

    def __init__(self, observation: Any) -> None:
        self._plain = plain.Trajectory(observation)
        self._is_stored = False
        self._is_shared = False  # With another trajectory, so that a change must copy it first.
        self._given_returns: list[float] = []  # From `extend`. They count if every step has one.

    def __len__(self) -> int:
        """The number of observations."""
        return len(self._plain)

    def __repr__(self) -> str:
        return repr(self._plain)

    def _to_plain(self) -> Plain:
        return {"trajectory": self._plain, "given_returns": list(self._given_returns)}

    def _from_plain(self, plain: Plain) -> None:
        """Fills in a copy, which is in no store and may be changed."""
        self._plain, self._given_returns = plain["trajectory"], plain["given_returns"]
        self._is_stored, self._is_shared = False, True

    def suffix(self, length: int) -> "Trajectory":
        """Returns the last `length` observations, and the steps between them, in O(length)."""
        return viewing(self._with_returns()[-checks.integer("length", length) :], is_shared=True)

    @property
    def timesteps(self) -> Sequence[TimeStepBatch]:
        """The steps, as a read-only sequence."""
        return TimeSteps(self._n_steps, self._step_at)

    def _n_steps(self) -> int:
        return len(self) - 1

    def _step_at(self, t: int) -> TimeStepBatch:
        return timesteps.step_at(self._with_returns(), range(self._n_steps())[t])

    @property
    def total_return(self) -> float:
        """The undiscounted sum of the rewards."""
        return self._plain.total_return

    @property
    def last_observation(self) -> Any:
        return self._plain.last_observation

    @property
    def done(self) -> bool:
        """Whether the episode has ended, be it terminated or truncated."""
        return self._plain.terminated or self._plain.truncated

    @done.setter
    def done(self, done: bool) -> None:
        if len(self) == 1:
            raise InvalidData("This trajectory has no step to be done in. Extend it first.")
        if fields.as_flag("done", done) != self.done:
            record = plain.record_of(self._own())
            self._plain = plain.writable(record._replace(ending=TERMINATED if done else OPEN))

    def extend(self, new_observation: Any, mask: Any = 1, **kwargs: Any) -> None:
        """Adds a step. Its keywords are the other fields of a TimeStepBatch."""
        step = TimeStepBatch(observation=None, mask=mask, **kwargs)
        given = [] if step.return_ is None else [fields.as_scalar("return_", step.return_)]
        self._own().extend(
            step.action,
            step.dist_inputs,
            step.reward,
            new_observation,
            terminated=fields.as_flag("done", step.done),
            extras=timesteps.extras_of(step),
        )
        self._given_returns += given

    def calculate_returns(self, gamma: float) -> None:
        """Gives every step its return. Nothing is discounted where `discount_mask` is 0."""
        self._plain, self._given_returns = with_returns(self._own(), gamma), []

    def to_np(self, margin: int = 1, timestep_to_np: TimestepToNp | None = None) -> TimeStepBatch:
        """Returns arrays of T + margin rows, or the observation alone if there is no step.

        A margin's rows have mask 0, done True and zeros, but the first has the last observation.
        """
        margin = checks.integer("margin", margin, least=0, most=MAX_MARGIN)
        width = len(self) - 1 + margin if len(self) > 1 else 1
        piece = piece_of(self, 0, width, timestep_to_np)
        check_fits(width * (Schema(piece.fields).row_bytes + timesteps.MASK_BYTES), 1, width)
        batch = timesteps.first_of(timesteps.joined([piece], [width], width))
        return batch if len(self) > 1 else TimeStepBatch._make([batch.observation, *[None] * 7])

    def _own(self) -> plain.Trajectory:
        if self._is_stored:
            raise ReadOnly(
                "A stored trajectory is read-only. Change a copy.deepcopy of it, and then "
                "assign a new list to task.trajectories[epoch]."
            )
        if self._is_shared:
            record = plain.record_of(self._plain)
            copies = {name: field.copy() for name, field in record.fields.items()}
            self._plain, self._is_shared = plain.writable(record._replace(fields=copies)), False
        return self._plain

    def _with_returns(self) -> plain.Trajectory:
        if not 0 < len(self._given_returns) == len(self) - 1:
            return self._plain
        return _having(self._plain, np.array(self._given_returns, np.float32))


def viewing(
    viewed: plain.Trajectory, is_shared: bool = False, is_stored: bool = False
) -> Trajectory:
    view = Trajectory.__new__(Trajectory)
    view._plain, view._is_stored, view._is_shared = viewed, is_stored, is_shared
    view._given_returns = []
    return view


def _having(given: plain.Trajectory, returns: fields.Array) -> plain.Trajectory:
    record = plain.record_of(given)
    held = record.fields | {"returns": fields.plain(returns)}
    return plain.writable(record._replace(fields=held, gamma=None))


def with_returns(given: plain.Trajectory, gamma: float) -> plain.Trajectory:
    rewards = plain.record_of(given).fields["rewards"].columns[0]
    gamma = checks.fraction("gamma", gamma)
    return _having(
        given, trax_masks.discounted_returns(rewards, given.extras, gamma, given.discounts)
    )


def checked(given: Any) -> Trajectory:
    """Takes a trajectory of either interface, or one of Trax 1.4.1's own."""
    if isinstance(given, Trajectory):
        return given
    if isinstance(given, plain.Trajectory):
        return viewing(given, is_shared=True)
    if not all(hasattr(given, name) for name in ("timesteps", "last_observation", "suffix")):
        raise InvalidData(
            f"{checks.brief(given)} is not a Trajectory. Build one with rltask.compat.play, or "
            "with Trajectory and its extend."
        )
    observations = [*(step.observation for step in given.timesteps), given.last_observation]
    made = Trajectory(observations[0])
    for step, after in zip(given.timesteps, observations[1:], strict=True):
        made.extend(after, **{k: v for k, v in step._asdict().items() if k != "observation"})
    return made


def for_store(given: Any, gamma: float) -> list[plain.Trajectory]:
    """Returns trajectories whose returns a store of this gamma will keep."""
    is_many = isinstance(given, Iterable) and not isinstance(given, plain.Trajectory | str)
    result = []
    for item in given if is_many else [given]:
        held = checked(item)._with_returns()
        record = plain.record_of(held)
        is_kept = "returns" in record.fields and record.gamma in (None, gamma)
        result.append(held if is_kept else with_returns(held, gamma))
    return result


def piece_of(given: Trajectory, start: int, width: int, converter: TimestepToNp | None) -> Record:
    """Returns so many positions from `start` on, as far as they are not a blank margin."""
    whole = given._with_returns()
    piece = whole if not start and width >= len(whole) else whole[start : start + width]
    record = plain.record_of(piece)
    if converter is not None:
        record = Record(
            Converter(converter)(plain.from_record(record)), record.steps, record.ending
        )
    if len(piece):
        return record
    # It is all blank, and its zeros have the shape in which an observation is shown.
    shown = fields.required("observations", plain.from_record(record).last_observation).as_row()
    held = record.fields | {"observations": shown}
    return Record({name: field.rows(0, 0) for name, field in held.items()}, 0, OPEN)
