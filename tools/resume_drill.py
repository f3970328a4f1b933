"""Kills `rltask train` at random moments, and compares its metrics.csv with an unbroken run's.

The networks are tiny and the epochs short, so that nearly every save has open episodes. It needs
the extra `atari`, MuJoCo and gymnasium-robotics.
"""

import argparse
import csv
import importlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from rltask import checkpoint, cli
from rltask.checkpoint.format import metadata

EPOCHS = 12
BINDINGS = {
    "AWR": "steps_per_epoch=60 updates_per_epoch=4 slice_length=16",
    "PPO": "rollout_length=24 rollouts_per_epoch=1 batch_size=24 passes=2",
    "DQN": "steps_per_epoch=6 learning_starts=12 batch_size=4 steps_per_update=2 "
    "exploration_steps=50 prioritized=True",
    "SAC": "steps_per_epoch=56 learning_starts=80 batch_size=8",
}
PONG = "RLTask.num_stacked_frames=4 RLTask.initial_trajectories=[]"
# A learner, an environment, how many of it, and further bindings.
CASES = {
    "AWR, cut episodes": ("AWR", "Pendulum-v1", 1, "RLTask.max_steps=30 RLTask.time_limit=200"),
    "PPO, CartPole": ("PPO", "CartPole-v1", 8, ""),
    "PPO, Hopper": ("PPO", "Hopper-v5", 8, ""),
    "PPO, Pong": ("PPO", "ALE/Pong-v5", 8, "RLTask.initial_trajectories=[] RLTask.max_steps=100"),
    "DQN, Pong": (
        "DQN",
        "ALE/Pong-v5",
        1,
        f"{PONG} DQN.conv_layers=[(2,8,8)] DQN.steps_per_epoch=50 RLTask.max_replay_steps=150",
    ),
    "DQN, recurrent": (
        "DQN",
        "CartPole-v1",
        1,
        "DQN.gru_size=4 DQN.sequence_length=4 DQN.burn_in=2 RLTask.max_replay_steps=99",
    ),
    "DQN, hindsight": ("DQN", "rltask.envs.bits:BitFlipping-v0", 1, "DQN.hindsight=True"),
    "SAC, Pendulum": ("SAC", "Pendulum-v1", 8, "RLTask.max_replay_steps=400 RLTask.max_steps=30"),
    "SAC, HalfCheetah": ("SAC", "HalfCheetah-v5", 1, "RLTask.max_replay_steps=400"),
    "SAC, hindsight": (
        "SAC",
        "gymnasium_robotics:PointMaze_UMaze-v3",
        1,
        "SAC.hindsight=True SAC.n_step=3 RLTask.max_replay_steps=400",
    ),
    "SAC, demonstrations": (
        "SAC",
        "MountainCarContinuous-v0",
        8,
        "SAC.demonstrations=@rocking_car() SAC.prioritized=True RLTask.max_replay_steps=400",
    ),
}


def config_of(learner: str, env: str, n_envs: int, more: str) -> str:
    own = [f"{learner}.{binding}" for binding in f"hidden_sizes=[8] {BINDINGS[learner]}".split()]
    task = [f"RLTask.env={env!r}", f"RLTask.n_envs={n_envs}", "RLTask.seed=0"]
    imports = ["import rltask.learners.scripted"] * ("rocking_car" in more)
    return "\n".join([*imports, *own, *task, f"train.n_epochs={EPOCHS}", *more.split()])


def rows_in(folder: Path) -> list[dict[str, str]]:
    file = folder / "metrics.csv"
    rows = csv.DictReader(file.read_text().splitlines() if file.exists() else [])
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def command(config: Path, folder: Path, said: int) -> None:
    for stream in (1, 2):
        os.dup2(said, stream)
    sys.exit(cli.main(["train", str(config), "--output-dir", str(folder)]))


def train(config: Path, folder: Path, kill_after: tuple[int, float] | None = None) -> None:
    """Runs the command to its end, or kills it at some share of an epoch after the one given."""
    with tempfile.TemporaryFile("w+") as said:
        given = config, folder, said.fileno()
        (process := multiprocessing.get_context("fork").Process(target=command, args=given)).start()
        if kill_after:
            times = []
            for epoch in (kill_after[0] - 1, kill_after[0]):
                while len(rows_in(folder)) < epoch and process.is_alive():
                    time.sleep(0.005)
                times.append(time.monotonic())
            time.sleep(kill_after[1] * (times[1] - times[0]))
            process.kill()
        process.join()
        said.seek(0)
        if "truncated" in (text := said.read()) or process.exitcode not in (0, -signal.SIGKILL):
            sys.exit(text)


def drill(name: str, folder: Path, kills: int, choice: random.Random) -> str:
    (config := folder / "drill.gin").write_text(config_of(*CASES[name]))
    unbroken, broken, after, n_open = folder / "unbroken", folder / "broken", [], 0
    train(config, unbroken)
    for turn in range(kills):
        done = len(rows_in(broken))
        epochs = choice.randint(2, max((EPOCHS - 2 - done) // (kills - turn), 2))
        train(config, broken, (done + epochs, choice.random()))
        saved = checkpoint.load(broken / "task.pkl")
        after.append(len(saved.metadata["run"]["metrics"]))
        episodes = metadata.decode(saved.saved_task["episodes"])
        n_open += bool(episodes and episodes["are_open"] and after[-1] < EPOCHS)
    train(config, broken)
    if len(rows := rows_in(broken)) != EPOCHS or rows != rows_in(unbroken):
        sys.exit(f"{name}: resumed after the epochs {after}, it differs from an unbroken run.")
    _, env, n_envs, _ = CASES[name]
    return f"| {name} | {env} | {n_envs} | {kills} | {n_open} | the same |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="words in the names of those to run; default: all")
    parser.add_argument("--kills", type=int, default=2, help="of each run")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Run | Environment | `n_envs` | Kills | In mid-episode | `metrics.csv` |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{root}/compiled"
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        for module in ("rltask.learners", "gymnasium", "matplotlib.figure"):
            importlib.import_module(module)  # Each run is forked, and finds them imported.
        for at, name in enumerate(CASES):
            if not arguments.cases or any(words in name for words in arguments.cases):
                (folder := Path(root) / str(at)).mkdir()
                choice = random.Random(f"{arguments.seed} {name}")
                print(drill(name, folder, arguments.kills, choice), flush=True)
