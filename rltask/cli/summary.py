"""What `rltask inspect` says of a saved task."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from rltask import checkpoint
from rltask.cli.text import cell, table
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.kernel.layout import ENDING, EPISODE, EPOCH, FLAGS, ID, ROW, START, STEPS
from rltask.store import Store
from rltask.store.storage import Storage
from rltask.store.tables.epochs import Epoch
from rltask.values import cells
from rltask.values.fields import Array
from rltask.values.summaries import count_trajectories, counts


class Episodes(NamedTuple):
    """One number for each episode, over all of its pieces that are held."""

    epochs: Array  # Of its last piece.
    endings: Array
    lengths: Array
    returns: Array
    is_whole: Array  # Whether it had ended by the save, and none of its steps has left.

    @classmethod
    def of(cls, storage: Storage) -> "Episodes":
        entries = storage.table.held()[::-1]
        _, last, at = np.unique(entries[:, EPISODE], return_index=True, return_inverse=True)
        lengths = np.bincount(at, entries[:, STEPS]).astype(np.int64)
        returns = np.bincount(at, _total_returns(storage, entries))
        endings = entries[last, FLAGS] & ENDING
        is_whole = (endings > 0) & (entries[last, START] + entries[last, STEPS] == lengths)
        is_whole &= ~np.isin(entries[last, ID], storage.left_open)
        return cls(entries[last, EPOCH], endings, lengths, returns, is_whole)


def _total_returns(storage: Storage, entries: Array) -> list[float]:
    """It reads the rewards alone, which matters in a store that is larger than memory."""
    columns, totals = storage.columns, []
    for row, steps in entries[:, [ROW, STEPS]].tolist():
        pieces = columns.pieces(columns.schema.spans["rewards"][0], row, row + steps)
        totals.append(math.fsum(piece.sum(dtype=np.float64) for piece in pieces))
    return totals


def of(path: object, core: Store, episodes: Episodes) -> dict[str, Any]:
    storage, task = core.storage, core.saved_task
    returns = collections.defaultdict(list)
    for epoch, total in zip(
        episodes.epochs[episodes.is_whole].tolist(),
        episodes.returns[episodes.is_whole].tolist(),
        strict=True,
    ):
        returns[epoch].append(total)
    with checkpoint.blaming(path):
        collected = task and {
            "env": str(task["env_name"]),
            "trajectories": int(task["n_trajectories"]),
            "steps": int(task["n_interactions"]),
        }
    return {
        "gamma": storage.gamma,
        "trajectories": storage.n_trajectories,
        "steps": storage.n_steps,
        "bytes": storage.nbytes,
        "collected": collected,
        "epochs": [_epoch(storage, epoch, returns[epoch.id]) for epoch in storage.epochs.choose()],
        "fields": [
            {
                "name": column.path,
                "dtype": cells.kind_of(column.dtype) or column.dtype.name,
                "shape": list(column.shape),
                "bytes": storage.n_rows * column.row_bytes,
            }
            for column in storage.columns.schema.columns
        ],
        "metadata": [str(key) for key in core.metadata],
    }


def _epoch(storage: Storage, epoch: Epoch, returns: list[float]) -> dict[str, Any]:
    """`returns` are those of the whole episodes that ended in it."""
    endings = storage.entries_of(epoch)[:, FLAGS] & ENDING
    return {
        "epoch": epoch.id,
        "trajectories": epoch.n_trajectories,
        "terminated": int((endings == TERMINATED).sum()),
        "truncated": int((endings == TRUNCATED).sum()),
        "steps": epoch.n_steps,
        "mean_return": sum(returns) / len(returns) if returns else None,
        "min_return": min(returns, default=None),
        "max_return": max(returns, default=None),
        "bytes": (epoch.n_steps + epoch.n_trajectories) * storage.columns.schema.row_bytes,
    }


def as_text(facts: dict[str, Any]) -> str:
    lines = [
        f"{counts(facts['steps'], facts['trajectories'], len(facts['epochs']))}, "
        f"{facts['bytes']:,} bytes, gamma {facts['gamma']}"
    ]
    if collected := facts["collected"]:
        lines.append(
            f"Ever collected by a policy in {cell(collected['env'])}: "
            f"{collected['steps']:,} steps in {count_trajectories(collected['trajectories'])}"
        )
    if facts["metadata"]:
        lines.append("Metadata: " + ", ".join(map(cell, facts["metadata"])))
    tables = [table(facts[name]) for name in ("epochs", "fields") if facts[name]]
    return "\n\n".join(["\n".join(lines), *tables])
