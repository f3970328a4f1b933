"""Timing several things in turn, so that the machine's moods fall on all of them alike."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

Key = TypeVar("Key")


def seconds(call: Callable[[], Any], n: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(n):
        call()
    return (time.perf_counter() - start) / n


def interleaved(
    calls: Mapping[Key, Callable[[], Any]], rounds: int = 21, turn: float = 0.04
) -> dict[Key, np.ndarray]:
    """Returns each call's mean microseconds in each round, where it has about `turn` seconds.

    A turn is long enough to include the rare, slow calls that allocate or tidy up. A third as many
    calls go before it untimed, to take the caches back from the others.
    """
    counts = {}
    for key, call in calls.items():
        call()
        trial = max(int(turn / 4 / seconds(call)), 1)
        counts[key] = max(int(turn / seconds(call, trial)), 1)
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            seconds(call, counts[key] // 3 + 1)
            times[key].append(seconds(call, counts[key]) * 1e6)
    return {key: np.array(own) for key, own in times.items()}


def medians(calls: Mapping[Key, Callable[[], Any]], rounds: int, turn: float) -> dict[Key, float]:
    return {key: float(np.median(own)) for key, own in interleaved(calls, rounds, turn).items()}


def shown(number: float | None) -> str:
    """Returns two or three significant digits, or nothing for None."""
    if number is None:
        return ""
    return f"{number:,.{0 if number >= 20 else 1 if number >= 2 else 2}f}"


def with_spread(times: np.ndarray) -> str:
    """Returns the median, and half of the distance between the quartiles as a share of it."""
    low, median, high = np.percentile(times, [25, 50, 75])
    return f"{shown(median)} ±{(high - low) / 2 / median:.0%}"
