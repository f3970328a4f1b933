"""Trajectory, and its forms as arrays."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from rltask.episodes import stacks
from rltask.episodes.stacks import Stack
from rltask.episodes.timestep import TimeStep, TimeSteps, TimestepToNp, converted
from rltask.errors import InvalidData, ReadOnly
from rltask.returns import discounted_returns
from rltask.values import checks, fields, joining, summaries
from rltask.values.fields import Field, Fields
from rltask.values.pickling import Pickled, Plain

# How a trajectory ends. The store, the gather and the saved format use the same numbers.
OPEN, TERMINATED, TRUNCATED = 0, 1, 2
_TRUE = fields.plain(np.array(True))


class TrajectoryNp(NamedTuple):
    """A trajectory as arrays of shape [T, ...], or a batch of slices as [B, L, ...]."""

    observations: Any
    actions: Any
    dist_inputs: Any
    rewards: Any
    returns: Any
    mask: Any

    __repr__ = summaries.of_batch  # type: ignore[misc]


class Record(NamedTuple):
    """What a trajectory holds, as the store takes and gives it.

    `fields` has `steps + 1` rows of observations and `steps` rows of the rest. On its way
    into a store it may have more, and no returns yet.
    """

    fields: Fields
    steps: int
    ending: int
    gamma: float | None = None  # Set if a store or a task made the returns, and not the user.
    first_step: int = 0
    episode_id: int | None = None
    stack: Stack | None = None  # How its observations are shown. `fields` has single frames.
    earlier: Field | None = None  # The frames before its first, as far as that stack reaches.
    lead: Fields | None = None  # The steps before its first that its store keeps for a stack.


class Trajectory(Pickled):
    """T steps and T + 1 observations. Values are copied on the way in and on the way out."""

    __slots__ = (
        "_earlier",
        "_ending",
        "_episode_id",
        "_fields",
        "_first_step",
        "_frozen",
        "_gamma",
        "_lead",
        "_length",
        "_stack",
        "_steps",
    )

    def __init__(self, observation: Any) -> None:
        """Starts a trajectory at its first observation."""
        first = fields.required("observations", observation)
        columns = tuple(leaf[None].copy() for leaf in first.columns)
        rewards = fields.plain(np.zeros(0, np.float32))
        held = {"observations": Field(first.structure, columns), "rewards": rewards}
        self._hold(Record(held, 0, OPEN), length=1, frozen=False)

    def _hold(self, record: Record, length: int, frozen: bool) -> None:
        # The columns may have spare rows. A slice that stops short of the final position has
        # length == steps, and still holds the observation after its last step.
        self._fields, self._steps, self._ending, self._gamma = record[:4]
        self._first_step, self._episode_id, self._stack, self._earlier, self._lead = record[4:]
        self._length = length
        self._frozen = frozen

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any,
        *,
        dist_inputs: Any = None,
        extras: Mapping[str, Any] | None = None,
        terminated: bool = False,
        truncated: bool = False,
        discounts: Any = None,
    ) -> "Trajectory":
        """Builds a trajectory from T + 1 rows of observations and T rows of the rest."""
        rewards = fields.as_float32("rewards", rewards)
        if rewards.ndim != 1:
            raise InvalidData(f"rewards has shape {rewards.shape}, but it must be [T].")
        steps = len(rewards)
        held = {"rewards": fields.plain(rewards)}
        if discounts is not None:
            held[fields.GAPS] = fields.plain(fields.as_gaps("discounts", discounts, (steps,)))
        for name, field in split_step(observations, actions, dist_inputs, extras).items():
            rows = steps + (name == "observations")
            if field is None:
                continue
            for leaf, column in enumerate(field.columns):
                if column.shape[:1] != (rows,):
                    path = field.structure.paths(name)[leaf]
                    raise InvalidData(
                        f"{path} has shape {column.shape}, but {steps} rewards need {rows} rows "
                        "of it. Give T + 1 observations and T of everything else."
                    )
            if rows:
                held[name] = field.copy()
        trajectory = cls.__new__(cls)
        record = Record(fields.marked(held), steps, ending_of(terminated, truncated))
        trajectory._hold(record, length=steps + 1, frozen=False)
        return trajectory

    def extend(
        self,
        action: Any,
        dist_inputs: Any,
        reward: Any,
        new_observation: Any,
        *,
        terminated: bool = False,
        truncated: bool = False,
        extras: Mapping[str, Any] | None = None,
        done: bool = False,
        discount: Any = None,
    ) -> None:
        """Adds a step, or raises and adds nothing. Returns calculated earlier are dropped.

        `done` is Trax's name for `terminated`. Together with `truncated` it is a time limit.
        `discount`, from -1 to 1, multiplies gamma between this step and the next.
        """
        if done is not False and fields.as_flag("done", done):
            terminated = terminated or not fields.as_flag("truncated", truncated)
        gap = None if discount is None else fields.as_gaps("discount", discount, ())
        step = split_step(new_observation, action, dist_inputs, extras, gap)
        add_step(self, step, reward, ending_of(terminated, truncated))

    def _to_plain(self) -> Plain:
        record = record_of(self)
        return record._asdict() | {
            "fields": fields.to_nests(record.fields),
            "earlier": record.earlier and fields.to_nests({"observations": record.earlier}),
            "lead": record.lead and fields.to_nests(record.lead),
            "length": self._length,
            "frozen": self._frozen,
        }

    def _from_plain(self, plain: Plain) -> None:
        record = Record._make(plain[name] for name in Record._fields)._replace(
            fields=fields.from_nests(plain["fields"]),
            earlier=plain["earlier"] and fields.from_nests(plain["earlier"])["observations"],
            lead=plain["lead"] and fields.from_nests(plain["lead"]),
        )
        self._hold(record, plain["length"], plain["frozen"])

    def calculate_returns(self, gamma: float) -> None:
        """Gives every step its discounted return. A store keeps these, whatever its gamma."""
        self._check_writable()
        returns = discounted_returns(self._rewards(), gamma, self.discounts)
        self._fields = {**self._fields, "returns": fields.plain(returns)}
        self._gamma = None

    def _check_writable(self) -> None:
        if self._frozen:
            raise ReadOnly(
                "Slices and trajectories read from a store are read-only. "
                "Build a new one with Trajectory.from_arrays."
            )

    def _rewards(self) -> fields.Array:
        return self._fields["rewards"].columns[0][: self._steps]

    @property
    def terminated(self) -> bool:
        """Whether nothing follows the last step."""
        return self._ending == TERMINATED

    @property
    def truncated(self) -> bool:
        """Whether a limit stopped the episode at the last step, which was not terminal."""
        return self._ending == TRUNCATED

    @property
    def total_return(self) -> float:
        """The undiscounted sum of the rewards."""
        return float(self._rewards().sum(dtype=np.float64))

    @property
    def first_step(self) -> int:
        """The number of its first step within the episode. It is 0 unless the start is cut off."""
        return self._first_step

    @property
    def episode_id(self) -> int | None:
        """What the pieces of one episode share in a store. None if it has no such id yet."""
        return self._episode_id

    @property
    def extras(self) -> Any:
        """A dict with one row per step, or None."""
        held = (self._fields[name] for name in ("extras", "annotations") if name in self._fields)
        return {
            k: v for field in held for k, v in field.copy_out(slice(self._steps)).items()
        } or None

    @property
    def discounts(self) -> fields.Array | None:
        """Each step's own discount as float32[T], or None if no step has been given one."""
        gaps = self._fields.get(fields.GAPS)
        return None if gaps is None else (1 - gaps.columns[0][: self._steps]).astype(np.float32)

    @property
    def last_observation(self) -> Any:
        return self._observation(self._position(-1))

    def _observation(self, t: int) -> Any:
        if self._stack is None:
            return self._fields["observations"].copy_out(t)
        return self._observations(t, t + 1).copy_out(0)

    def _observations(self, start: int, stop: int) -> Field:
        """Returns some positions' observations as they are shown."""
        if self._stack is None:
            return self._fields["observations"].rows(start, stop)
        return stacks.stacked(self._stack, self._frames(start, stop), stop - start)

    def _frames(self, start: int, stop: int) -> Field:
        """Returns some positions' frames, after the earlier ones that their stacks need."""
        start -= stacks.history(self._stack)
        own = self._fields["observations"].rows(max(start, 0), stop)
        if start >= 0 or self._earlier is None:
            return own
        return joining.concatenated(
            "observations", [self._earlier.rows(start, stacks.MAX_FRAMES), own]
        )

    @property
    def timesteps(self) -> Sequence[TimeStep]:
        """Every position, as a read-only sequence."""
        return TimeSteps(self.__len__, self.__getitem__)

    def __len__(self) -> int:
        """The number of positions: T + 1 for a whole trajectory."""
        return self._length

    def __iter__(self) -> Iterator[TimeStep]:
        return map(self._timestep, range(self._length))

    @overload
    def __getitem__(self, key: int) -> TimeStep: ...
    @overload
    def __getitem__(self, key: slice) -> "Trajectory": ...
    def __getitem__(self, key: int | slice) -> "TimeStep | Trajectory":
        if not isinstance(key, slice):
            return self._timestep(self._position(key))
        start, stop, stride = key.indices(self._length)
        if stride != 1:
            raise checks.refuse("step", stride, "a slice is consecutive steps. Leave it out.")
        length = max(stop - start, 0)
        first = min(start, self._steps)
        steps = min(length, self._steps - first)
        ending = self._ending if length and first + steps == self._steps else OPEN
        earlier = self._frames(first, first) if self._stack else None
        origin = (self._first_step + first, self._episode_id, self._stack, earlier)
        record = Record(
            fields.steps_between(self._fields, first, first + steps),
            steps,
            ending,
            self._gamma,
            *origin,
        )
        return from_record(record, length)

    def _position(self, index: int) -> int:
        if not -self._length <= operator.index(index) < self._length:
            raise IndexError(f"Position {index} is outside a trajectory of {self._length}.")
        return int(index) % self._length

    def _timestep(self, t: int) -> TimeStep:
        held, observation = self._fields, self._observation(t)
        if t == self._steps:
            final_return = np.float32(0) if "returns" in held else None
            return TimeStep(observation, discounted_return=final_return)
        names = ("actions", "rewards", "dist_inputs", "returns")
        return TimeStep(observation, *(held[n].copy_out(t) if n in held else None for n in names))

    def to_np(self, timestep_to_np: TimestepToNp | None = None) -> TrajectoryNp:
        """Returns one row of observations per position, and one row of the rest per step.

        A field that no step has is None. So are the returns, until they are calculated.
        """
        if timestep_to_np is not None and self._length:
            held = converted(self.timesteps, self._fields, timestep_to_np)
        else:
            held = self._fields | {"observations": self._observations(0, self._length)}
        steps = slice(self._steps)
        rest = [
            held[name].copy_out(steps) if self._steps and name in held else None
            for name in ("actions", "dist_inputs", "rewards", "returns")
        ]
        mask = np.ones(self._steps, np.float32) if self._steps else None
        return TrajectoryNp._make([held["observations"].copy_out(slice(len(self))), *rest, mask])

    def __repr__(self) -> str:
        ending = ("open", "terminated", "truncated")[self._ending]
        return f"<Trajectory of {self._steps} steps, {ending}, return {self.total_return:g}>"


