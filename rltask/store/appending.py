"""Adding one usual trajectory in one call to the kernel. `adding` is the long way to the same."""

from rltask import trajectory
from rltask.store.engine import Engine
from rltask.store.schema import has_other_classes
from rltask.store.sources import Sources
from rltask.trajectory import Trajectory


def append(engine: Engine, given: Trajectory, epoch: int | None) -> bool:
    """Returns False, and changes nothing, unless the store takes it as it is and has the room."""
    held, steps, ending, gamma, first_step, _, _, _, lead = trajectory.as_held(given)
    with engine.entered():
        storage, cap = engine.storage, engine.max_replay_steps
        schema, epochs = storage.tape.schema, storage.epochs
        epoch = epochs.newest if epoch is None else epoch
        if (
            lead
            or engine.gate
            or storage.conversion
            or epoch not in epochs
            or engine.outdated_by(epoch)
        ):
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
            is_unfinished = engine.kernel.append(
                storage.books(epochs[epoch]),
                storage.tape.handle(engine.kernel),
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
                engine.follow_write()
        except BaseException:  # A Ctrl-C must not leave the store over its limit.
            engine.follow_write()
            raise
        return is_unfinished is not None
