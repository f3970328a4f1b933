"""The saved format, which docs/format.md describes."""

from rltask.checkpoint.files import StrPath
from rltask.checkpoint.loading import blaming, load
from rltask.checkpoint.saving import save

__all__ = ["StrPath", "blaming", "load", "save"]
