"""What a save takes from a store at one moment."""

import dataclasses
import os
from typing import Any, NamedTuple

from rltask.checkpoint.format import manifest, metadata
from rltask.checkpoint.format.manifest import Manifest
from rltask.store import Frozen, Snapshot, Store, capture, freeze
from rltask.values import dtypes


class Capture(NamedTuple):
    """A snapshot, with the rest of its store in the form that the files have."""

    snapshot: Snapshot
    contents: Manifest
    values: dict[str, Any]  # Encoded, by the name of their file.
    frozen: dict[str, Frozen]  # The priorities and the annotations, by their files' name.
    saves: dict[str, Any]  # The store's claims, which only its saver's thread changes.
    is_forked: bool  # Whether the store is a copy of another process's.

    @classmethod
    def of(cls, store: Store) -> "Capture":
        """Takes one. That changes nothing, so it may be interrupted, or interrupt a write."""
        with store.transaction():
            snapshot, state, lineage = capture(store, metadata.checked_encoding)
            frozen = freeze(store, snapshot)
        contents = {
            "settings": {
                "gamma": snapshot.gamma,
                "n_replay_epochs": state.n_replay_epochs,
                "max_replay_steps": state.max_replay_steps,
                "stack": snapshot.stack and dataclasses.asdict(snapshot.stack),
                "dtypes": dtypes.names(snapshot.columns.schema.dtypes),
                "compression": snapshot.columns.tier and snapshot.columns.tier.compression,
                "kept_epochs": sorted(snapshot.kept),
            },
            "generator": state.generator,
            "balance": state.balance,
            "lanes": snapshot.lane_ends,
            "next_id": snapshot.next_id,
            "stamps": (snapshot.oldest, snapshot.clock),
            "schema": manifest.schema_to_plain(snapshot.columns.schema),
            "task": state.task,
            "writer": lineage.token,
        }
        values = {"metadata": state.metadata, "writers": state.writers}
        is_forked = lineage.process != os.getpid()
        return cls(snapshot, contents, values, frozen, lineage.saves, is_forked)
