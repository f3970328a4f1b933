"""What a save takes from a store at one moment."""

import dataclasses
import os
from typing import Any, NamedTuple

from rltask.checkpoint.format import manifest, metadata
from rltask.checkpoint.format.manifest import Manifest
from rltask.store import Snapshot, Store, annotations


class Capture(NamedTuple):
    snapshot: Snapshot
    contents: Manifest
    values: dict[str, Any]  # Encoded, by the name of their file.
    saves: dict[str, Any]  # The storage's own, which only its saver's thread changes.
    is_forked: bool  # Whether the store is a copy of another process's.

    @classmethod
    def of(cls, store: Store) -> "Capture":
        """It changes nothing, so it may be interrupted, and may itself interrupt a write."""
        with store.lock:
            snapshot = store.snapshot()
            priorities = store.priorities and tuple(store.priorities.saved(copy=False))
            held = store.metadata, priorities, annotations.saved(snapshot)
            values = {
                name: metadata.checked_encoding(value) if value else None
                for name, value in zip(manifest.VALUE_FILES, held, strict=True)
            }
            contents = {
                "settings": {
                    "gamma": snapshot.gamma,
                    "n_replay_epochs": store.n_replay_epochs,
                    "max_replay_steps": store.max_replay_steps,
                    "stack": snapshot.stack and dataclasses.asdict(snapshot.stack),
                    "kept_epochs": sorted(snapshot.kept),
                },
                "generator": store.generator.bit_generator.state,
                "lanes": snapshot.lane_ends,
                "next_id": snapshot.next_id,
                "stamps": (snapshot.oldest, snapshot.clock),
                "schema": manifest.schema_to_plain(snapshot.columns.schema),
                "task": store.task,
                "writer": store.storage.token,
            }
            is_forked = store.storage.process != os.getpid()
            return cls(snapshot, contents, values, store.storage.saves, is_forked)
