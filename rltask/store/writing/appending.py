"""Adding one usual trajectory in one call to the kernel. `adding` is the long way to the same."""

from rltask.episodes import trajectory
from rltask.episodes.trajectory import Trajectory
from rltask.store.columns.schema import has_other_classes
from rltask.store.store import Store
from rltask.store.writing.sources import Sources


def append(store: Store, given: Trajectory, epoch: int | None) -> bool:
    """Returns False, and changes nothing, unless the store takes it as it is and has the room."""
    held, steps, ending, gamma, first_step, _, _, _, lead = trajectory.as_held(given)
    with store.entered():
        storage, cap = store.storage, store.max_replay_steps
        schema, epochs = storage.columns.schema, storage.epochs
        epoch = epochs.newest if epoch is None else epoch
        if lead or store.limiter or epoch not in epochs or store.outdated_by(epoch):
            return False
        sources: Sources = [None] * len(schema.columns)
        for name, (structure, columns) in held.items():
            if name == "returns" and gamma not in (None, storage.gamma):
                continue
            if (example := schema.fields.get(name)) is None or (
                structure is not (own := example.structure)
                and (structure != own or has_other_classes(own, structure))
            ):
                return False
            span = schema.spans[name]
            sources[span.start : span.stop] = columns
        [lane] = storage.lanes.free(1)
        try:
            is_unfinished = store.kernel.append(
                storage.tables(epochs[epoch]),
                storage.columns.handle(store.kernel),
                lane,
                schema.roles,
                cap,
                storage.history,
                epochs.ends[1],
                storage.release_at,
                schema.examples,
                sources,
                steps,
                ending,
                first_step,
                storage.gamma,
            )
            if is_unfinished:
                store.follow_write()
        except BaseException:  # A Ctrl-C must not leave the store over its limit.
            store.follow_write()
            raise
        return is_unfinished is not None
