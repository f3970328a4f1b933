"""What a run writes for people: metrics.csv, the config, the curve and TensorBoard's log."""

import csv
import io
import sys
import time
from collections.abc import Sequence

from rltask.checkpoint import File
from rltask.errors import MissingExtra
from rltask.system import terminal

Row = dict[str, float]


def say(message: str) -> None:
    terminal.say(message, sys.stderr)


def write(saved: File, name: str, data: bytes) -> None:
    """Writes a file beside the save. It keeps its permissions, or begins with the save's."""
    file = saved.beside(name)
    file.as_private_as(saved).as_private_as(file).publish([data])


def is_formula(name: str) -> bool:
    return name.lstrip().startswith(("=", "+", "-", "@"))


def write_metrics(saved: File, rows: list[Row]) -> None:
    """Rewrites the file whole, so that it never has a row that the save lacks, or half of one."""
    if rows:
        text = io.StringIO()
        names = dict.fromkeys(name for row in rows for name in row)
        writer = csv.DictWriter(text, list(names), lineterminator="\n")
        # An earlier release may have saved a name that is refused today.
        writer.writerow({name: "'" * is_formula(name) + name for name in names})
        writer.writerows(rows)
        write(saved, "metrics.csv", text.getvalue().encode())


def plot(saved: File, rows: list[Row], title: str) -> None:
    if not rows:
        return
    try:
        from matplotlib.figure import Figure
    except ImportError:
        say(str(MissingExtra.of("plot", "Drawing the learning curve")))
        return
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axis = x_axis(rows)
    axes.plot([row[axis] for row in rows], [row["mean_return"] for row in rows], marker=".")
    axes.set_title(title, parse_math=False)
    label = {"steps": "Environment steps", "epoch": "Epoch"}[axis]
    axes.set(xlabel=label, ylabel="Mean return of the last 20 episodes")
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    write(saved, "learning_curve.png", image.getvalue())


def x_axis(rows: Sequence[Row]) -> str:
    """Returns the column to plot against: "steps", or "epoch" offline, where none are taken."""
    return "steps" if rows[0]["steps"] else "epoch"


class Board:
    """An event file for TensorBoard. It begins with all the rows of a run that resumes."""

    def __init__(self, folder: str) -> None:
        try:
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise MissingExtra.of("tensorboard", "Logging to TensorBoard") from None
        self._events, self._writer, self._logged = event_pb2, EventFileWriter(folder), 0
        # This has TensorBoard drop what earlier files say, so that no row shows twice.
        self._add(0, session_log={"status": event_pb2.SessionLog.START})

    def _add(self, step: float, **what: object) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=int(step), **what))

    def catch_up(self, rows: Sequence[Row]) -> None:
        for row in rows[self._logged :]:
            axis = x_axis(rows)
            values = [{"tag": name, "simple_value": row[name]} for name in row if name != axis]
            self._add(row[axis], summary={"value": values})
        self._logged = len(rows)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
