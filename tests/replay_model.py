"""A replay store as a plain list of steps: the naive model of the whole off-policy interface."""

import dataclasses
import math

GAMMA = 0.5
NAMES = "state", "value", "advantage"  # An extra, and two names that only `annotate` brings.


@dataclasses.dataclass
class Step:
    episode: int
    t: int
    piece: tuple  # Changes at each cut.
    epoch: int
    priority: float | None = None  # Until priorities are next used.
    annotations: dict = dataclasses.field(default_factory=dict)
    is_final: bool = False  # Then it is no step, but a position with only an observation.


def after(step):
    return Step(step.episode, step.t + 1, step.piece, step.epoch, is_final=True)


def observation(episode, t):
    return 1000 * episode + t


def action(episode, t):
    return -observation(episode, t)


def is_of_a_vector(episode):
    """Its steps have every field, since one call gives a field to all environments or to none."""
    return episode % 2 == 1


def dist_inputs(episode, t):
    return observation(episode, t) if is_of_a_vector(episode) or (episode + t) % 3 == 0 else None


def extras(episode, t):
    return {"state": observation(episode, t) + 7} if episode % 4 != 2 else None


def discount(episode, t):
    """Only some episodes have any, so that the column appears in mid-run."""
    return [1, 0.5, -1, 0][t % 4] if episode % 3 == 2 else None


def weights(episode, t, n):
    """Returns the products of the first 0, 1, ... n steps' gammas from step t on."""
    own = [discount(episode, t + j) for j in range(n)]
    return [math.prod(GAMMA * (1 if d is None else d) for d in own[:j]) for j in range(n + 1)]


def summed(episode, t, n):
    return sum(w * reward(episode, t + j) for j, w in enumerate(weights(episode, t, n)[:n]))


def reward(episode, t):
    return (episode + t) % 4


