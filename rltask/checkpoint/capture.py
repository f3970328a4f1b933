"""What a save takes from a store at one moment."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from rltask.checkpoint import manifest, metadata, tables
from rltask.checkpoint.manifest import Manifest
from rltask.store import annotations
from rltask.store.engine import Engine
from rltask.store.storage import Storage

TaskState = Callable[[], dict[str, Any]]  # Called under the lock, so that it matches the steps.


class Capture(NamedTuple):
    """Steps never change, so it copies none. Its tape keeps them, even once they are pruned."""

    storage: Storage  # Unless it is frozen, it is good only while the lock is held.
    contents: Manifest
    values: dict[str, Any]  # Encoded, by the name of their file.
    changed: set[int] | None  # The epochs put or removed since the last capture.
    changing: set[int]  # The set that now gathers them.

    @classmethod
    def of(cls, engine: Engine, task: TaskState | None, freeze: bool) -> "Capture":
        """Hold the lock."""
        storage, epochs = engine.storage, engine.storage.epochs
        held = (engine.metadata, engine.priorities and tuple(engine.priorities.saved(copy=False)))
        values = {
            name: metadata.checked_encoding(value) if value else None
            for name, value in zip(
                manifest.VALUE_FILES, (*held, annotations.saved(storage)), strict=True
            )
        }
        contents = {
            "settings": {
                "gamma": storage.gamma,
                "n_replay_epochs": engine.n_replay_epochs,
                "max_replay_steps": engine.max_replay_steps,
                "stack": storage.stack and dataclasses.asdict(storage.stack),
            },
            "generator": engine.generator.bit_generator.state,
            "lanes": storage.lanes.ends,
            "next_id": storage.next_id,
            "stamps": (storage.arrivals.oldest, storage.arrivals.clock),
            "amendments": tables.amendments(storage),
            "schema": manifest.schema_to_plain(storage.tape.schema),
            "task": task and task(),
        }
        taken = storage.frozen() if freeze else storage
        changed, epochs.changed = epochs.changed, set()
        return cls(taken, contents, values, changed, epochs.changed)
