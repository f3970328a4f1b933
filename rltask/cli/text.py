"""Putting facts into words and tables."""

from collections.abc import Sequence
from typing import Any

from rltask.store import Store
from rltask.values.summaries import counts


def holding(store: Store) -> str:
    size = store.size()
    return counts(size.steps, size.trajectories, size.epochs)


def table(rows: Sequence[dict[str, Any]]) -> str:
    columns = []
    for name, example in rows[0].items():
        cells = [name, *(cell(row[name]) for row in rows)]
        justify = str.ljust if isinstance(example, str | list) else str.rjust
        columns.append([justify(own, max(map(len, cells))) for own in cells])
    return "\n".join("  ".join(line) for line in zip(*columns, strict=True))


def cell(value: Any) -> str:
    if isinstance(value, str):  # A file's text must not drive the terminal.
        return value if value.isprintable() else repr(value)
    if isinstance(value, float):
        return f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else str(value)
