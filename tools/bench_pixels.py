"""Measures `compression` and `directory` on Atari's frames: memory, draws and writes. Linux only.

python tools/bench_pixels.py [games] [envs] [peers] [hidden]    by default these four
python tools/bench_pixels.py large                               8 GB in a directory, and its save

The frames are of random play, recorded once in runs/frames and then repeated. No chunk is long
enough to gain by that.
"""

import ctypes
import functools
import gc
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
import report
import resident
from timing import medians, seconds, shown

import rltask

GAMES = "Pong", "Breakout", "Seaquest", "Qbert", "SpaceInvaders", "MsPacman", "BeamRider", "Enduro"
RUNS = Path(__file__).resolve().parent.parent / "runs"
RECORDED, EPISODE, BATCH, FRAME = 2000, 1000, 32, 84 * 84


def player(game):
    """Returns a function that plays one step, and gives its frame."""
    env = rltask.RLTask(f"ALE/{game}-v5", [], seed=0).env
    env.reset(seed=0)

    def step():
        frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
        return env.reset()[0] if terminated or truncated else frame

    return step


def frames_of(game):
    if game == "Noise":
        return np.random.default_rng(0).integers(256, size=(RECORDED, 84, 84), dtype=np.uint8)
    if not (path := RUNS / f"frames/{game}.npy").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        step = player(game)
        np.save(path, [step() for _ in range(RECORDED)])
    return np.load(path)


def fill(store, frames, steps, n_envs=None):
    """Writes step by step. Each environment is at another place in the recording."""
    writer, n = store.writer(n_envs), n_envs or 1
    frames = np.concatenate([frames, frames[:n]]) if n_envs else frames
    zeros, own = (np.zeros(n, int), slice) if n_envs else (0, lambda at, _: at)
    for t in range(steps // n):
        if t % EPISODE == 0:
            writer.reset(frames[own(at := t % RECORDED, at + n)])
        writer.step(zeros, zeros, frames[own(at := (t + 1) % RECORDED, at + n)])
    return store


def store_of(**options):
    return rltask.ReplayStore(stack=4, seed=0, **options)


def growth(make):
    """Returns by how many bytes the process grows, for as long as it holds what is made."""
    before, made = resident.status("VmRSS"), make()
    gc.collect()
    return resident.status("VmRSS") - before, made


def _resident(game, steps, n_envs=None):
    frames = frames_of(game)

    def make():
        store = fill(store_of(compression="zstd"), frames, steps, n_envs)
        next(store.transitions(BATCH))
        return store

    size, store = growth(make)
    return size, store.nbytes


def games():
    columns = "Smaller by", "µs a draw", "Uncompressed", "Ratio", "µs a write", "Uncompressed"
    report.begin("Frames", *columns)
    for game in (*GAMES, "Noise"):
        frames, stores, writes = frames_of(game), {}, []
        size, raw = resident.fresh(_resident, game, 50_000 if game == "Noise" else 200_000)
        for compression in ("zstd", None):
            store = stores[compression] = store_of(compression=compression)
            writes.append(seconds(lambda s=store, f=frames: fill(s, f, 20_000)) / 20_000 * 1e6)
        calls = {name: store.transitions(BATCH).__next__ for name, store in stores.items()}
        ours, plain = medians(calls, 7, 0.02).values()
        report.row(game, *map(shown, [raw / size, ours, plain, ours / plain, *writes]))
    print(f"\nPlaying a step of Pong takes {seconds(player('Pong'), 500) * 1e6:.0f} µs.")


def envs():
    report.begin("A million steps of", "Environments", "Resident MB", "Smaller by")
    chosen = "Pong", "Qbert", "SpaceInvaders", "Enduro"  # The best, the middle two and the worst.
    for game, n_envs in [*((game, 64) for game in chosen), ("Pong", 1000)]:
        size, raw = resident.fresh(_resident, game, 1_000_000, n_envs)
        report.row(game, f"{n_envs:,}", shown(size / 1e6), shown(raw / size))


def _ours(frames, steps, compression):
    return fill(store_of(compression=compression), frames, steps).transitions(BATCH).__next__


def _cpprb(frames, steps):
    """It keeps each frame once."""
    import cpprb

    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {}, "rew": {}}
    buffer = cpprb.ReplayBuffer(steps, fields, next_of="obs", stack_compress="obs")
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, 0)
    for t in range(steps):
        buffer.add(obs=stacks[t % EPISODE], next_obs=stacks[t % EPISODE + 1], act=0, rew=0)
        if (t + 1) % EPISODE == 0:
            buffer.on_episode_end()
    return lambda: buffer.sample(BATCH)


