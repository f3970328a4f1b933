"""The exception types. Each derives from `Error` and from the built-in that fits."""

from rltask.system import urls


class Error(Exception):
    """The base of every error that rltask raises. None shows a URL's password."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(urls.masked(a) if isinstance(a, str) else a for a in arguments))


class NotEnoughData(Error, ValueError):
    """Nothing in the store fits the draw. The stream works again once something does."""


class InvalidArgument(Error, ValueError):
    """An argument has a value that cannot be used."""

    def __init__(self, message: str, argument: str = "") -> None:
        super().__init__(message)
        self.argument = argument  # Lets the command point at the gin binding.


class Unfit(InvalidArgument):
    """A save is sound, but cannot be loaded as asked."""


class InvalidData(Error, ValueError):
    """A policy, an environment or a trajectory gave something that cannot be stored."""


class MissingEpoch(Error, KeyError):
    """`task.trajectories` has no such epoch."""


class ReadOnly(Error, TypeError, ValueError):
    """A change to something that cannot change."""


class FixedSetting(Error, AttributeError):
    """An assignment to a setting that is given once."""


class BatchTooLarge(Error, MemoryError, ValueError):
    """A batch would not fit in memory."""

    argument = "batch_size"


class Reentered(Error, RuntimeError):
    """A write or a draw from within another call on the same store."""


class QueueClosed(Error, RuntimeError):
    """A write to a store whose queue has been closed."""


class Deadlock(Error, RuntimeError):
    """A write would wait for draws under `limit_ratio`, and no other thread draws."""


class TimedOut(Error, TimeoutError):
    """A draw, a write or a call to an actor has waited for as long as it may."""


class ClusterError(Error, RuntimeError):
    """An actor on Ray has died for good, or has been closed."""


class MissingExtra(Error, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, extra: str, purpose: str) -> "MissingExtra":
        return cls(
            f"{purpose} needs the extra '{extra}'. "
            f'In a clone of rltask, run: pip install ".[{extra}]"'
        )


class DiskError(Error, OSError):
    """A store's `directory` cannot take more steps. The write has changed nothing."""


class CheckpointError(Error, OSError):
    """A save or a load failed."""


class MissingFile(CheckpointError, FileNotFoundError):
    """There is no save at a path. A save that lacks a file raises InvalidFile."""


class InvalidFile(CheckpointError, ValueError):
    """A file is missing from a save, damaged, too new, or not part of a saved task."""
