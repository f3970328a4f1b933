"""Times the data set functions on a million steps, in long episodes and in short ones."""

import numpy as np
import report
import timing

from rltask import datasets

STEPS, LENGTHS = 1_000_000, (1000, 10)


def seconds(length: int) -> dict[str, float]:
    generator = np.random.default_rng(0)
    columns = {
        "episode": np.arange(STEPS) // length,
        "state": generator.random((STEPS, 17), np.float32),
        "action": generator.random((STEPS, 6), np.float32),
        "reward": generator.random(STEPS, np.float32),
    }
    names = {"episodes": "episode", "observations": "state", "actions": "action"}

    def read():
        return datasets.from_steps(columns, **names, rewards="reward", terminated=True)

    store, ones = read(), np.ones(length, np.float32)
    calls = {
        "`from_steps`": read,
        "`select`, keeping about half": lambda: datasets.select(
            store, lambda t: t.total_return > length / 2
        ),
        "`split`": lambda: datasets.split(store, 0.1, seed=0),
        "`relabel`, of gamma": lambda: datasets.relabel(store, gamma=0.9),
        "`relabel`, of rewards": lambda: datasets.relabel(store, rewards=lambda _: ones),
        "`statistics`": lambda: datasets.statistics(store),
    }
    return {name: timing.seconds(call) for name, call in calls.items()}


if __name__ == "__main__":
    times = [seconds(length) for length in LENGTHS]
    print(report.head("Seconds for a million steps", *(f"In episodes of {n:,}" for n in LENGTHS)))
    for name in times[0]:
        print(report.line([name, *(timing.shown(own[name]) for own in times)]))
