"""Handing one trajectory to the kernel's `append`, as it is."""

from typing import Any

from rltask.episodes import trajectory
from rltask.episodes.trajectory import Trajectory
from rltask.kernel.layout import Status
from rltask.store.columns.schema import has_other_classes
from rltask.store.store import Store

_OVER_LIMIT = Status.OVER_LIMIT  # Quicker to look up.


def append(store: Store, given: Trajectory, epoch: int | None) -> bool:
    """Adds a trajectory, or returns False if `Store.write` must first prepare the store for it."""
    held, steps, ending, gamma, first_step, _, _, _, lead = trajectory.as_held(given)
    with store.entered() if store.is_held() else store.lock:
        storage, cap = store.storage, store.max_replay_steps
        columns, epochs = storage.columns, storage.epochs
        schema, keep, (lowest, oldest, newest, _) = (
            columns.schema,
            store.n_replay_epochs,
            epochs.ends,
        )
        own = epochs.get(newest if epoch is None else epoch)
        if lead or not steps or store.limiter or own is None or (keep and lowest <= own.id - keep):
            return False
        sources: list[Any] = [None] * len(schema.columns)
        for name, (structure, leaves) in held.items():
            if name == "returns" and gamma not in (None, storage.gamma):
                continue
            if (example := schema.fields.get(name)) is None or (
                structure is not (known := example.structure)
                and (structure != known or has_other_classes(known, structure))
            ):
                return False
            span = schema.spans[name]
            sources[span.start : span.stop] = leaves
        [lane] = storage.lanes.free(1)
        try:
            status = store.kernel.append(
                storage.tables(own),
                None if cap is None else (cap, storage.history, oldest, storage.release_at),
                columns.attached or columns.handle(store.kernel),
                columns.blocks,
                schema.form,
                lane,
                storage.gamma,
                ((sources, own.counters, 0, 0, first_step, 0, steps, ending),),
            )
            if status == _OVER_LIMIT:
                store.follow_write()
        except BaseException:  # A Ctrl-C must not leave the store over its limit.
            store.follow_write()
            raise
        return not status or bool(status == _OVER_LIMIT)
