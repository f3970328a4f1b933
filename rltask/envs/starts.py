"""The random states from which episodes begin, where no seed is given."""

from collections.abc import Iterator
from typing import Any

from rltask.envs.spaces import parts_of


class Members:
    """Reads and sets the random state of one environment of a Sync- or AsyncVectorEnv."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector
        self._here = [env.unwrapped for env in getattr(vector, "envs", ())]
        self._are_atari = all(vector.call("has_wrapper_attr", "ale"))

    def state(self, i: int) -> dict[str, Any]:
        """Returns what its next reset goes by. For Atari that takes the emulator's state too."""
        generator = getattr(self._call(i, "np_random"), "bit_generator", None)
        game = self._call(i, "clone_state", True).serialize() if self._are_atari else None
        return {"generator": generator and generator.state, "game": game}

    def restore(self, i: int, state: dict[str, Any]) -> None:
        generator = self._call(i, "np_random")
        generator.bit_generator.state = state["generator"]
        self._call(i, "set_wrapper_attr", "np_random", generator)
        if self._are_atari:
            from ale_py import ALEState

            self._call(i, "restore_state", ALEState(state["game"]))

    def _call(self, i: int, name: str, *arguments: Any) -> Any:
        """Returns an attribute of environment i, or its result for these arguments, if any."""
        if self._here:
            found = getattr(self._here[i], name)
            return found(*arguments) if arguments else found
        self._vector.parent_pipes[i].send(("_call", (name, arguments, {})))
        found, has_worked = self._vector.parent_pipes[i].recv()
        if not has_worked:
            _, kind, message, _ = self._vector.error_queue.get()
            raise kind(message)
        return found


def generators_of(space: Any) -> Iterator[Any]:
    """Yields the bit generators that a space and its parts sample with."""
    if generator := getattr(getattr(space, "np_random", None), "bit_generator", None):
        yield generator
    for part in parts_of(space).values():
        yield from generators_of(part)
