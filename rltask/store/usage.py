"""How much memory a store takes, and whether it will have room for its step cap."""

import collections
import logging
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from rltask.store.columns.columns import Columns
from rltask.store.columns.tier import Tier
from rltask.system import memory
from rltask.values import cells, summaries

if TYPE_CHECKING:
    from rltask.store.storage import Storage
    from rltask.store.store import Store

_log = logging.getLogger("rltask")
_TYPICAL_FROM = 256  # The text of fewer steps, which later ones may share, tells little.


def memory_usage(store: "Store", mapped: bool = False) -> dict[str, int]:
    """Returns the bytes in memory by path. With `mapped`, also those that lie in a mapped save."""
    with store.lock:
        storage, priorities = store.storage, store.priorities
        columns, usage = storage.columns, collections.Counter[str]()
        for column, size in zip(columns.schema.columns, columns.memory(mapped), strict=True):
            usage[column.path] += size
        tables = storage.table, storage.insertions, storage.lanes, columns, storage.annotated
        usage["tables"] = _held_by(*tables, *store.indexes.values())
        if priorities:
            usage["priorities"] = _held_by(priorities, priorities.changes)
        if spare := storage.recycler.spare_bytes:
            usage["spare"] = spare
    for at in columns.schema.cells:
        usage[columns.schema.columns[at].path] += _contents(columns, at)
    return dict(usage)


def _held_by(*owners: Any) -> int:
    """Returns the bytes of the arrays that these objects have, alone or in tuples, each once."""
    sizes: dict[int, int] = {}
    for value in (value for owner in owners for value in vars(owner).values()):
        for own in value if type(value) is tuple else [value]:
            if isinstance(own, np.ndarray):  # A view of some of another's begins where that does.
                sizes[own.ctypes.data] = max(sizes.get(own.ctypes.data, 0), own.nbytes)
            elif isinstance(own, bytearray):
                sizes[id(own)] = len(own)
    return sum(sizes.values())


def _contents(columns: Columns, at: int) -> int:
    """Returns the bytes of a column's text, bytes or lists. What steps share counts once."""
    held = (cells.contents(block.columns[at].reshape(-1)) for block in columns.blocks)
    return sum(map(sys.getsizeof, {id(item): item for items in held for item in items}.values()))


class CapCheck:
    """Logs one warning if a store's cap will not fit in memory.

    That is no error, since a program may set a cap that it never fills. What compression gains, and
    what text takes, is known only later, so it looks again whenever the steps have doubled.
    """

    def __init__(self) -> None:
        self._due: float = 0

    def __call__(self, storage: "Storage", columns: Columns) -> None:
        cap, steps = storage.cap, storage.n_steps
        if not self._due <= steps < cap:
            return
        self._due, each = 2 * steps, _step_bytes(columns, steps)
        size = int(each * (cap - steps))
        if size > memory.SURELY_FITS and size > (free := memory.available()):
            self._due = np.inf
            _log.warning(
                "%s",
                f"max_replay_steps={cap:,} needs about {summaries.size(size)} more memory, and "
                f"{summaries.size(free)} are free: enough for {steps + int(free / each):,} steps. "
                f"If the store is to hold more, lower the cap, or {_remedy(columns.tier)}.",
            )


def _remedy(tier: Tier | None) -> str:
    if not tier:
        return 'pass compression="zstd" for images, or a directory to keep the steps on a disk'
    if not tier.directory:
        return "pass a directory besides compression, to keep the steps on a disk"
    return "store less text, bytes and annotations: neither compression nor directory takes them"


def _step_bytes(columns: Columns, steps: int) -> float:
    """Returns the memory that a step takes, counting 0 for what is not known yet."""
    tier, total = columns.tier or Tier(), 0.0
    cold = [block for block in columns.blocks if block.is_cold and not block.file]
    for at, column in enumerate(columns.schema.columns):
        if tier.files(column):
            continue
        if not tier.compresses(column):
            total += column.row_bytes
        elif cold:
            total += sum(b.columns[at].nbytes for b in cold) / sum(b.size for b in cold)
        if column.dtype.hasobject and steps >= _TYPICAL_FROM:
            total += _contents(columns, at) / steps
    return total
