"""The interface of `trax.rl.task` in Trax 1.4.1, over rltask's store. See docs/from-trax.md."""

from rltask.compat.playing import play
from rltask.compat.task import RLTask
from rltask.compat.timesteps import EnvInfo, TimeStepBatch
from rltask.compat.trajectory import Trajectory
from rltask.gin_files import parse_config_file
from rltask.values import pickling

__all__ = ["EnvInfo", "RLTask", "TimeStepBatch", "Trajectory", "parse_config_file", "play"]
pickling.publish(globals())
