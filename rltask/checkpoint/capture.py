"""What a save takes from a store at one moment."""

import dataclasses
import os
from typing import Any, NamedTuple

from rltask.checkpoint import manifest, metadata
from rltask.checkpoint.manifest import Manifest
from rltask.store import annotations
from rltask.store.engine import Engine
from rltask.store.snapshot import Snapshot


class Capture(NamedTuple):
    snapshot: Snapshot
    contents: Manifest
    values: dict[str, Any]  # Encoded, by the name of their file.
    saves: dict[str, Any]  # The storage's own, which only its saver's thread changes.
    is_forked: bool  # Whether the store is a copy of another process's.

    @classmethod
    def of(cls, engine: Engine) -> "Capture":
        """It changes nothing, so it may be interrupted, and may itself interrupt a write."""
        with engine.lock:
            snapshot = engine.snapshot()
            priorities = engine.priorities and tuple(engine.priorities.saved(copy=False))
            held = engine.metadata, priorities, annotations.saved(snapshot)
            values = {
                name: metadata.checked_encoding(value) if value else None
                for name, value in zip(manifest.VALUE_FILES, held, strict=True)
            }
            contents = {
                "settings": {
                    "gamma": snapshot.gamma,
                    "n_replay_epochs": engine.n_replay_epochs,
                    "max_replay_steps": engine.max_replay_steps,
                    "stack": snapshot.stack and dataclasses.asdict(snapshot.stack),
                    "kept_epochs": sorted(snapshot.kept),
                },
                "generator": engine.generator.bit_generator.state,
                "lanes": snapshot.lane_ends,
                "next_id": snapshot.next_id,
                "stamps": (snapshot.oldest, snapshot.clock),
                "schema": manifest.schema_to_plain(snapshot.tape.schema),
                "task": engine.task,
                "writer": engine.storage.token,
            }
            is_forked = engine.storage.process != os.getpid()
            return cls(snapshot, contents, values, engine.storage.saves, is_forked)
