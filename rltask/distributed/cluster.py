"""The little that rltask asks of Ray: actors, and answers within a time."""

import contextlib
import socket
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rltask.errors import ClusterError, Error, MissingExtra, TimedOut
from rltask.values import checks

TIMEOUT = 600.0
_CONNECT_SECONDS, _CLIENT_PORT = 10, 10001
ATTEMPTS = 4  # Of one call. An actor that always crashes must come to the caller's notice.
# Ray places an actor that asks for nothing at random, in any strategy. So each asks for a byte.
_DEFAULTS = {"max_restarts": -1, "num_cpus": 0, "memory": 1, "scheduling_strategy": "SPREAD"}


def ray() -> Any:
    try:
        import ray
    except ImportError:
        raise MissingExtra.of("ray", "Running on Ray") from None
    return ray


@contextlib.contextmanager
def joined(address: str | None) -> Iterator[None]:
    """Connects to a cluster, or starts one on this machine, unless the program has done so."""
    if address is not None and not isinstance(address, str):
        raise checks.refuse("ray_address", address, "it must be 'auto', 'host:port' or None.")
    if address not in (None, "auto", "local"):
        _check_listens(address)
    if ray().is_initialized():
        yield
        return
    try:
        ray().init(address)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise checks.refuse("ray_address", address, f"Ray cannot connect: {error}") from None
    try:
        yield
    finally:
        ray().shutdown()


def _check_listens(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and (port := parts.port or _CLIENT_PORT * bool(parts.scheme))):
            raise ValueError("it must be 'auto' or 'host:port'")
        socket.create_connection((parts.hostname, port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        remedy = "Start the cluster's head there, or leave this out to run on this machine."
        raise checks.refuse(
            "ray_address", address, f"Ray is not there ({error}). {remedy}"
        ) from None


class Actors:
    """Some actors of one class, spread over the nodes. Ray restarts any that dies."""

    def __init__(self, cls: type, n: int, options: object, timeout: object) -> None:
        self._noun = cls.__name__.lower()
        self._timeout = None if timeout is None else checks.positive("timeout", timeout)
        if not isinstance(options, Mapping | None):
            raise checks.refuse("actor_options", options, "it must be a dict, as {'num_cpus': 1}.")
        given = dict(options or {})
        if given.get("max_concurrency", 1) != 1 or given.get("allow_out_of_order_execution"):
            remedy = f"a {self._noun} must take its calls one by one, in order. Leave that out."
            raise checks.refuse("actor_options", options, remedy)
        try:
            remote = ray().remote(**_DEFAULTS | given)(cls)
        except (TypeError, ValueError) as error:
            raise checks.refuse("actor_options", options, f"Ray says: {error}") from None
        self.handles = [remote.remote() for _ in range(n)]

    def send(self, at: int, method: str, *arguments: Any) -> Any:
        """Returns a reference to the answer."""
        return getattr(self[at], method).remote(*arguments)

    def __getitem__(self, at: int) -> Any:
        self.check_open()
        return self.handles[at]

    def check_open(self) -> None:
        if not (self.handles and ray().is_initialized()):
            raise ClusterError(f"The {self._noun}s have been closed, or Ray has. Make new ones.")

    def wait(self, answers: Sequence[Any], n: int | None = None) -> list[Any]:
        """Returns n of these references once they are ready, or all."""
        n = len(answers) if n is None else n
        ready = ray().wait(list(answers), num_returns=n, timeout=self._timeout)[0] if n else []
        if len(ready) < n:
            raise self._timed_out()
        return list(ready)

    def _timed_out(self) -> TimedOut:
        return TimedOut(
            f"A {self._noun} has not answered in {self._timeout:g} s. Raise `timeout` if it is "
            "only slow. If not, see with `ray status` whether a node has room for it."
        )

    def get(self, answer: Any) -> Any:
        """Raises an error of ours as it was raised there, and a user's with its traceback."""
        errors = ray().exceptions
        try:
            return ray().get(answer, timeout=self._timeout)
        except errors.RayTaskError as error:
            if isinstance(error.cause, Error):
                raise error.cause from error
            raise
        except errors.GetTimeoutError:
            raise self._timed_out() from None
        except errors.RayError as error:
            problem = f"A {self._noun} has died again and again, or for good."
            remedy = (
                "Look for a crash or a lack of memory in Ray's session_latest/logs on its node."
            )
            raise ClusterError(f"{problem} {remedy} Ray says: {error}") from error

    def await_restart(self, at: int) -> None:
        """Ray's own retries of a call would be used up before it has noticed a node's death."""
        self.get(self[at].__ray_ready__.options(max_task_retries=-1).remote())

    def call(self, at: int, method: str, *arguments: Any, sent: Any = None) -> Any:
        """Returns the answer to a call, which may be `sent` already. A death repeats it."""
        for _ in range(ATTEMPTS - 1):
            try:
                return self.get(sent or self.send(at, method, *arguments))
            except ClusterError:
                self.await_restart(at)
                sent = None
        return self.get(self.send(at, method, *arguments))

    def close(self) -> None:
        handles, self.handles = self.handles, []
        for handle in handles if ray().is_initialized() else ():
            ray().kill(handle)
