"""Discounted returns and advantages: pure functions on arrays."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rltask.errors import InvalidArgument
from rltask.values import checks, fields


def backward_sums(rewards: Any, factors: Any, last: Any = 0.0) -> list[Any]:
    """Returns G[t] = rewards[t] + factors[t] * G[t + 1], with G[T] = last. Lengths: T -> T + 1."""
    steps = zip(rewards[::-1], factors[::-1], strict=True)
    return [last, *[last := reward + factor * last for reward, factor in steps]][::-1]


def discounted_returns(
    rewards: ArrayLike, gamma: float, step_discounts: ArrayLike | None = None
) -> NDArray[np.float32]:
    """Returns G[t] = rewards[t] + gamma * step_discounts[t] * G[t + 1], with G[T] = 0.

    Shapes: [T] -> [T]. The sums are accumulated in float64 and then rounded to float32.
    """
    gamma = checks.fraction("gamma", gamma)
    values = np.asarray(rewards, np.float64)
    if values.ndim != 1:
        raise checks.refuse("rewards", rewards, f"its shape is {values.shape}; it must be [T].")
    gaps = (
        np.zeros(len(values))
        if step_discounts is None
        else fields.as_gaps("step_discounts", step_discounts, values.shape)
    )
    return returns_under(values, gamma * (1 - gaps))


def returns_under(rewards: NDArray[Any], factors: NDArray[Any]) -> NDArray[np.float32]:
    """Returns `backward_sums` from 0 in float32, unless they overflow it. Shapes: [T] -> [T]."""
    sums = backward_sums(rewards.tolist(), factors.tolist())
    return fields.as_float32("returns", np.array(sums[:-1]))


def td_lambda(
    rewards: Any,
    values: Any,
    last_values: Any,
    *,
    mask: Any,
    terminated: Any,
    gamma: Any,
    lam: Any,
    step_discounts: Any = None,
) -> Any:
    """Returns G[t] = rewards[t] + g[t] * ((1 - lam) * V[t + 1] + lam * G[t + 1]), 0 on padding.

    Here g[t] is gamma, times step_discounts[t] if those are given.

    After a terminated step, V and G are 0. After any other last step of a row, be it truncated,
    cut or merely the last, both are `last_values`. Where a row goes on after a masked position,
    that is an episode's final state, and both are its value. No other padding is read.

    Shapes: rewards, values, mask and step_discounts [B, L]; last_values [B]; terminated [B, L], or
    [B] for each row's last step -> float32[B, L]. That is a JAX array if any argument is one.
    """
    given = (rewards, values, last_values, mask, terminated, gamma, lam, step_discounts)
    for name, value in (("last_values", last_values), ("mask", mask), ("terminated", terminated)):
        if value is None:
            raise checks.refuse(name, value, "it must be an array, as in a batch of slices.")
    jax: Any = sys.modules.get("jax")  # If it is not imported, none of them is its array.
    is_jax = jax is not None and any(isinstance(x, jax.Array) for x in given)
    xp = jax.numpy if is_jax else np
    gamma, lam = (
        x if is_jax and isinstance(x, jax.core.Tracer) else checks.fraction(name, x)
        for name, x in (("gamma", gamma), ("lam", lam))
    )
    dtype = xp.float32 if is_jax else np.float64
    rewards, values, last_values = (xp.asarray(x, dtype) for x in given[:3])
    if not isinstance(terminated, jax.Array if is_jax else ()):
        terminated = fields.as_flags("terminated", terminated)
    is_real, terminated = xp.asarray(mask) > 0, xp.asarray(terminated) > 0
    own = xp.ones_like(rewards) if step_discounts is None else xp.asarray(step_discounts, dtype)
    _check_shapes(
        rewards,
        values=values,
        last_values=last_values,
        mask=is_real,
        terminated=terminated,
        step_discounts=own,
    )
    factors = gamma * xp.where(is_real, own, 0)
    goes_on = xp.concatenate([is_real[:, 1:], xp.zeros_like(is_real[:, :1])], axis=1)
    is_last = xp.cumsum(is_real, axis=1) == xp.sum(is_real, axis=1, keepdims=True)
    if terminated.ndim == 1:
        terminated = terminated[:, None] & is_last
    next_values = xp.where(is_last, last_values[:, None], xp.roll(values, -1, axis=1))

    def backward(later: Any, step: Any) -> Any:
        reward, factor, next_value, is_step, has_next, is_terminal = step
        next_value, later = (
            xp.where(is_terminal | ~is_step, 0, xp.where(has_next, x, next_value))
            for x in (next_value, later)
        )
        now = xp.where(is_step, reward, 0) + factor * ((1 - lam) * next_value + lam * later)
        return now, now

    steps = tuple(x.T for x in (rewards, factors, next_values, is_real, goes_on, terminated))
    if is_jax:
        return jax.lax.scan(backward, xp.zeros_like(last_values), steps, reverse=True)[1].T
    targets, later = np.zeros(rewards.shape, np.float32), last_values
    for t in reversed(range(rewards.shape[1])):
        later, targets[:, t] = backward(later, [x[t] for x in steps])
    return targets


def gae(
    rewards: Any,
    values: Any,
    last_values: Any,
    *,
    mask: Any,
    terminated: Any,
    gamma: Any,
    lam: Any,
    step_discounts: Any = None,
) -> Any:
    """Returns the generalised advantages A[t] = delta[t] + g[t] * lam * A[t + 1], 0 on padding.

    Here delta[t] = rewards[t] + g[t] * V[t + 1] - V[t], so A is `td_lambda` less the values.
    """
    targets = td_lambda(
        rewards,
        values,
        last_values,
        mask=mask,
        terminated=terminated,
        gamma=gamma,
        lam=lam,
        step_discounts=step_discounts,
    )
    xp = np if isinstance(targets, np.ndarray) else sys.modules["jax"].numpy
    return targets - xp.where(xp.asarray(mask) > 0, xp.asarray(values, xp.float32), 0)


def _check_shapes(rewards: Any, **others: Any) -> None:
    if rewards.ndim != 2:
        raise InvalidArgument(
            f"rewards has shape {rewards.shape}, but it must be [B, L].", "rewards"
        )
    allowed = {"last_values": [rewards.shape[:1]], "terminated": [rewards.shape, rewards.shape[:1]]}
    for name, array in others.items():
        if array.shape not in (shapes := allowed.get(name, [rewards.shape])):
            wanted = " or ".join(map(str, shapes))
            problem = f"{name} has shape {array.shape}, but beside these rewards it must be"
            raise InvalidArgument(f"{problem} {wanted}.", name)
