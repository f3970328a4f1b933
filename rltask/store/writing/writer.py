"""Writer: episodes into a store, one step at a time."""

import _thread
import operator
import sys
from collections.abc import Mapping
from typing import Any, Self

from rltask.kernel.layout import Mode
from rltask.store.store import Store
from rltask.store.writing.stepping import Episodes
from rltask.values import fields, summaries
from rltask.values.settings import Fixed


class Writer:
    """Writes one episode after another, of one environment or of each of `n_envs`.

    Give each thread its own. Dropping it truncates its open episodes.
    """

    n_envs: Fixed[int | None] = Fixed(lambda self: self._n_envs)

    def __init__(self, owner: object, store: Store, n_envs: int | None) -> None:
        self._owner = owner  # The ReplayStore, by which it is pickled.
        self._store, self._n_envs, self._episodes = store, n_envs, Episodes(store, n_envs)
        self._mode = Mode.STEP if n_envs is None else Mode.STEP_OR_RESET

    def reset(self, observation: Any, mask: Any = None) -> None:
        """Starts an episode. One that is still open is truncated.

        Args:
            mask: With `n_envs`, which environments start one. By default all do.
        """
        with self._store.entered():
            self._episodes.reset(observation, mask)

    def __del__(self) -> None:
        """The garbage collector may call it at any moment, also in the middle of a write."""
        if self._episodes.lanes is None or sys.is_finalizing():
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
            title = f"Writer with {n_open} of {n} episode{'s' * (n > 1)} open"
            return summaries.block(title, self._store.schema.summary())

    def close(self) -> None:
        """Truncates its open episodes. A `reset` can begin others later."""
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
    ) -> None:
        """Copies in a step, or raises and adds nothing. By default to the newest epoch, or 0.

        If an episode's last step went to another epoch, the episode is cut there. With `n_envs`,
        an environment that has ended and not been reset is taken to spend this step on its reset:
        its `new_observation` starts the next episode, and nothing else of it is stored.

        `discount`, from -1 to 1, multiplies gamma between this step and the next.
        """
        store = self._store
        gap = (
            None if discount is None else fields.as_gaps("discount", discount, self._episodes.lead)
        )
        step = new_observation, action, dist_inputs, extras, gap, reward, terminated, truncated
        with store.entered() if store.is_held() else store.lock:
            if store.limiter:
                store.wait_for_room()
            self._episodes.write(self._mode, step, epoch)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a store has no open episodes, so a copy of its writer starts anew."""
        return operator.methodcaller("writer", self._n_envs), (self._owner,)


def episodes_of(writer: Writer) -> Episodes:
    """Returns a writer's episodes, for a collector that counts or cuts them."""
    return writer._episodes  # noqa: SLF001  Users need not see them.
