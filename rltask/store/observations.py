"""What a store still holds of one episode's observations, to check an environment against."""

from collections.abc import Callable

from rltask.kernel.layout import EPISODE, ROW, START, STEPS
from rltask.store.store import Store
from rltask.values.fields import Field

Observed = Callable[[int], Field | None]  # Gives the one after so many steps as a row, if held.


def observed(store: Store, episode_id: int, *more: tuple[int, int, int]) -> Observed:
    """Returns a function that gives an episode's observation after t steps, if that is held.

    `more` is further stretches of it: a first step's number, its row, and how many steps.
    """
    with store.lock:
        columns, entries = store.storage.columns, store.storage.table.held()
    own = entries[entries[:, EPISODE] == episode_id][:, [START, ROW, STEPS]].tolist()
    rows = {start + t: row + t for start, row, steps in [*own, *more] for t in range(steps + 1)}
    return lambda t: columns.field("observations", rows[t], rows[t] + 1) if t in rows else None
