"""What a run writes for people: metrics.csv, the operative config and the learning curve."""

import csv
import io
import sys
from pathlib import Path

import gin

from rltask.checkpoint import files
from rltask.errors import MissingExtra

Row = dict[str, float]


def say(message: str) -> None:
    print(message, file=sys.stderr)


def write_config(folder: Path) -> None:
    files.publish(folder / "operative_config.gin", [gin.operative_config_str().encode()])


def write_metrics(folder: Path, rows: list[Row]) -> None:
    """Rewrites the file whole, so that it never has a row that the save lacks, or half of one."""
    if rows:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        files.publish(folder / "metrics.csv", [text.getvalue().encode()])


def plot(folder: Path, rows: list[Row], title: str) -> None:
    if not rows:
        return
    try:
        from matplotlib.figure import Figure
    except ImportError:
        say(str(MissingExtra.of("plot", "Drawing the learning curve")))
        return
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([row["steps"] for row in rows], [row["mean_return"] for row in rows], marker=".")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Environment steps", ylabel="Mean return of the last 20 episodes")
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    files.publish(folder / "learning_curve.png", [image.getvalue()])
