"""What `rltask inspect` says of a saved task."""

from collections.abc import Sequence
from typing import Any

from rltask import cells, checkpoint
from rltask.store.epochs import Epoch
from rltask.store.storage import Storage


def of(path: checkpoint.StrPath) -> dict[str, Any]:
    engine, task = checkpoint.load(path)
    storage = engine.storage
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
        "epochs": [_epoch(storage, epoch) for epoch in storage.epochs.choose(())],
        "fields": [
            {
                "name": column.path,
                "dtype": cells.kind_of(column.dtype) or column.dtype.name,
                "shape": list(column.shape),
                "bytes": storage.n_rows * column.row_bytes,
            }
            for column in storage.tape.schema.columns
        ],
        "metadata": [str(key) for key in engine.metadata],
    }


def _epoch(storage: Storage, epoch: Epoch) -> dict[str, Any]:
    returns, terminated, truncated = [], 0, 0
    for trajectory in storage.trajectories([epoch]):
        returns.append(trajectory.total_return)
        terminated += trajectory.terminated
        truncated += trajectory.truncated
    return {
        "epoch": epoch.id,
        "trajectories": epoch.n_trajectories,
        "terminated": terminated,
        "truncated": truncated,
        "steps": epoch.n_steps,
        "mean_return": sum(returns) / len(returns) if returns else None,
        "min_return": min(returns, default=None),
        "max_return": max(returns, default=None),
        "bytes": (epoch.n_steps + epoch.n_trajectories) * storage.tape.schema.row_bytes,
    }


def as_text(facts: dict[str, Any]) -> str:
    lines = [
        f"{facts['steps']:,} steps in {facts['trajectories']:,} trajectories and "
        f"{len(facts['epochs']):,} epochs, {facts['bytes']:,} bytes, gamma {facts['gamma']}"
    ]
    if collected := facts["collected"]:
        lines.append(
            f"Ever collected by a policy in {_cell(collected['env'])}: "
            f"{collected['steps']:,} steps in {collected['trajectories']:,} trajectories"
        )
    if facts["metadata"]:
        lines.append("Metadata: " + ", ".join(map(_cell, facts["metadata"])))
    tables = [_table(facts[name]) for name in ("epochs", "fields") if facts[name]]
    return "\n\n".join(["\n".join(lines), *tables])


def _table(rows: Sequence[dict[str, Any]]) -> str:
    columns = []
    for name, example in rows[0].items():
        cells = [name, *(_cell(row[name]) for row in rows)]
        justify = str.ljust if isinstance(example, str | list) else str.rjust
        columns.append([justify(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line) for line in zip(*columns, strict=True))


def _cell(value: Any) -> str:
    if isinstance(value, str):  # A file's text must not drive the terminal.
        return value if value.isprintable() else repr(value)
    if isinstance(value, float):
        return f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else str(value)
