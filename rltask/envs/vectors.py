"""Several environments stepped as one: a ready vector environment, or single ones in turn."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rltask.envs import atari, dtypes, layers, spaces
from rltask.envs.adapters import Environment, Outcome
from rltask.envs.starts import Members
from rltask.errors import InvalidData
from rltask.values import checks, fields, joining
from rltask.values.fields import Array, Field

NextSeed = Callable[[], int]
# Of one moment in a replay: which environments count, all observations, and which have ended.
Replayed = tuple[Array, Any, Array]


class Vector(abc.ABC):
    """n environments that step together. Observations and actions have one row for each."""

    n: int
    can_reset_some = True
    discounts: list[float] | None = None  # Of the last step.
    starts: list[Any]  # For each, the seed or the random state with which it was last reset.

    def note_starts(self) -> bool:
        """Has it keep `starts` from the next `reset` on. Says whether it can, and can `replay`."""
        return True

    @abc.abstractmethod
    def replay(
        self, starts: Sequence[Any], began: Array, actions: Sequence[Any], is_open: Array
    ) -> Iterator[Replayed]:
        """Plays episodes again, which `began` after so many of some vector steps' `actions`.

        It yields before the first of those steps, and after each.
        """

    @property
    @abc.abstractmethod
    def envs(self) -> list[Any]:
        """The user's objects."""

    @abc.abstractmethod
    def reset(self, next_seed: NextSeed) -> Any:
        """Starts an episode in every environment."""

    @abc.abstractmethod
    def step(self, actions: Any) -> tuple[Any, ...]:
        """Returns observations, rewards, terminated and truncated. A last observation is final."""

    @abc.abstractmethod
    def restart(
        self, ended: Array, stopped: Array | None, next_seed: NextSeed
    ) -> tuple[Any, Array] | None:
        """Starts new episodes where they have ended, which includes where we have `stopped` them.

        Returns all observations, and which are new. The rest spend the next step on their reset.
        """

    @abc.abstractmethod
    def info(self, key: str) -> tuple[Any, Array]:
        """Returns an entry of the last step's info, and which environments gave it."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Serial(Vector):
    """Steps one environment after another, and seeds each episode. No step is spent on a reset."""

    def __init__(self, environments: Sequence[Environment]) -> None:
        self._environments, self.n = environments, len(environments)
        self._observations: list[Any] = [None] * self.n
        self._infos: Sequence[Any] = ()
        self.starts = [None] * self.n

    def replay(
        self, starts: Sequence[Any], began: Array, actions: Sequence[Any], is_open: Array
    ) -> Iterator[Replayed]:
        """Plays the open episodes again. One that is over is left out: the next has a seed."""
        for t in range((len(actions) + 1) * bool(is_open.any())):
            is_played, done = is_open & (began <= t), np.zeros(self.n, bool)
            for i in np.flatnonzero(is_played).tolist():
                if t == began[i]:
                    latest = self._environments[i].begin(starts[i])
                else:
                    action = fields.required("actions", actions[t - 1]).copy_out(i)
                    latest, _, terminated, truncated, *_ = self._environments[i].act(action)
                    done[i] = fields.as_flag("terminated", terminated or truncated)
                self._observations[i] = latest
            if not is_played.any():
                yield is_played, 0, done
                continue
            for i in np.flatnonzero(~is_played).tolist():
                self._observations[i] = latest  # A stand-in.
            yield is_played, _rows("observations", self._observations), done

    @property
    def envs(self) -> list[Any]:
        return [environment.env for environment in self._environments]

    def reset(self, next_seed: NextSeed) -> Any:
        return self.restart(np.ones(self.n, bool), None, next_seed)[0]

    def restart(
        self, ended: Array, stopped: Array | None, next_seed: NextSeed
    ) -> tuple[Any, Array]:
        for i in np.flatnonzero(ended).tolist():
            self.starts[i] = seed = next_seed()
            self._observations[i] = self._environments[i].begin(seed)
        return _rows("observations", self._observations), ended

    def step(self, actions: Any) -> tuple[Any, ...]:
        given = fields.required("actions", actions)
        outcomes = [e.act(given.copy_out(i)) for i, e in enumerate(self._environments)]
        observations, rewards, terminated, truncated, self._infos, own = zip(*outcomes, strict=True)
        self.discounts = (
            None if own.count(None) == self.n else [1.0 if d is None else d for d in own]
        )
        self._observations = list(observations)
        return (
            _rows("observations", observations),
            np.array([fields.as_scalar("reward", reward) for reward in rewards]),
            np.array([fields.as_flag("terminated", flag) for flag in terminated]),
            np.array([fields.as_flag("truncated", flag) for flag in truncated]),
        )

    def info(self, key: str) -> tuple[Any, Array]:
        values = [info.get(key) if isinstance(info, Mapping) else None for info in self._infos]
        is_given = np.array([value is not None for value in values])
        return _rows(f"info[{key!r}]", values) if is_given.all() else None, is_given

    def close(self) -> None:
        for environment in self._environments:
            environment.close()


def _rows(name: str, values: Sequence[Any]) -> Any:
    """Returns a copy of the values, one to a row."""
    first = values[0]
    if (
        type(first) is np.ndarray
        and first.dtype.kind in "biuf"
        and all(
            type(v) is np.ndarray and v.shape == first.shape and v.dtype == first.dtype
            for v in values
        )
    ):
        return np.array(values)
    return joining.concatenated(name, [fields.required(name, v).as_row() for v in values]).as_nest()


def is_vector(env: Any) -> bool:
    return hasattr(env, "single_action_space")


class Ready(Vector):
    """A vector environment of Gymnasium's kind, in any of its three autoreset modes."""

    def __init__(self, env: Any) -> None:
        import gymnasium

        if not isinstance(env, gymnasium.vector.VectorEnv):
            remedy = "it is not one of Gymnasium's vector environments. Use gymnasium.make_vec."
            raise checks.refuse("env", env, remedy)
        if (
            getattr(env.unwrapped, "is_async", False)
            or getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs
        ):
            remedy = "it steps only some of its environments at a time. Leave batch_size out."
            raise checks.refuse("env", env, remedy)
        self._env: Any = env
        self.n = int(env.num_envs)
        # In Gymnasium 1.3, vector environments share their metadata, so the attribute comes first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = getattr(mode, "value", mode) or "NextStep"
        kinds = (gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv)
        # Others may take a reset_mask, and then reset every environment.
        self._has_members = isinstance(env.unwrapped, kinds) and mode is not None
        # The wrappers that no reset_mask can pass, outermost first.
        self._maskless: list[Any] = [
            own for own in layers.of(env) if isinstance(own, gymnasium.vector.VectorWrapper)
        ]
        while self._maskless and not spaces.is_a(self._maskless[-1], "NormalizeObservation"):
            self._maskless.pop()
        self.can_reset_some = self._has_members and not self._maskless
        self._members: Members | None = None
        self.starts = [None] * self.n
        # In the mode SameStep a reset comes unannounced. Each is taken to go by the random state
        # that the one before left, which holds unless the steps draw random numbers too.
        self._next_starts = self.starts.copy()
        self._watch = atari.ResetWatch() if hasattr(env.unwrapped, "ale") else None
        self._space = env.single_observation_space
        self._action_space = env.single_action_space
        self._info: Any = {}
        self._terminated: Any = False  # In the last step.
        self._reuse: dict[int, list[tuple[bool, bool]]] = {}

    @property
    def envs(self) -> list[Any]:
        return [self._env]

    def note_starts(self) -> bool:
        vector = self._env.unwrapped
        # Without shared memory, a worker that is reset as its episode ends resets once more.
        if self._has_members and getattr(vector, "shared_memory", True):
            is_gymnasiums = all(hasattr(e, "has_wrapper_attr") for e in getattr(vector, "envs", ()))
            self._members = Members(vector) if is_gymnasiums else None
        return self._members is not None

    def replay(
        self, starts: Sequence[Any], began: Array, actions: Sequence[Any], is_open: Array
    ) -> Iterator[Replayed]:
        """Plays the episodes again. All step together, each in another until its own begins."""
        assert self._members is not None
        observations, done = self.reset(lambda: 0), np.zeros(self.n, bool)
        for t in range(len(actions) + 1):
            if t:
                observations, _, terminated, truncated = self.step(actions[t - 1])
                done = np.logical_or(terminated, truncated)
            if (chosen := (began == t) | (done & (began > t))).any():
                seeds = [None] * self.n
                for i in np.flatnonzero(began == t).tolist():
                    if isinstance(starts[i], int):
                        seeds[i] = starts[i]
                    else:
                        self._members.restore(i, starts[i])
                before = fields.required("observations", observations).copy()
                self._reset_some(chosen, seeds)
                self._note_next_starts(chosen)
                after = fields.required("observations", self._latest)
                observations = fields.where(chosen, after, before).as_nest()
            yield began <= t, observations, done & (began < t)

    def _reset_some(self, chosen: Array, seeds: Sequence[int | None] | None = None) -> None:
        env = self._maskless[-1].env if self._maskless else self._env
        given = {"seed": seeds} if seeds and any(seed is not None for seed in seeds) else {}
        observations = env.reset(**given, options={"reset_mask": chosen.copy()})[0]
        for layer in reversed(self._maskless):
            observations = getattr(layer, "observations", lambda same: same)(observations)
        self._latest = self._nest(observations)

    def _note_next_starts(self, chosen: Array) -> None:
        if self._members and self._mode == "SameStep":
            for i in np.flatnonzero(chosen).tolist():
                self._next_starts[i] = self._members.state(i)

    def _nest(self, observations: Any) -> Any:
        return (
            observations if type(observations) is np.ndarray else _listed(self._space, observations)
        )

    def reset(self, next_seed: NextSeed) -> Any:
        seed = next_seed() % (2**31 - self.n)  # Environment i gets this plus i.
        # EnvPool is seeded when it is made, and warns of a seed here.
        is_envpool = hasattr(self._env.unwrapped, "all_env_ids")
        observations, info = self._env.reset(**{} if is_envpool else {"seed": seed})
        self._latest, self._terminated = self._nest(observations), False
        if self._members:
            self.starts = list(range(seed, seed + self.n))
            self._note_next_starts(np.ones(self.n, bool))
        if self._watch:
            self._watch.see(info, False)
        return self._latest

    def step(self, actions: Any) -> tuple[Any, ...]:
        # The environments get a copy, since some clip their actions in place.
        given = dtypes.for_environment(self._action_space, fields.copied("actions", actions))
        before = fields.copied("observations", self._latest) if self._mode == "SameStep" else None
        observations, rewards, terminated, truncated, self._info = self._env.step(given)
        if self._watch:
            self._watch.see(
                self._info, terminated if self._mode == "SameStep" else self._terminated
            )
            self._terminated = np.array(terminated)
        self._latest = finals = self._nest(observations)
        self._ended = None
        if self._mode == "SameStep" and (ended := np.logical_or(terminated, truncated)).any():
            self._ended, finals = ended, self._with_finals(ended, before)
        return finals, rewards, terminated, truncated

    def _with_finals(self, ended: Array, before: Any) -> Any:
        if (finals := self._info_dict().get("final_obs")) is None:
            raise InvalidData(
                "The environment reset in the step that ended its episode, but its info has no "
                "'final_obs'. Make it with the autoreset mode NEXT_STEP."
            )
        latest = fields.required("observations", self._latest)
        rows = [latest.rows(i, i + 1) for i in range(self.n)]
        for i in np.flatnonzero(ended).tolist():
            final = fields.required("observations", finals[i])
            self._check_not_overwritten(
                final, fields.required("observations", before).row(i), latest.row(i), i
            )
            rows[i] = final.as_row()
        return joining.concatenated("observations", rows).as_nest()

    def _check_not_overwritten(self, final: Field, before: Field, first: Field, i: int) -> None:
        """Refuses a final observation whose array the reset has reused. Gymnasium makes no copy."""
        vector = self._env.unwrapped
        leaves = zip(final.columns, before.columns, first.columns, strict=False)
        for at, (last, earlier, new) in enumerate(leaves):
            if not np.array_equal(last, new):
                continue
            is_shared = is_changed = False
            if hasattr(vector, "_env_obs"):
                given = vector._env_obs[i]  # noqa: SLF001  Gymnasium shows it nowhere else.
                own = fields.required("observations", given)
                is_shared = np.may_share_memory(last, own.columns[at])
            elif hasattr(vector, "env_fns"):  # Its environments are in other processes.
                self._reuse[i] = self._reuse.get(i) or _reuse_of(vector.env_fns[i]())
                is_shared, is_changed = self._reuse[i][at]
            if is_shared and (is_changed or not np.array_equal(last, earlier)):
                raise InvalidData(
                    f"Environment {i} reuses one array for its observations, so its reset has "
                    "overwritten the final one. Have it return copies, or use the mode NEXT_STEP."
                )

    def restart(
        self, ended: Array, stopped: Array | None, next_seed: NextSeed
    ) -> tuple[Any, Array] | None:
        asked = ended if self._mode == "Disabled" else stopped
        if self._members:
            for i in ended.nonzero()[0].tolist():
                has_reset = self._mode == "SameStep" and (asked is None or not asked[i])
                self.starts[i] = self._next_starts[i] if has_reset else self._members.state(i)
        if asked is not None and asked.any():
            self._reset_some(asked)
        elif self._mode == "NextStep":
            return None
        self._note_next_starts(ended)
        return self._latest, asked if self._mode == "NextStep" and asked is not None else ended

    def info(self, key: str) -> tuple[Any, Array]:
        values, is_given = self._entry(self._info_dict(), key)
        if self._ended is not None and "final_info" not in self._info:
            raise InvalidData(
                f"The environment reset in the step that ended its episode, and kept no "
                f"'final_info' to take {key!r} from. For info_keys, use its mode NEXT_STEP."
            )
        if self._ended is not None:  # The rest is of the reset.
            finals, has_final = self._entry(self._info["final_info"], key)
            values = (
                fields.where(self._ended, finals, values) if finals and values else finals or values
            )
            is_given = np.where(self._ended, has_final, is_given)
        return values and values.as_nest(), is_given

    def _info_dict(self) -> Mapping[str, Any]:
        if not isinstance(self._info, Mapping):
            raise InvalidData(
                f"The vector environment's info is {checks.brief(self._info)}, but it must be one "
                "dict for all. Take off any wrapper such as DictInfoToList."
            )
        return self._info

    def _entry(self, info: Mapping[str, Any], key: str) -> tuple[Field | None, Array]:
        if key not in info:
            return None, np.zeros(self.n, bool)
        is_given = info.get(f"_{key}", np.ones(self.n, bool))
        return fields.required(f"info[{key!r}]", _unmasked(info[key])), is_given

    def close(self) -> None:
        self._env.close()


