"""A store or a task as one item of an Orbax checkpoint. See docs/orbax.md."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from rltask.checkpoint import File, StrPath, linking
from rltask.checkpoint.format import compression as codecs
from rltask.errors import MissingExtra, MissingFile
from rltask.replay import ReplayStore, core_of
from rltask.task import RLTask
from rltask.values import checks

try:
    import orbax.checkpoint as ocp
except ImportError as error:
    raise MissingExtra(f"{MissingExtra.of('orbax', 'rltask.orbax')} ({error})") from None

__all__ = ["ReplayRestore", "ReplaySave"]


class ReplaySave(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Has Orbax save a store or a task, as it is when Orbax's `save` is called.

    Args:
        compression: As for `ReplayStore.save`.
    """

    def __init__(self, store: ReplayStore | RLTask, *, compression: str | None = None) -> None:
        if not isinstance(store, ReplayStore | RLTask):
            remedy = "it must be an rltask.ReplayStore or an rltask.RLTask. Save others to a path."
            raise checks.refuse("store", store, remedy)
        codecs.checked(compression)
        self.store, self.compression = store, compression

    def __repr__(self) -> str:
        return f"ReplaySave({type(self.store).__name__}, compression={self.compression!r})"


class ReplayRestore(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Has Orbax give a new ReplayStore or, given a task, that task as it was saved.

    Args:
        options: Those of `ReplayStore.load`, or of `RLTask.init_from_file`.
    """

    def __init__(self, task: RLTask | None = None, **options: Any) -> None:
        if not isinstance(task, RLTask | None):
            remedy = "it must be an rltask.RLTask. For a store, ReplayRestore() gives a new one."
            raise checks.refuse("task", task, remedy)
        load: Callable[..., Any] = task.init_from_file if task else ReplayStore.load
        _, *known = inspect.signature(load).parameters
        for name in options.keys() - known:
            remedy = f"{load.__qualname__} has no such option.{checks.did_you_mean(name, known)}"
            more = "" if task else " For those of a task, give the task first."
            raise checks.refuse(name, options[name], remedy + more)
        self.task, self.options = task, options

    def __repr__(self) -> str:
        return f"ReplayRestore({self.task and type(self.task).__name__}, **{self.options})"


def _manifest_in(folder: StrPath) -> File:
    """Returns this host's save in an item's folder. Each of several has a store of its own."""
    n = jax.process_count()
    return linking.inside(folder, f"task-{jax.process_index()}-of-{n}.pkl" if n > 1 else "task.pkl")


def _in_other_steps(folder: StrPath) -> Iterator[File]:
    """Yields where an item that is being written lies in the finished steps, the last first."""
    item, suffix = Path(folder), ocp.path.step.TMP_DIR_SUFFIX
    steps = item.absolute().parent.parent.iterdir()
    for step in sorted(steps, key=lambda step: (len(step.name), step.name), reverse=True):
        if suffix not in step.name:
            yield _manifest_in(step / item.name.partition(suffix)[0])


def _begin(args: ReplaySave) -> Callable[[StrPath], None]:
    """Takes the snapshot, and returns what writes it to a folder."""
    store = args.store.store if isinstance(args.store, RLTask) else args.store
    deferred = linking.Deferred(core_of(store), args.compression)
    return lambda folder: deferred.write(_manifest_in(folder), _in_other_steps(folder))


def _restore(folder: StrPath, args: ReplayRestore | None) -> ReplayStore | RLTask:
    args = args or ReplayRestore()
    source: Any = _manifest_in(folder)  # Within the package, a File does for a path.
    if not source.exists():
        found = sorted(name for name in source.names() if "_" not in name and name[0] != ".")
        raise MissingFile(
            f"{source} is missing, and the item has {checks.brief(found)}. "
            "Restore an item that ReplaySave made, on as many hosts as saved it."
        )
    if args.task is None:
        return ReplayStore.load(source, **args.options)
    args.task.init_from_file(source, **args.options)
    return args.task


class ReplayCheckpointHandler(ocp.AsyncCheckpointHandler):  # type: ignore[misc]
    """For `CheckpointManager`. Checkpoints name this class, so it must keep its name and module."""

    async def async_save(self, directory: StrPath, args: ReplaySave) -> list[Any]:
        async def write(action: Callable[[StrPath], None]) -> None:
            action(directory)

        return [ocp.future.CommitFutureAwaitingContractedSignals(write(_begin(args)))]

    def save(self, directory: StrPath, args: ReplaySave) -> None:
        _begin(args)(directory)

    def restore(self, directory: StrPath, args: ReplayRestore | None = None) -> Any:
        return _restore(directory, args)


class ReplayHandler:
    """For v1's `Checkpointer`. Checkpoints name this class too."""

    async def save(self, directory: Any, checkpointable: ReplaySave) -> Awaitable[None]:
        async def write(action: Callable[[StrPath], None]) -> None:
            await asyncio.to_thread(action, await directory.await_creation())

        return write(_begin(checkpointable))

    async def load(
        self, directory: StrPath, abstract_checkpointable: ReplayRestore | None = None
    ) -> Awaitable[Any]:
        # Not in the background, where a task's environments would be stepped by another thread.
        return asyncio.sleep(0, _restore(directory, abstract_checkpointable))

    async def metadata(self, directory: StrPath) -> ReplayRestore:
        return ReplayRestore()

    def is_handleable(self, checkpointable: object) -> bool:
        return isinstance(checkpointable, ReplaySave)

    def is_abstract_handleable(self, abstract_checkpointable: object) -> bool:
        return isinstance(abstract_checkpointable, ReplayRestore)


ocp.args.register_with_handler(ReplayCheckpointHandler, for_save=True)(ReplaySave)
ocp.args.register_with_handler(ReplayCheckpointHandler, for_restore=True)(ReplayRestore)
ocp.v1.handlers.register_handler(
    ReplayHandler, secondary_typestrs=[ReplayCheckpointHandler.typestr()]
)
