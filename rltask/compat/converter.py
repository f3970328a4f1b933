"""Running a `timestep_to_np` that maps one TimeStepBatch to another."""

from collections.abc import Callable

import numpy as np

from rltask.compat import timesteps
from rltask.compat.timesteps import TimeStepBatch
from rltask.episodes import timestep, trax_masks
from rltask.episodes import trajectory as plain
from rltask.errors import InvalidData
from rltask.values import checks, fields
from rltask.values.fields import Fields

TimestepToNp = Callable[[TimeStepBatch], TimeStepBatch]


class Converter(timestep.WholeConverter):
    def __init__(self, function: TimestepToNp) -> None:
        checks.function("timestep_to_np", function, "TimeStepBatch -> TimeStepBatch")
        self.function = function

    def __call__(self, trajectory: plain.Trajectory) -> Fields:
        steps = [timesteps.step_at(trajectory, t) for t in range(len(trajectory) - 1)]
        made = [self._converted(step) for step in steps]
        # The last observation is converted too, as part of a step that is then dropped.
        example = steps[-1] if steps else TimeStepBatch(None, 0, 0.0, False, 1, None)
        last = example._replace(observation=trajectory.last_observation)
        observations = [step.observation for step in (*made, self._converted(last))]
        result = plain.Trajectory(observations[0])
        for before, step, after in zip(steps, made, observations[1:], strict=True):
            extras = timesteps.extras_of(step) or {}
            is_changed = fields.as_flag("done", step.done) != before.done
            if extras or is_changed:
                extras = (
                    dict.fromkeys(trax_masks.NAMES, False)
                    | extras
                    | {timesteps.DONE_CHANGED: is_changed}
                )
            result.extend(step.action, step.dist_inputs, step.reward, after, extras=extras or None)
        held = plain.record_of(result).fields
        if all(step.return_ is not None for step in made):
            returns = [fields.as_scalar("return_", step.return_) for step in made]
            held["returns"] = fields.plain(np.array(returns, np.float32))
        return held

    def _converted(self, step: TimeStepBatch) -> TimeStepBatch:
        result = self.function(step)
        if not all(hasattr(result, name) for name in TimeStepBatch._fields):
            raise InvalidData(
                f"timestep_to_np returned {checks.brief(result)}, but it must return a "
                "TimeStepBatch, such as timestep._replace(observation=...)."
            )
        return TimeStepBatch._make(
            timestep.unboxed(getattr(result, name)) for name in TimeStepBatch._fields
        )
