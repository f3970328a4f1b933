"""The `rltask` command."""

from rltask.cli.command import main, run

__all__ = ["main", "run"]
