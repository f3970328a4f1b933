"""An episode that `collect_trajectories` has cut, and goes on with in its next trajectory."""

from typing import NamedTuple

import numpy as np

from rltask.collection.collect import Game
from rltask.collection.replaying import ActionLog, in_classes_of
from rltask.envs.normalizers import Normalizers
from rltask.envs.vectors import Serial
from rltask.episodes import cuts, trajectory
from rltask.episodes.trajectory import Trajectory
from rltask.store import Store, observed
from rltask.values import checks, plain_fields
from rltask.values.pickling import Plain


class Rest(NamedTuple):
    start: Trajectory  # Of no steps.
    log: ActionLog

    @classmethod
    def after(cls, played: Trajectory, log: ActionLog) -> "Rest":
        record = trajectory.record_of(played)
        for t in range(record.steps):
            log.add(record.fields["actions"].copy_out(slice(t, t + 1)))
        return cls(cuts.following(played), log)

    def to_plain(self) -> Plain:
        record = trajectory.record_of(self.start)
        return {
            "first_step": record.first_step,
            "episode": record.episode_id,
            "observation": plain_fields.to_plain(record.fields["observations"].rows(0, 1)),
            "lead": {name: plain_fields.to_plain(f) for name, f in (record.lead or {}).items()},
            "log": self.log.to_plain(),
        }

    @classmethod
    def resumed(cls, plain: Plain, game: Game, normalizers: Normalizers, store: Store) -> "Rest":
        """Brings the environment back to the cut, or raises."""
        steps, episode = (checks.integer(name, plain[name]) for name in ("first_step", "episode"))
        log = ActionLog.from_plain(plain["log"])
        last = plain_fields.from_plain(plain["observation"])
        stored = observed(store, episode)
        held = [lambda t: last if t == steps else stored(t)]
        seen = log.play(Serial([game.environment]), normalizers, held, np.zeros(1, bool))
        lead = {name: in_classes_of(seen, own) for name, own in plain["lead"].items()}
        observation = in_classes_of(seen, plain["observation"])
        return cls(cuts.starting_at(observation, steps, episode, game.stack, lead), log)
