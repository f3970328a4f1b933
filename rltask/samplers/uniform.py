"""The uniform sampler."""

import dataclasses

from rltask import checks


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Draws with replacement: every slice is equally likely, or with `by="trajectory"`, every
    trajectory is, and then each of its slices."""

    by: str = "item"

    def __post_init__(self) -> None:
        checks.choice("by", self.by, ("item", "trajectory"))
