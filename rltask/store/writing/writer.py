"""Writer: episodes into a store, one step at a time."""

import _thread
import operator
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from rltask.errors import InvalidData
from rltask.kernel.layout import Mode, Step
from rltask.store.store import Store
from rltask.store.writing import admitting
from rltask.store.writing.stepping import Episodes
from rltask.values import checks, fields, summaries
from rltask.values.settings import Fixed


class Writer:
    """Writes one episode after another, of one environment or of each of `n_envs`.

    Give each thread its own. Closing it, dropping it or loading its store truncates its open
    episodes, unless it has a `name`. Then the next writer of that name goes on with them.
    """

    n_envs: Fixed[int | None] = Fixed(lambda self: self._n_envs)
    name: Fixed[str | None] = Fixed(lambda self: self._episodes.name)

    def __init__(
        self, owner: object, store: Store, n_envs: int | None, name: str | None = None
    ) -> None:
        self._owner = owner  # The ReplayStore, by which it is pickled.
        self._store, self._n_envs, self._episodes = store, n_envs, Episodes(store, n_envs, name)
        self._mode = Mode.STEP if n_envs is None else Mode.STEP_OR_RESET
        if name is not None:
            if not isinstance(name, str) or not name:
                raise checks.refuse("name", name, "it must be some text, such as 'actors'.")
            with store.entered():
                self._episodes.take_name()

    @property
    def is_open(self) -> Any:
        """Whether it has an episode to go on with: a bool, or with `n_envs` one for each."""
        with self._store.lock:
            each = self._episodes.are_open()
        return each.item() if self._n_envs is None else each

    def reset(self, observation: Any, mask: Any = None) -> None:
        """Starts an episode. One that is still open is truncated.

        Args:
            mask: With `n_envs`, which environments start one. By default all do.
        """
        with self._store.entered():
            self._episodes.reset(observation, mask)

    def __del__(self) -> None:
        """The garbage collector may call it at any moment, also in the middle of a write."""
        if self._episodes.progress.lanes is None or self._episodes.name or sys.is_finalizing():
            return
        store = self._store
        if store.is_held() or not store.lock.acquire(timeout=1):
            _thread.start_new_thread(self._truncate, ())  # `threading` would take locks of its own.
            return
        try:
            self._truncate()
        finally:
            store.lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        with self._store.lock:
            n_open, n = self._episodes.n_open(), self._episodes.n
            named = f" {checks.brief(self.name)}" if self.name else ""
            title = f"Writer{named} with {n_open} of {n} episode{'s' * (n > 1)} open"
            return summaries.block(title, self._store.schema.summary())

    def close(self) -> None:
        """Truncates its open episodes, or with a name leaves them open. It can be used again."""
        with self._store.entered():
            self._episodes.close()

    def truncate(self) -> None:
        """Ends its open episodes, also if it has a name. A `reset` can begin others later."""
        with self._store.entered():
            self._truncate()

    def _truncate(self) -> None:
        with self._store.lock:
            self._episodes.truncate()

    def step(
        self,
        action: Any,
        reward: Any,
        new_observation: Any,
        *,
        terminated: Any = False,
        truncated: Any = False,
        dist_inputs: Any = None,
        extras: Mapping[str, Any] | None = None,
        epoch: int | None = None,
        discount: Any = None,
        reset_observation: Any = None,
        mask: Any = None,
    ) -> None:
        """Copies in a step, or raises and adds nothing. By default to the newest epoch, or 0.

        If an episode's last step went to another epoch, the episode is cut there. With `n_envs`,
        an environment that has ended and not been reset is taken to spend this step on its reset:
        its `new_observation` starts the next episode, and nothing else of it is stored.

        Args:
            discount: From -1 to 1. It multiplies gamma between this step and the next.
            reset_observation: Where the step ends an episode, this begins the next one.
                `new_observation` is still the last of the episode that ends.
            mask: Where it is false, nothing of that environment's is read or changed.
        """
        store = self._store
        gap = None if discount is None else _gaps(store, discount, mask, self._episodes.lead)
        step = (
            new_observation,
            action,
            dist_inputs,
            extras,
            gap,
            reward,
            terminated,
            truncated,
            reset_observation,
            mask,
            None,
        )
        with store.entered() if store.is_held() else store.lock:
            if store.limiter:
                store.wait_for_room()
            self._episodes.write(self._mode, step, epoch)

    def rollout(
        self,
        action: Any,
        reward: Any,
        new_observation: Any,
        *,
        terminated: Any = False,
        truncated: Any = False,
        dist_inputs: Any = None,
        extras: Mapping[str, Any] | None = None,
        epoch: int | None = None,
        discount: Any = None,
        reset_observation: Any = None,
        mask: Any = None,
    ) -> None:
        """Equals T calls of `step`, all or none. Every value has a further first axis of T.

        That is how `lax.scan` gives them: with `n_envs`, the rewards are [T, n_envs].
        """
        lead, reward = self._episodes.lead, fields.as_array(reward, "reward")
        if not reward.ndim or reward.shape[1:] != lead:
            wanted = (
                f"(T, {lead[0]}): time first, and then environments"
                if lead
                else "(T,). For several environments, use store.writer(n_envs)"
            )
            raise InvalidData(f"reward has shape {reward.shape}, but a rollout's is {wanted}.")
        gap = None if discount is None else _gaps(self._store, discount, mask, reward.shape)
        values = new_observation, action, dist_inputs, extras, gap, reward, terminated, truncated
        step = Step(*values, reset_observation, mask, len(reward))
        if not len(reward):
            admitting.rows_of(admitting.checked(step, reward.shape), reward.shape)
            return
        with self._store.entered():
            self._store.wait_for_room()
            self._episodes.write(self._mode, step, epoch)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new writer of its store's copy, so without a name it starts anew."""
        return operator.methodcaller("writer", self._n_envs, name=self.name), (self._owner,)


def _gaps(store: Store, discount: Any, mask: Any, lead: admitting.Lead) -> Any:
    if (gaps := store.kernel.gaps(discount, lead)) is not None:
        return gaps
    if mask is not None and fields.as_array(discount, "discount").shape == np.shape(mask) == lead:
        discount = np.where(mask, discount, 1)
    return fields.as_gaps("discount", discount, lead)


def episodes_of(writer: Writer) -> Episodes:
    """Returns a writer's episodes, for a collector that counts or cuts them."""
    return writer._episodes  # noqa: SLF001  Users need not see them.