def add_step(
    t: Trajectory,
    step: dict[str, Field | None],
    reward: Any,
    ending: int,
    narrowed: joining.Narrowed = (),
) -> None:
    """Does what `extend` does, with the values that `split_step` has returned."""
    t._check_writable()
    if t._ending:
        raise ReadOnly("This trajectory has ended. Start a new Trajectory for more steps.")
    step["rewards"] = fields.plain(np.array(fields.as_scalar("reward", reward), np.float32))
    step |= {mark: step[name] and _TRUE for name, mark in fields.MARKS.items()}
    t._fields = joining.with_step(t._fields, step, t._steps, t._steps + 1, narrowed)
    t._steps, t._length, t._ending = t._steps + 1, t._length + 1, ending


def listed(given: Any) -> list[Trajectory]:
    """Returns one trajectory or many as a list, refusing whatever cannot be stored."""
    is_many = type(given) is list or (
        isinstance(given, Iterable) and not isinstance(given, Trajectory | str | bytes)
    )
    result = []
    for item in given if is_many else [given]:
        if not isinstance(item, Trajectory):
            raise InvalidData(
                f"{checks.brief(item)} is not a Trajectory. "
                "Build one with rltask.play or Trajectory.from_arrays."
            )
        if not item._length:
            raise InvalidData("An empty slice has nothing to store. Leave it out.")
        result.append(item)
    return result


