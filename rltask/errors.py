"""The exception types. Each derives from `Error` and from the built-in that fits."""


class Error(Exception):
    """The base of every error that rltask raises."""


class NotEnoughData(Error, ValueError):
    """Nothing in the store fits the draw. The stream works again once something does."""


class InvalidArgument(Error, ValueError):
    """An argument has a value that cannot be used."""

    def __init__(self, message: str, argument: str = "") -> None:
        super().__init__(message)
        self.argument = argument  # Lets the command point at the gin binding.


class InvalidData(Error, ValueError):
    """A policy, an environment or a trajectory gave something that cannot be stored."""


class MissingEpoch(Error, KeyError):
    """`task.trajectories` has no such epoch."""


class ReadOnly(Error, TypeError, ValueError):
    """A change to something that cannot change."""


class BatchTooLarge(Error, MemoryError, ValueError):
    """A batch would not fit in memory."""

    argument = "batch_size"


class QueueClosed(Error, RuntimeError):
    """A write to a store whose queue has been closed."""


class TimedOut(Error, TimeoutError):
    """A queue, a writer to it, or a call to an actor has waited for as long as it may."""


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


class CheckpointError(Error, OSError):
    """A save or a load failed."""


class MissingFile(CheckpointError, FileNotFoundError):
    """A file of a saved task is not there."""


class InvalidFile(CheckpointError, ValueError):
    """A file is damaged, too new, or not part of a saved task."""
