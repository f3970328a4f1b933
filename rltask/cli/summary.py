"""What `rltask inspect` says of a saved task."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rltask import checkpoint
from rltask.cli.text import cell, table
from rltask.episodes.trajectory import TERMINATED, TRUNCATED
from rltask.store import Snapshot, Store, memory_usage
from rltask.values import cells
from rltask.values.fields import GAPS, Array
from rltask.values.summaries import count_trajectories, counts


class Episodes(NamedTuple):
    """One number for each episode, over all of its pieces that are held."""

    epochs: Array  # Of its last piece.
    endings: Array
    lengths: Array
    returns: Array
    is_whole: Array  # Whether it had ended by the save, and none of its steps has left.

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Episodes":
        table = snapshot.trajectories
        at = np.unique(table.episode, return_inverse=True)[1]
        last = len(at) - 1 - np.unique(at[::-1], return_index=True)[1]
        lengths = np.bincount(at, table.steps).astype(np.int64)
        returns = np.bincount(at, _total_returns(snapshot))
        endings = (table.terminated * TERMINATED + table.truncated * TRUNCATED)[last]
        is_whole = (endings > 0) & (table.start[last] + table.steps[last] == lengths)
        is_whole &= ~np.isin(table.id[last], snapshot.left_open)
        return cls(table.epoch[last], endings, lengths, returns, is_whole)


def _total_returns(snapshot: Snapshot) -> list[float]:
    """Returns each trajectory's sum of rewards. It reads no other column of a mapped store."""
    columns, table, totals = snapshot.columns, snapshot.trajectories, []
    for row, steps in zip(table.row.tolist(), table.steps.tolist(), strict=True):
        pieces = columns.pieces(columns.schema.spans["rewards"][0], row, row + steps)
        totals.append(math.fsum(piece.sum(dtype=np.float64) for piece in pieces))
    return totals


def of(path: object, store: Store, episodes: Episodes) -> dict[str, Any]:
    """Returns the facts of a loaded store, as `--json` prints them."""
    task, size = store.saved_task, store.size()
    with checkpoint.blaming(path):
        collected = task and {
            "env": str(task["env_name"]),
            "trajectories": int(task["n_trajectories"]),
            "steps": int(task["n_interactions"]),
        }
    return {
        "gamma": store.gamma,
        "trajectories": size.trajectories,
        "steps": size.steps,
        "bytes": size.nbytes,
        "compression": store.compression,
        "memory": memory_usage(store, mapped=True),  # As after a load that maps nothing.
        "collected": collected,
        "epochs": list(_epochs(store, episodes)),
        "fields": [
            {
                "name": c.path,
                # Batches give the discounts as float32, however they are held.
                "dtype": "float32" if c.field == GAPS else cells.kind_of(c.dtype) or c.dtype.name,
                "shape": list(c.shape),
                "bytes": (size.steps + size.trajectories) * c.row_bytes,
            }
            for c in store.schema.columns
        ],
        "metadata": [str(key) for key in store.metadata],
    }


def _epochs(store: Store, episodes: Episodes) -> Iterator[dict[str, Any]]:
    """Yields each epoch's facts. Its returns are those of the whole episodes that ended in it."""
    table, whole, by_epoch = store.snapshot().trajectories, episodes.is_whole, defaultdict(list)
    terminated = Counter(table.epoch[table.terminated].tolist())
    truncated = Counter(table.epoch[table.truncated].tolist())
    for epoch, total in zip(episodes.epochs[whole], episodes.returns[whole].tolist(), strict=True):
        by_epoch[int(epoch)].append(total)
    for epoch in store.epochs():
        size, returns = store.size([epoch]), by_epoch[epoch]
        yield {
            "epoch": epoch,
            "trajectories": size.trajectories,
            "terminated": terminated[epoch],
            "truncated": truncated[epoch],
            "steps": size.steps,
            "mean_return": sum(returns) / len(returns) if returns else None,
            "min_return": min(returns, default=None),
            "max_return": max(returns, default=None),
            "bytes": size.nbytes,
        }


def as_text(facts: dict[str, Any]) -> str:
    lines = [
        f"{counts(facts['steps'], facts['trajectories'], len(facts['epochs']))}, "
        f"{facts['bytes']:,} bytes{' before compression' * bool(facts['compression'])}, "
        f"gamma {facts['gamma']}"
    ]
    if collected := facts["collected"]:
        lines.append(
            f"Ever collected by a policy in {cell(collected['env'])}: "
            f"{collected['steps']:,} steps in {count_trajectories(collected['trajectories'])}"
        )
    if facts["metadata"]:
        lines.append("Metadata: " + ", ".join(map(cell, facts["metadata"])))
    tables = [table(facts[name]) for name in ("epochs", "fields") if facts[name]]
    usage = [*facts["memory"].items(), ("total", sum(facts["memory"].values()))]
    tables.append(table([{"once loaded": name, "bytes in memory": size} for name, size in usage]))
    return "\n\n".join(["\n".join(lines), *tables])
