"""How a step's extras hold the three masks of Trax 1.4.1.

Each is kept as 1 less the mask, because a step without extras reads as zeros. So the usual step,
whose masks are all 1, stores nothing.
"""

from typing import Any

import numpy as np

from rltask.returns import returns_under
from rltask.values import fields
from rltask.values.fields import Array

NAMES = ("masked", "uncontrolled", "undiscounted")  # Of mask, control_mask and discount_mask.


def as_extras(mask: Any, control_mask: Any, discount_mask: Any) -> dict[str, Any] | None:
    given = {"mask": mask, "control_mask": control_mask, "discount_mask": discount_mask}
    rests = [1 - fields.as_scalar(name, value) for name, value in given.items()]
    if not any(rests):
        return None
    kept = (bool(rest) if rest in (0, 1) else rest for rest in rests)
    return dict(zip(NAMES, kept, strict=True))


def discounted_returns(
    rewards: Array, extras: Any, gamma: float, discounts: Array | None = None
) -> Array:
    """Returns the returns of steps that gamma does not discount where their discount mask is 0.

    That is no case of a step's own discount, which can only lower gamma. Shapes: [T] -> [T].
    """
    is_spared = (extras or {}).get("undiscounted", np.zeros(len(rewards))) == 1
    factors = np.where(is_spared, 1, gamma) * (1 if discounts is None else discounts)
    return returns_under(rewards, factors)