def _reuse_of(env: Any) -> list[tuple[bool, bool]]:
    """Says of each part of a step's observation whether a reset reuses it, and has changed it."""
    with contextlib.closing(env):
        env.reset(seed=0)
        last = fields.required("observations", env.step(env.action_space.sample())[0])
        kept, first = last.copy(), fields.required("observations", env.reset()[0])
    leaves = zip(last.columns, kept.columns, first.columns, strict=True)
    return [(np.may_share_memory(a, c), not np.array_equal(a, b)) for a, b, c in leaves]


def _unmasked(value: Any) -> Any:
    """Leaves out the masks that Gymnasium adds to a vector's info, and fills their gaps in text."""
    if isinstance(value, Mapping):
        return {k: _unmasked(v) for k, v in value.items() if not (k[:1] == "_" and k[1:] in value)}
    if getattr(value, "dtype", None) == np.dtype(object):
        given = next((item for item in value if item is not None), None)
        return [given if item is None else item for item in value]
    return value


def _listed(space: Any, observations: Any) -> Any:
    """Returns observations with each tuple of text as a list, or it would pass for a nest."""
    if spaces.is_a(space, "Dict"):
        return {key: _listed(space.spaces.get(key), part) for key, part in observations.items()}
    if spaces.is_a(space, "Tuple"):
        return tuple(map(_listed, space.spaces, observations))
    return list(observations) if isinstance(observations, tuple) else observations


