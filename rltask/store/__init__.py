"""The store. Other packages use these names alone, and never its lock or its tables."""

from rltask.kernel.layout import Kind, Window
from rltask.store.columns.schema import Schema
from rltask.store.drawing.derived import Derived
from rltask.store.drawing.index import WHOLE, Index, Query
from rltask.store.drawing.items import Items, Listed
from rltask.store.drawing.odds import Counts, Masses
from rltask.store.drawing.plan import Member, Recipe, check_fits
from rltask.store.drawing.reader import Positions, Reader, Source, Width
from rltask.store.drawing.rows import Located, gather_rows, locate
from rltask.store.drawing.shortage import explain_shortage
from rltask.store.drawing.steps import Oldest, Steps, Tiles
from rltask.store.held_epoch import HeldEpoch
from rltask.store.limiter import RateLimiter
from rltask.store.sharding import Sharding
from rltask.store.snapshots import Snapshot
from rltask.store.store import Store, TaskState
from rltask.store.tables.lanes import MAX_LANES
from rltask.store.tables.priorities import checked_for_shards
from rltask.store.writing.appending import append
from rltask.store.writing.writer import Writer

__all__ = [
    "MAX_LANES",
    "WHOLE",
    "Counts",
    "Derived",
    "HeldEpoch",
    "Index",
    "Items",
    "Kind",
    "Listed",
    "Located",
    "Masses",
    "Member",
    "Oldest",
    "Positions",
    "Query",
    "RateLimiter",
    "Reader",
    "Recipe",
    "Schema",
    "Sharding",
    "Snapshot",
    "Source",
    "Steps",
    "Store",
    "TaskState",
    "Tiles",
    "Width",
    "Window",
    "Writer",
    "append",
    "check_fits",
    "checked_for_shards",
    "explain_shortage",
    "gather_rows",
    "locate",
]
