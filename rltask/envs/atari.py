"""Atari games, with the usual preprocessing from Gymnasium."""

import importlib
import re
from typing import Any

from rltask.errors import MissingExtra

_ID = re.compile(r"(ale_py:)?(ALE/.+|\w+NoFrameskip-v\d+)")


def is_atari(env_id: str) -> bool:
    return bool(_ID.fullmatch(env_id))


def make(env_id: str) -> Any:
    """Returns the game as 84 x 84 grey frames, with each action held for four of its own."""
    import gymnasium

    try:
        ale_py = importlib.import_module("ale_py")
        importlib.import_module("cv2")
    except ImportError:
        raise MissingExtra.of("atari", f"The Atari game {env_id!r}") from None
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Warning)  # Or it prints a banner.
    return gymnasium.wrappers.AtariPreprocessing(gymnasium.make(env_id, frameskip=1))
