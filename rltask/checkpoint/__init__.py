"""The saved format, which docs/format.md describes."""

from rltask.checkpoint.files import StrPath, find
from rltask.checkpoint.loading import blaming, load
from rltask.checkpoint.saving import save
from rltask.checkpoint.trax import Unsaved

__all__ = ["StrPath", "Unsaved", "blaming", "find", "load", "save"]