def _torchrl(frames, steps):
    """An item is a transition's five frames and nothing else, which is its least and its fastest.

    It has zstd in place of zlib, and no sampler, which would count all items at each draw.
    """
    import torch
    import zstandard
    from torchrl.data import CompressedListStorage

    pack, unpack = zstandard.ZstdCompressor(3).compress, zstandard.ZstdDecompressor().decompress
    storage = CompressedListStorage(
        steps,
        compression_fn=lambda item: bytes(memoryview(pack(item.numpy()))),  # Without spare room.
        decompression_fn=lambda data, _: np.frombuffer(unpack(data), np.uint8).reshape(5, 84, 84),
    )
    for t in range(steps):
        storage.set(t, torch.from_numpy(frames[t % (RECORDED - 5) :][:5]))
    rng = np.random.default_rng(0)
    return lambda: np.stack(storage.get(rng.integers(steps, size=BATCH).tolist()))


def _peers():
    sides = {
        "rltask": (lambda frames, n: _ours(frames, n, None), 30_000),
        "rltask, `compression`": (lambda frames, n: _ours(frames, n, "zstd"), 200_000),
        "cpprb, `stack_compress`": (_cpprb, 30_000),
        "TorchRL, `CompressedListStorage`": (_torchrl, 4000),  # Each write takes longer.
    }
    for game in ("Pong", "Enduro"):
        frames, calls, costs = frames_of(game), {}, {}
        for name, (make, steps) in sides.items():
            make(frames, 100)()  # Its imports are not counted, ...
            ctypes.CDLL(None).malloc_trim(0)  # ... and what the others have freed is no gift.
            start = time.perf_counter()
            size, calls[name] = growth(functools.partial(make, frames, steps))
            costs[name] = size / steps, (time.perf_counter() - start) / steps * 1e6
        for name, draw in medians(calls, 7, 0.02).items():
            report.row(game, name, shown(costs[name][0]), shown(draw), shown(costs[name][1]))


def peers():
    report.begin("Frames", "Store", "Bytes a step", "µs a draw", "µs a write")
    resident.fresh(_peers)


def hidden():
    """A loop that waits for each update, as one that sets priorities does."""
    import jax

    report.begin("Frames", "µs an update", "With a compressed draw", "With `prefetch`")

    @jax.jit
    def update(batch):
        return jax.lax.fori_loop(0, 400_000, lambda _, x: jax.numpy.sin(x), batch.discounts[0])

    for game in ("Pong", "Enduro"):
        store = fill(store_of(compression="zstd"), frames_of(game), 20_000)
        batch = jax.device_put(next(stream := store.transitions(BATCH)))
        with rltask.device.prefetch(store.transitions(BATCH)) as batches:
            calls = {
                "alone": lambda batch=batch: update(batch).block_until_ready(),
                "drawn": lambda stream=stream: update(next(stream)).block_until_ready(),
                "ahead": lambda batches=batches: update(next(batches)).block_until_ready(),
            }
            report.row(game, *map(shown, medians(calls, 7, 0.06).values()))


def _large():
    peak, cap = [0], 8_000_000_000 // FRAME

    def watch():
        while True:
            peak[0] = max(peak[0], resident.status("RssAnon"))
            time.sleep(0.01)

    def stage(name, call):
        peak[0], start = 0, time.perf_counter()
        result = call()
        report.row(name, shown(time.perf_counter() - start), shown(peak[0] / 1e6))
        return result

    threading.Thread(target=watch, daemon=True).start()
    RUNS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RUNS) as folder:
        store, path = store_of(max_replay_steps=cap, directory=folder), f"{folder}/task.pkl"
        stage("Write 10 GB, and evict 2", lambda: fill(store, frames_of("Noise"), cap // 4 * 5, 64))
        stage("Draw 10,000 batches", lambda: seconds(store.transitions(BATCH).__next__, 10_000))
        stage("Save", lambda: store.save(path))
        keys, store = next(store.transitions(BATCH)).keys, None
        loaded = stage("Load", lambda: rltask.ReplayStore.load(path, directory=folder))
        assert (loaded.n_steps, loaded.read(keys).mask.all()) == (cap, True)


def large():
    report.begin("8 GB from 64 environments", "Seconds", "Peak anonymous MB")
    resident.fresh(_large)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["games", "envs", "peers", "hidden"]:
        globals()[name]()
