"""The store. Other packages use these names alone, and never its lock or its tables."""

# All that it imports, it exports.
# mypy: implicit-reexport
# ruff: noqa: F401

from rltask.kernel.layout import Kind, Rule, Window
from rltask.store.annotations import annotated_schema, annotations_at
from rltask.store.annotations import checked as checked_annotations
from rltask.store.changes import (
    NO_RANGES,
    Frozen,
    Loaded,
    Mark,
    indexes_of,
    ranges_of,
    shared,
    united,
)
from rltask.store.columns import chunks, extents, tier
from rltask.store.columns.blocks import Block
from rltask.store.columns.chunks import Chunks
from rltask.store.columns.columns import Columns
from rltask.store.columns.pieces import Pieces
from rltask.store.columns.schema import Schema
from rltask.store.columns.tier import Tier
from rltask.store.copying import WholeEpisodes
from rltask.store.drawing.derived import Derived
from rltask.store.drawing.index import WHOLE, Index, Placed, Query
from rltask.store.drawing.items import Items, Listed
from rltask.store.drawing.odds import Counts, Masses, Random
from rltask.store.drawing.oldest import Oldest
from rltask.store.drawing.packing import Laying, Packing, Segments, Wrapping
from rltask.store.drawing.plan import Member, Recipe, check_fits
from rltask.store.drawing.reader import Reader, Width
from rltask.store.drawing.rows import StepReader, Windows, gather_rows, locate
from rltask.store.drawing.shortage import explain_shortage
from rltask.store.drawing.source import Source
from rltask.store.drawing.steps import Steps, Tiles
from rltask.store.held_epoch import HeldEpoch
from rltask.store.merging import merge
from rltask.store.observations import Observed, observed
from rltask.store.ratio import RatioLimit
from rltask.store.saves import (
    Lineage,
    StoreState,
    attach_steps,
    capture,
    freeze,
    marks,
    restored,
    truncate_at,
)
from rltask.store.sharding import Sharding, ShardWriter
from rltask.store.snapshots import Runs, Snapshot, TrajectoryTable
from rltask.store.store import Store, TaskState
from rltask.store.tables.lanes import MAX_LANES
from rltask.store.tables.priorities import checked_priorities
from rltask.store.tables.table import merged as merged_ranges
from rltask.store.usage import memory_usage
from rltask.store.writing.admitting import as_rows, checked_signals
from rltask.store.writing.pieces import Joiner, Piece, pieces_of
from rltask.store.writing.writer import Writer, episodes_of