class FirstOfVector(Environment):
    """Plays whole episodes in a vector's first environment. The others copy its actions."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.vector = Ready(env)

    def reset(self, seed: int | None) -> Any:
        return _first_row(self.vector.reset(lambda: checks.seed(seed)))

    def step(self, action: Any) -> Outcome:
        row = fields.required("actions", action).as_row()
        outcome = self.vector.step(joining.concatenated("actions", [row] * self.vector.n).as_nest())
        reward, terminated, truncated = (each[0] for each in outcome[1:4])
        first = Outcome(
            _first_row(outcome[0]), reward, terminated, truncated, _FirstInfo(self.vector)
        )
        ended = np.logical_or(*outcome[2:])
        if ended.any() and not ended[0]:
            self.vector.restart(ended, None, lambda: 0)
        return first

    @property
    def action_space(self) -> Any:
        return self.env.single_action_space

    @property
    def observation_space(self) -> Any:
        return self.env.single_observation_space


def _first_row(nested: Any) -> Any:
    return fields.required("observations", nested).copy_out(0)


class _FirstInfo(dict[str, Any]):
    """Reads only the entries that are asked for, since the others need not be storable."""

    def __init__(self, vector: Vector) -> None:
        self._vector = vector

    def get(self, key: str, default: Any = None, /) -> Any:
        values, is_given = self._vector.info(key)
        return _first_row(values) if is_given[0] else default