def from_record(record: Record, length: int | None = None) -> Trajectory:
    """Returns a read-only trajectory of the record's first `length` positions, or of all."""
    trajectory = Trajectory.__new__(Trajectory)
    trajectory._hold(record, record.steps + 1 if length is None else length, frozen=True)
    return trajectory


def writable(record: Record) -> Trajectory:
    """Returns a trajectory that can be extended. It takes over the record's arrays."""
    trajectory = Trajectory.__new__(Trajectory)
    trajectory._hold(record, record.steps + 1, frozen=False)
    return trajectory


def record_of(trajectory: Trajectory) -> Record:
    """Returns views of all that a trajectory holds."""
    t = trajectory
    origin = t._first_step, t._episode_id, t._stack, t._earlier, t._lead
    return Record(
        fields.steps_between(t._fields, 0, t._steps), t._steps, t._ending, t._gamma, *origin
    )


def to_records(given: Any, gamma: float) -> list[Record]:
    """Returns one trajectory or many for a store of this gamma, refusing what cannot be stored.

    Their columns may have spare rows, and they lack the returns that the store must calculate.
    An episode's id is kept only where there may be other pieces to rejoin.
    """
    records = []
    is_one = type(given) is Trajectory and given._length
    for t in (trajectories := (given,) if is_one else listed(given)):
        held, episode = t._fields, t._episode_id if len(trajectories) > 1 else None
        if t._gamma is not None and t._gamma != gamma:
            held = {name: field for name, field in held.items() if name != "returns"}
        own = held, t._steps, t._ending, gamma, t._first_step, episode, None, None, t._lead
        records.append(tuple.__new__(Record, own))  # Twice as quick as its constructor.
    return records


