"""From what a user gives as a path, to a File."""

import glob
import os
import re

from rltask.checkpoint.files.file import TRAX_FILE, File, StrPath
from rltask.checkpoint.files.local import LocalFile
from rltask.checkpoint.files.remote import RemoteFile
from rltask.errors import InvalidFile
from rltask.values import checks

_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")  # One letter is a drive.
_ON_DISK = re.compile(r"^(\w+cache::)*(file|local)://")
_FLATTENED_URL = re.compile(r"(s3|gs|gcs|az|abfs|memory|hdfs|s?ftp|ssh|smb|https?):[/\\][^/]")


def _text(path: StrPath) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise checks.refuse("path", path, "it must name a file, such as 'run/task.pkl'.")
    if _FLATTENED_URL.match(text):
        remedy = "a URL has two slashes, of which pathlib drops one. Give the URL as a str."
        raise checks.refuse("path", path, remedy)
    text = os.path.expanduser(_ON_DISK.sub("", text))
    return text.replace(os.sep, "/") if _URL.match(text) else text  # Windows joins with a \.


def is_url(path: StrPath) -> bool:
    return bool(_URL.match(_text(path)))


def is_folder(path: StrPath) -> bool:
    text = _text(path)
    if text.endswith(("/", os.sep)):
        return True
    return RemoteFile.at(text).is_folder() if is_url(text) else os.path.isdir(text)


def inside(folder: StrPath, name: str) -> File:
    return resolve(os.path.join(_text(folder), name))


def resolve(path: StrPath | File) -> File:
    """Returns the file, past any links, since its parts lie beside that. It reaches no server."""
    if isinstance(path, File):
        return path
    text = _text(path)
    if text.endswith(("/", os.sep)) or (not is_url(text) and os.path.isdir(text)):
        example = os.path.join(text, "task.pkl" if is_url(text) else find(text).name)
        raise InvalidFile(f"{text} is a folder, not a saved task. Name a file: {example}")
    return (
        RemoteFile.at(text) if is_url(text) else LocalFile(*os.path.split(os.path.realpath(text)))
    )


def find(path: StrPath) -> File:
    """Returns the saved task in a run's folder, be it ours or Trax's, or the file that is named."""
    if not is_folder(path):
        return resolve(path)
    ours, theirs = (os.path.join(_text(path), name) for name in ("task.pkl", TRAX_FILE))
    exists = (lambda p: RemoteFile.at(p).exists()) if is_url(path) else os.path.exists
    if not exists(ours) and exists(theirs):
        return resolve(theirs)
    # An Orbax step, or a folder of seeds. A run that has lost its task.pkl has other such files.
    folder = glob.escape(_text(path))
    if not (is_url(path) or any(glob.glob(f"{folder}/{n}") for n in ("task*.pkl", "metrics.csv"))):
        below = sorted(glob.glob(os.path.join(folder, "*", "task.pkl")))
        if named := " or ".join(below[:3]):
            raise InvalidFile(f"{_text(path)} is a folder, not a saved task. Name a file: {named}")
    return resolve(ours)
