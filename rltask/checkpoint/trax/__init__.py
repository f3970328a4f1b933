"""Reading the tasks that Trax saved, in May 2020 or in version 1.4.1, without Trax."""

from rltask.checkpoint.trax.loading import apply_time_limits, load

__all__ = ["apply_time_limits", "load"]
