"""`rltask inspect --plot`: a saved task at a glance."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rltask.checkpoint import File
from rltask.checkpoint.files import paths
from rltask.cli import text
from rltask.cli.summary import Episodes
from rltask.episodes.trajectory import OPEN, TERMINATED, TRUNCATED
from rltask.errors import MissingExtra
from rltask.store import Columns, Snapshot, Store
from rltask.system import urls
from rltask.values import checks
from rltask.values.fields import GAPS, MARKS, Array

_ENDINGS = {
    TERMINATED: ("terminated", "#0072b2"),
    TRUNCATED: ("truncated or open", "#e69f00"),  # A load truncates what was open.
    OPEN: ("cut", "#999999"),
}
_MAX_BARS, _MAX_RANGES, _MAX_ELEMENTS = 60, 32, 8
_VALUES_AT_ONCE = 2**20


class Range(NamedTuple):
    name: str
    low: float
    mean: float
    high: float
    n_not_finite: int


def target_of(path: str) -> tuple[File, str]:
    """Returns the file and its format, and so refuses before a long load."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise MissingExtra.of("plot", "--plot") from None
    suffix = os.path.splitext(path)[1][1:].lower()
    if suffix not in FigureCanvasBase.get_supported_filetypes() or suffix == "pgf":
        raise checks.refuse("--plot", path, "it must end in .png, .svg, .pdf or the like.")
    return paths.resolve(path), suffix


@contextlib.contextmanager
def drawing(target: File, suffix: str, inches: tuple[float, float], dpi: int) -> Iterator[Any]:
    """Gives an empty figure, and then writes it to a file in the format of this suffix."""
    import matplotlib
    from matplotlib.figure import Figure

    # A file's text is not TeX, whatever dollar signs it has.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        yield (figure := Figure(figsize=inches, layout="constrained"))
        figure.savefig(image := io.BytesIO(), format=suffix, dpi=dpi)
    target.make_folder()
    target.as_private_as(target).publish([image.getvalue()])


def draw(store: Store, episodes: Episodes, title: str, target: File, suffix: str) -> None:
    with drawing(target, suffix, (13, 8.5), dpi=110) as figure:
        figure.suptitle(f"{text.cell(urls.masked(title))}\n{text.holding(store)}")
        (returns, lengths), (endings, ranges) = figure.subplots(2, 2)
        _draw_returns(returns, episodes)
        _draw_lengths(lengths, episodes)
        _draw_endings(endings, episodes)
        _draw_ranges(ranges, ranges_of(store.snapshot()))


def _by_epoch(axes: Any, title: str, label: str) -> None:
    axes.set(title=title, xlabel="Epoch", ylabel=label)
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def _draw_returns(axes: Any, episodes: Episodes) -> None:
    title, shown = "Return of the whole episodes, by epoch", episodes.is_whole
    if not shown.any():  # As in one rollout of long episodes.
        title, shown = "Rewards held of each episode, of which none is whole", ~shown
    _by_epoch(axes, title, "Sum of the rewards")
    epochs, returns = episodes.epochs[shown], episodes.returns[shown]
    if not len(epochs):
        return
    ids, at = np.unique(epochs, return_inverse=True)
    some = slice(None, None, 1 + len(epochs) // 5000)
    spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(epochs))
    axes.plot((epochs + spread)[some], returns[some], ".", alpha=0.3, label="episode")
    means = np.bincount(at, returns) / np.bincount(at)
    axes.plot(ids, means, "k", marker="o" * (len(ids) <= _MAX_BARS) or None, label="mean")
    axes.set_xlim(ids[0] - 0.7, ids[-1] + 0.7)
    axes.legend()
    axes.grid(alpha=0.3)


def _draw_lengths(axes: Any, episodes: Episodes) -> None:
    axes.set(title="Episode lengths", xlabel="Steps held", ylabel="Episodes")
    low, high = episodes.lengths.min(initial=2**62), episodes.lengths.max(initial=0)
    if len(episodes.lengths):
        width = -(-(high - low + 1) // _MAX_BARS)
        edges = np.arange(low, high + width + 1, width) - 0.5
        groups = [episodes.lengths[episodes.endings == ending] for ending in _ENDINGS]
        names, colours = zip(*_ENDINGS.values(), strict=True)
        axes.hist(groups, edges, stacked=True, color=colours, label=names)
        axes.set_xlim(0, 1.05 * edges[-1])
        axes.legend()
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True)


