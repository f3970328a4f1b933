"""Text for a terminal, which a path or a file must not be able to drive."""

from typing import TextIO

from rltask.system import urls


def safe(text: str) -> str:
    """Returns text with URLs' passwords masked, and control characters but newlines escaped."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in urls.masked(text))


def say(text: str, file: TextIO | None = None) -> None:
    print(safe(text), file=file)
