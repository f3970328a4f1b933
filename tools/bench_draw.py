"""Times W1 and W4 on rltask, Flashbax and a plain copy, interleaved in one run."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import flashbax
import jax
import numpy as np
from workloads import W1, W4, Workload, empty_task, episodes, fill

from rltask.returns import discounted_returns
from rltask.store import kernel

ROUNDS, CALLS = 25, 100
Draw = Callable[[], Any]


def steps_of(workload: Workload) -> list[dict[str, np.ndarray]]:
    return [
        {
            **arrays,
            "observations": arrays["observations"][:-1],
            "returns": discounted_returns(arrays["rewards"], 0.99),
        }
        for arrays in episodes(workload)
    ]


def flashbax_draw(workload: Workload) -> Draw:
    """One jit with the key split inside. Its slices ignore episode ends, and have no mask."""
    data = steps_of(workload)
    if workload.slice_length:
        rows = {name: np.concatenate([e[name] for e in data])[None] for name in data[0]}
        buffer = flashbax.make_trajectory_buffer(
            add_batch_size=1,
            sample_batch_size=workload.batch_size,
            sample_sequence_length=workload.slice_length,
            period=1,
            min_length_time_axis=workload.slice_length,
            max_length_time_axis=rows["rewards"].shape[1],
        )
        example = {name: array[0, 0] for name, array in rows.items()}
    else:  # It gets the episodes already padded, with their masks.
        data = [{**e, "mask": np.ones_like(e["rewards"])} for e in data]
        rows = {name: np.stack([padded(e[name], 512) for e in data]) for name in data[0]}
        buffer = flashbax.make_item_buffer(
            len(data), 1, workload.batch_size, add_sequences=False, add_batches=True
        )
        example = {name: array[0] for name, array in rows.items()}
    state = jax.jit(buffer.add, donate_argnums=0)(buffer.init(example), rows)

    @jax.jit
    def sample(state: Any, key: jax.Array) -> Any:
        key, subkey = jax.random.split(key)
        return key, buffer.sample(state, subkey).experience

    key = jax.random.PRNGKey(0)

    def draw() -> Any:
        nonlocal key
        key, batch = sample(state, key)
        batch["rewards"].block_until_ready()  # One computation makes all of its outputs.
        return batch

    return draw


def padded(array: np.ndarray, width: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((width - len(array), *array.shape[1:]), array.dtype)])


def copy_draw(size: int, pool: int) -> Draw:
    """Copies a batch's bytes in one piece, from the next place in a pool of this size."""
    source, target = np.ones(pool, np.uint8), np.empty(size, np.uint8)
    pieces = itertools.cycle([source[at : at + size] for at in range(0, pool - size + 1, size)])
    return lambda: np.copyto(target, next(pieces))


def check(batch: Any, workload: Workload, within_episodes: bool) -> None:
    fields = batch if isinstance(batch, dict) else batch._asdict()
    observations, rewards = np.asarray(fields["observations"]), np.asarray(fields["rewards"])
    assert rewards.shape == (workload.batch_size, workload.slice_length or 512), rewards.shape
    assert rewards.any()
    assert (observations[..., 1] == rewards).all()
    if within_episodes:
        real = np.asarray(fields["mask"]) == 1
        assert (observations[..., 0] == observations[:, :1, 0] * real).all()
        assert (np.diff(rewards)[real[:, 1:]] == 1).all()


def contenders(workload: Workload) -> dict[str, Draw]:
    task = empty_task()
    raw = fill(task, workload)
    batches = task.trajectory_batch_stream(
        workload.batch_size, max_slice_length=workload.slice_length, pad_to="power_of_two"
    )
    draws = {"rltask trajectory_batch_stream": batches.__next__}
    if workload.slice_length:
        slices = task.store.slices(workload.batch_size, workload.slice_length)
        draws["rltask store.slices"] = slices.__next__
    for draw in draws.values():
        check(draw(), workload, within_episodes=True)
    draws["Flashbax"] = flashbax_draw(workload)
    check(draws["Flashbax"](), workload, within_episodes=not workload.slice_length)
    size = sum(array.nbytes for array in next(batches) if array is not None)
    return draws | {"copy, hot": copy_draw(size, size), "copy, cold": copy_draw(size, raw)}


def measure(draws: dict[str, Draw]) -> dict[str, list[float]]:
    """Returns the microseconds per call in each round."""
    times: dict[str, list[float]] = {name: [] for name in draws}
    for _ in range(ROUNDS):
        for name, draw in draws.items():
            draw()
            start = time.perf_counter()
            for _ in range(CALLS):
                draw()
            times[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return times


def main() -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    print(f"Draws on the {kernel.name()} gather, {ROUNDS} rounds of {CALLS} calls\n")
    print("| Workload | Contender | Median µs | Quartiles | Speed over Flashbax's |")
    print("|---|---|---|---|---|")
    for workload in (W1, W4):
        times = measure(contenders(workload))
        peer = np.median(times["Flashbax"])
        for name, rounds in times.items():
            low, median, high = np.percentile(rounds, [25, 50, 75])
            figures = f"{median:.0f} | {low:.0f} to {high:.0f} | {peer / median:.2f}"
            print(f"| {workload.name} | {name} | {figures} |")


if __name__ == "__main__":
    main()