def _draw_endings(axes: Any, episodes: Episodes) -> None:
    _by_epoch(axes, "How episodes ended, by epoch", "Episodes")
    axes.yaxis.get_major_locator().set_params(integer=True)
    if len(episodes.epochs):
        first = episodes.epochs.min()
        width = -(-(episodes.epochs.max() - first + 1) // _MAX_BARS)
        bars, at = np.unique((episodes.epochs - first) // width, return_inverse=True)
        middles, below = first + bars * width + (width - 1) / 2, np.zeros(len(bars))
        for ending, (name, colour) in _ENDINGS.items():
            counts = np.bincount(at, episodes.endings == ending)
            label = f"{name} ({int(counts.sum()):,})"
            axes.bar(middles, counts, 0.85 * width, below, color=colour, label=label)
            below = below + counts
        axes.set_xlim(middles[0] - width, middles[-1] + width)
        axes.set_ylim(0, 1.2 * below.max())
        axes.legend(ncols=3, loc="upper center")


def _draw_ranges(axes: Any, ranges: list[Range]) -> None:
    """Draws each range on a scale of its own, or one large field would hide all the others."""
    more = f" (the first {_MAX_RANGES} of {len(ranges)})" * (len(ranges) > _MAX_RANGES)
    axes.set(title=f"Least, mean and greatest of each field{more}", xlim=(-0.35, 1.65), xticks=[])
    ranges = ranges[:_MAX_RANGES]
    size = 9 if len(ranges) <= 20 else 7
    for y, (_, low, mean, high, bad) in enumerate(ranges):
        if high > low:
            axes.plot([0, 1], [y, y], color="#0072b2", linewidth=4, alpha=0.3)
            axes.plot([(mean / 2 - low / 2) / (high / 2 - low / 2)], [y], "k|", markersize=size)
            axes.text(-0.03, y, f"{low:.4g}", ha="right", va="center", size=size)
            axes.text(1.03, y, f"{high:.4g}", va="center", size=size)
        elif high == low:
            axes.text(0.5, y, f"always {low:.4g}", ha="center", va="center", size=size)
        if bad:
            axes.text(1.63, y, f"{bad:,} not finite", ha="right", va="center", size=size, c="red")
    axes.set_yticks(range(len(ranges)), [text.cell(own.name)[-40:] for own in ranges], size=size)
    axes.set_ylim(max(len(ranges), 1) - 0.3, -0.7)


def ranges_of(snapshot: Snapshot) -> list[Range]:
    """Returns each column's range, or each element's of a short vector if there is room."""
    schema, table = snapshot.columns.schema, snapshot.trajectories
    shown = [(i, c) for i, c in enumerate(schema.columns) if c.field not in (*MARKS.values(), GAPS)]
    columns = [(i, c) for i, c in shown if c.gathered_bytes and c.dtype.kind != "c"]
    is_short = {i: len(c.shape) == 1 and 1 < c.shape[0] <= _MAX_ELEMENTS for i, c in columns}
    has_room = sum(c.shape[0] if is_short[i] else 1 for i, c in columns) <= _MAX_RANGES
    ranges: list[Range] = []
    for index, column in columns:
        # Zeros that stand in for values are left out.
        own = ~table.is_lazy if column.field == "returns" else slice(None)
        width = column.shape[0] if has_room and is_short[index] else 1
        stops = table.row[own] + table.steps[own] + (column.field == "observations")
        low, high, totals = np.full(width, np.inf), np.full(width, -np.inf), np.zeros((3, width))
        for values in _values(snapshot.columns, index, table.row[own], stops, width):
            is_finite = np.isfinite(values)
            low = np.minimum(low, values.min(0, initial=np.inf, where=is_finite))
            high = np.maximum(high, values.max(0, initial=-np.inf, where=is_finite))
            totals += values.sum(0, where=is_finite), is_finite.sum(0), (~is_finite).sum(0)
        for i, (total, count, bad) in enumerate(totals.T):
            name = column.path + f"[{i}]" * (width > 1)
            if count + bad:
                ranges.append(Range(name, low[i], total / max(count, 1), high[i], int(bad)))
    return ranges


def _values(columns: Columns, column: int, starts: Array, stops: Array, width: int) -> Any:
    """Yields float64[n, width], about so many values at a time however long the trajectories."""
    waiting, count = [], 0
    mark = MARKS.get(columns.schema.columns[column].field)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        for block, a, b in columns.split(start, stop):
            assert block is not None
            given = block.rows(columns.schema.spans[mark][0], a, b) if mark else slice(None)
            rows = block.rows(column, a, b)[given].reshape(-1, width)
            for at in range(0, len(rows), _VALUES_AT_ONCE):
                waiting.append(rows[at : at + _VALUES_AT_ONCE])
                if (count := count + waiting[-1].size) >= _VALUES_AT_ONCE:
                    yield np.concatenate(waiting).astype(np.float64)
                    waiting, count = [], 0
    if waiting:
        yield np.concatenate(waiting).astype(np.float64)