@dataclasses.dataclass
class Model:
    n_replay_epochs: int | None
    max_steps: int | None
    kept_frames: int
    steps: list = dataclasses.field(default_factory=list)  # In order of arrival.
    endings: dict = dataclasses.field(default_factory=dict)  # By piece: an ending, "live" or "cut".
    floors: dict = dataclasses.field(default_factory=dict)  # By episode: (from which t, floor).
    has_had_extras: bool = False

    def catch_up(self):
        highest = max((step.priority or 0 for step in self.steps), default=0)
        for step in self.steps:
            step.priority = (highest or 1) if step.priority is None else step.priority

    def has_passed(self, epoch):
        keep, newest = self.n_replay_epochs, max(self.epochs, default=0)
        return bool(keep) and epoch <= newest - keep and epoch not in self.epochs

    def append(self, episode, t, epoch, ending):
        before = next((s for s in self.steps if (s.episode, s.t) == (episode, t - 1)), None)
        piece = before.piece if before and before.epoch == epoch else (episode, t)
        if before:
            self.endings[before.piece] = "cut"
        self.endings[piece] = ending
        self.steps.append(Step(episode, t, piece, epoch))
        self.has_had_extras |= extras(episode, t) is not None

    def by_observation(self):
        return {observation(step.episode, step.t): step for step in self.steps}

    def extra(self, name, episode, t):
        """Returns a step's last annotation of that name, or else its extra, or else 0."""
        [step] = (s for s in self.steps if (s.episode, s.t) == (episode, t))
        return ((extras(episode, t) or {}) | step.annotations).get(name, 0)

    def ready(self, length, is_closed=False):
        """Returns the steps of each slice that a queue may give, in the order of their last."""
        slices = [
            steps[i : i + length]
            for steps in self.pieces()
            for i in range(0, len(steps), length)
            if i + length <= len(steps) or is_closed or self.endings[steps[0].piece] != "live"
        ]
        return sorted(slices, key=lambda steps: self.steps.index(steps[-1]))

    def deliver(self, slices):
        """The store keeps the frames that later steps need, so no floor rises."""
        self.steps = [step for step in self.steps if not any(step in own for own in slices)]

    def prune(self, epoch):
        if self.n_replay_epochs:
            self.drop(lambda e: e <= epoch - self.n_replay_epochs)
        while self.max_steps and len(self.steps) > self.max_steps:
            gone = self.steps.pop(0)
            self.floors.setdefault(gone.episode, []).append((gone.t + 1, gone.t + 1, True))

    def drop(self, is_dropped):
        for gone in self.steps:
            if is_dropped(gone.epoch):
                floor = (gone.t + 1, gone.t + 1 - self.kept_frames, False)
                self.floors.setdefault(gone.episode, []).append(floor)
        self.steps = [step for step in self.steps if not is_dropped(step.epoch)]

    def truncate(self, episode=None):
        for piece, ending in self.endings.items():
            if ending == "live" and episode in (None, piece[0]):
                self.endings[piece] = "truncated"

    @property
    def epochs(self):
        return sorted({step.epoch for step in self.steps})

    def pieces(self):
        """Returns each piece's steps, in the order in which the pieces began."""
        held = {piece: [s for s in self.steps if s.piece == piece] for piece in self.endings}
        return [steps for steps in held.values() if steps]

    def has_frames(self, step, k):
        """Says whether the k - 1 frames before a step are held, or None if either answer is right.

        An eviction before a removed epoch need not take away the frames kept from that epoch.
        """
        floors = [f for f in self.floors.get(step.episode, []) if f[0] <= step.t]
        lacking = [f for f in floors if f[1] > max(step.t - (k - 1), 0)]
        dropped = [f[0] for f in floors if not f[2]]
        if lacking and all(f[2] and any(t > f[0] for t in dropped) for f in lacking):
            return None
        return not lacking

    def usable(self, k, epochs, newest):
        """Returns for each piece the steps at which an item may start, or None if that is moot."""
        ids = {e if e >= 0 else max(self.epochs, default=0) + 1 + e for e in epochs or ()}
        recent = self.steps[-newest:] if newest else self.steps
        if any(self.has_frames(step, k) is None for step in self.steps):
            return None
        return [
            [s for s in steps if self.has_frames(s, k) and s in recent]
            for steps in self.pieces()
            if epochs is None or steps[0].epoch in ids
        ]

    def positions(self, k, has_final_states):
        """Returns each piece's steps and final state that have their frames, or None if moot."""
        pieces = [steps + [after(steps[-1])] * has_final_states for steps in self.pieces()]
        if any(self.has_frames(step, k) is None for steps in pieces for step in steps):
            return None
        return list(filter(None, ([s for s in own if self.has_frames(s, k)] for own in pieces)))

    def following(self, step):
        return [s for s in self.steps if s.piece == step.piece and s.t >= step.t]


def frames(value, episode, t, k, fill):
    return [
        value(episode, max(u, 0)) * (u >= 0 or fill == "first") for u in range(t - k + 1, t + 1)
    ]


def transition(model, step, n, k, fill):
    """Returns the members of the step's transition, in a stack of observations and actions."""
    later, episode, t = model.following(step), step.episode, step.t
    steps, has_next = min(n, len(later)), len(later) > n
    terminated = not has_next and model.endings[step.piece] == "terminated"
    return {
        "observations": frames(observation, episode, t, k, fill),
        "actions": frames(action, episode, t, k, fill),
        "rewards": summed(episode, t, steps),
        "steps": steps,
        "next_observations": frames(observation, episode, t + steps, k, fill),
        "terminated": terminated,
        "discounts": 0 if terminated else weights(episode, t, steps)[-1],
        "step_numbers": t,
        "next_actions": frames(action, episode, t + steps, k, fill) if has_next else [0] * k,
        "next_mask": has_next,
        "mask": 1,
        "has_dist_inputs": dist_inputs(episode, t) is not None,
        **{f"extras/{name}": model.extra(name, episode, t) for name in NAMES},
        **{
            f"next_extras/{name}": model.extra(name, episode, t + steps) if has_next else 0
            for name in NAMES
        },
    }


