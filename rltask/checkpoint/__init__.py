"""The saved format, which docs/format.md describes."""

from rltask.checkpoint.files.file import File, StrPath
from rltask.checkpoint.files.paths import find, is_url
from rltask.checkpoint.format.manifest import blaming
from rltask.checkpoint.loading import load
from rltask.checkpoint.restoring import Access
from rltask.checkpoint.saver import wait
from rltask.checkpoint.saving import save

__all__ = ["Access", "File", "StrPath", "blaming", "find", "is_url", "load", "save", "wait"]