def set_episode_id(trajectory: Trajectory, episode_id: int) -> None:
    trajectory._episode_id = episode_id


def show_stacks(trajectory: Trajectory, stack: Stack | None) -> None:
    """Makes a trajectory that begins its episode show each observation as a stack."""
    trajectory._stack = stack


def set_default_returns(trajectory: Trajectory, gamma: float) -> None:
    """Calculates returns that a store with another gamma will calculate anew."""
    trajectory.calculate_returns(gamma)
    trajectory._gamma = gamma


def split_step(
    observation: Any, action: Any, dist_inputs: Any, extras: Any, gap: Any = None
) -> dict[str, Field | None]:
    if extras is not None and not isinstance(extras, Mapping):
        raise InvalidData(f"extras is {checks.brief(extras)}, but it must be a dict or None.")
    return {
        "observations": fields.required("observations", observation),
        "actions": fields.required("actions", action),
        "dist_inputs": None if dist_inputs is None else fields.split("dist_inputs", dist_inputs),
        "extras": None if extras is None else fields.split("extras", extras),
        fields.GAPS: None if gap is None else fields.plain(gap),
    }


def ending_of(terminated: Any, truncated: Any) -> int:
    """Returns TERMINATED, TRUNCATED or OPEN. A terminal step is that even at a time limit."""
    is_terminated = fields.as_flag("terminated", terminated)
    is_truncated = fields.as_flag("truncated", truncated)
    return TERMINATED if is_terminated else TRUNCATED if is_truncated else OPEN