def windows(steps, is_open, length, starts, stride, min_length):
    """Returns the steps of each slice of a trajectory, as the rule defines them."""
    first, last = steps[0].t, steps[-1].t
    begins = [t for t in range(first, last + 1) if t % stride == 0 or t == first]
    if starts == "fair" and min_length < length:
        begins = [t for t in range(first - length + 1, last + 1) if t % stride == 0]
    reaching = [t for t in begins if t + length > last]
    begins = [t for t in begins if starts != "inside" or t not in reaching[1:]]
    begins = [t for t in begins if not is_open or t + length - 1 <= last]
    found = [[step for step in steps if t <= step.t < t + length] for t in begins]
    return [own for own in found if len(own) >= min_length]


def row_of(model, steps, k, fill):
    """Returns the [L] members of a row. Its columns are steps, final states, or None as padding."""

    def each(value, zero=0, has_final=False):
        return [value(s.episode, s.t) if s and s.is_final <= has_final else zero for s in steps]

    held = {(s.episode, s.t): s for s in steps if s and not s.is_final}
    left = {at: len(model.following(step)) for at, step in held.items()}
    endings = {at: left[at] == 1 and model.endings[step.piece] for at, step in held.items()}
    stored = {at: (extras(*at) or {}) | step.annotations for at, step in held.items()}
    return {
        "observations": each(lambda *at: frames(observation, *at, k, fill), [0] * k, True),
        "actions": each(lambda *at: frames(action, *at, k, fill), [0] * k),
        "dist_inputs": each(lambda *at: dist_inputs(*at) or 0),
        "rewards": each(reward),
        "returns": each(lambda *at: summed(*at, left[at])),
        "step_numbers": each(lambda _, t: t, has_final=True),
        "step_discounts": each(lambda *at: 1 if discount(*at) is None else discount(*at)),
        "mask": each(lambda *_: 1),
        "has_dist_inputs": each(lambda *at: dist_inputs(*at) is not None),
        "has_extras": each(lambda *at: extras(*at) is not None),
        "terminated": each(lambda *at: endings[at] == "terminated"),
        "truncated": each(lambda *at: endings[at] == "truncated"),
        **{f"extras/{n}": each(lambda *at, n=n: stored[at].get(n, 0)) for n in NAMES},
    }


def slice_of(model, step, length, k, fill):
    return sequence(model, model.following(step)[:length], length, k, fill)


def sequence(model, steps, length, k, fill, burn_in=0, once=()):
    """Returns the members of the slice of these steps."""
    earlier = [s for s in model.steps if s.piece == steps[0].piece and s.t < steps[0].t]
    before = [s for s in earlier if s.t >= steps[0].t - burn_in and model.has_frames(s, k)]
    padding = burn_in - len(before)
    row = row_of(model, [None] * padding + before + steps + [None] * (length - len(steps)), k, fill)
    last = frames(observation, steps[0].episode, steps[-1].t + 1, k, fill)
    firsts = {path: own[padding] for path, own in row.items() if path.partition("/")[0] in once}
    return row | firsts | {"last_observations": last}


def position(model, step, offset, is_edge):
    """Returns what `read` gives at an offset from a step, with no stack."""
    times, episode = [s.t for s in model.steps if s.piece == step.piece], step.episode
    t, final = step.t + offset, times[-1] + 1
    is_present, own = t in [*times, final], min(max(t, times[0]), times[-1])
    ending = model.endings[step.piece] if t == times[-1] else None
    return {
        "observations": observation(episode, min(max(t, times[0]), final))
        * (is_present or is_edge),
        "actions": action(episode, own) * (t in times or is_edge),
        "returns": summed(episode, own, final - own) * (t in times or is_edge),
        "mask": t in times,
        "present": is_present,
        "terminated": ending == "terminated",
        "truncated": ending == "truncated",
        "step_numbers": t * is_present,
        "steps_left": (final - t) * is_present,
        **{
            f"extras/{name}": model.extra(name, episode, own) * (t in times or is_edge)
            for name in NAMES
        },
    }
