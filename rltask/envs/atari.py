"""Atari games, with the usual preprocessing from Gymnasium."""

import importlib
import re
from collections.abc import Mapping
from typing import Any

from rltask.errors import InvalidData, MissingExtra
from rltask.values import checks

_ID = re.compile(r"(ale_py:)?(ALE/.+|\w+NoFrameskip-v\d+)")
_TRAX_NAME = re.compile(r"[a-z][a-z0-9_]*")
_MOST_NO_OPS = 30


def is_atari(env_id: str) -> bool:
    return bool(_ID.fullmatch(env_id))


def is_like_trax_name(name: str) -> bool:
    """Says whether a name could be a ROM's, such as "pong", by which Trax names a game."""
    return bool(_TRAX_NAME.fullmatch(name))


def make(name: str, random_starts: bool) -> Any:
    """Returns the game as 84 x 84 grey frames, with each action held for four of its own."""
    import gymnasium

    try:
        ale_py = importlib.import_module("ale_py")
        importlib.import_module("cv2")
    except ImportError:
        raise MissingExtra.of("atari", f"The Atari game {name!r}") from None
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Warning)  # Or it prints a banner.
    if is_atari(name):
        game = gymnasium.make(name, frameskip=1)
    else:  # Trax's games vary by their starts alone, so actions do not stick.
        game = gymnasium.make(_id_of_rom(name), frameskip=1, repeat_action_probability=0.0)
    has_no_op = game.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"
    no_ops = _MOST_NO_OPS * (random_starts and has_no_op)
    return gymnasium.wrappers.AtariPreprocessing(game, noop_max=no_ops)


def _id_of_rom(rom: str) -> str:
    import gymnasium

    ids = {s.kwargs["game"]: i for i, s in gymnasium.registry.items() if s.namespace == "ALE"}
    if rom not in ids:
        remedy = f"with dm_suite=True that must be an Atari game.{checks.did_you_mean(rom, ids)}"
        raise checks.refuse("env", rom, remedy)
    return ids[rom]


class ResetWatch:
    """Refuses ALE's vector environment if its game goes on after it has ended an episode.

    It does so under `life_loss_info`, which cannot be read from it.
    """

    def __init__(self) -> None:
        self._began: Any = None  # The frame at which each game had begun, as of the last step.

    def see(self, info: Any, should_have_reset: Any) -> None:
        if not isinstance(info, Mapping) or "episode_frame_number" not in info:
            return
        before, self._began = self._began, info["frame_number"] - info["episode_frame_number"]
        if before is not None and (should_have_reset & (before == self._began)).any():
            raise InvalidData(
                "The environment said that an episode had terminated, and went on without a reset, "
                "as with life_loss_info=True. Leave that out, or pass episodic_life=True."
            )
