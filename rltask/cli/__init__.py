"""The `rltask` command."""

from rltask.cli.command import main

__all__ = ["main"]
