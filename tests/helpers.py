"""Environments and trajectories whose values spell out where they came from."""

import ast
import itertools
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import pytest

import rltask
from rltask.samplers import Passes

# Arguments that make `rltask train` stop after one tiny epoch.
QUICK = ["--gin=train.n_epochs=1", "--gin=AWR.steps_per_epoch=10", "--gin=AWR.updates_per_epoch=1"]
QUICK += [f"--gin=DQN.{b}" for b in ("steps_per_epoch=10", "learning_starts=0", "batch_size=2")]
QUICK += ["--gin=PPO.rollouts_per_epoch=1", "--gin=PPO.rollout_length=4"]
QUICK += ["--gin=SAC.steps_per_epoch=8", "--gin=SAC.hidden_sizes=[]"]


class Counter(gymnasium.Env):
    """Observes its step count, in one array that it reuses. Terminates after `length` steps."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))

    def __init__(self, length=3):
        self.action_space = gymnasium.spaces.Discrete(2)
        self.length, self.closed, self.actions = length, False, []
        self.state = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = 0
        return self.state, {}

    def step(self, action):
        self.actions.append(action)
        self.state += 1
        return self.state, 1.0, bool(self.state[0] == self.length), False, {}

    def close(self):
        self.closed = True


def zero_policy(trajectory):
    return 0, None


def episode(number, steps, **options):
    """Observation and action t are 100 * number + t, and every reward is 1."""
    values = 100 * number + np.arange(steps + 1)
    observations = values.astype(np.float32)
    return rltask.Trajectory.from_arrays(observations, values[:-1], np.ones(steps), **options)


def task_of(initial, **options):
    return rltask.RLTask(Counter(), initial, **{"seed": 0, "n_replay_epochs": None} | options)


def numbers(trajectories):
    return [int(trajectory[0].observation) // 100 for trajectory in trajectories]


def assert_same(first, second):
    """Asserts that two nests have the same structure, dtypes, shapes and values."""
    (ours, structure), (theirs, other) = map(jax.tree_util.tree_flatten, (first, second))
    assert structure == other
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def contents(store):
    """Returns all that a store holds, for `assert_same`."""
    return {
        epoch: [(t.to_np(), t.terminated, t.truncated) for t in store.trajectories([epoch])]
        for epoch in store.epochs
    }


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def write(store, observations, ending=None, rewards=None, writer=None, **options):
    """Writes an episode step by step, and returns the writer. Each action is its observation."""
    writer = writer or store.writer()
    writer.reset(observations[0])
    for t, (before, after) in enumerate(itertools.pairwise(observations)):
        flags = {ending: True} if ending and t == len(observations) - 2 else {}
        writer.step(before, rewards[t] if rewards else 1, after, **flags, **options)
    return writer


def everything(store, **options):
    """Returns every transition that can be read, oldest first, as one batch without padding."""
    [batch] = store.transitions(store.n_steps, sampler=Passes(shuffle=False), **options)
    return jax.tree_util.tree_map(lambda leaf: leaf[: int(batch.mask.sum())], batch)


def distinct(array):
    return np.unique(array, axis=0).tolist()


def each_gather(make):
    made = []
    for native in "10":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RLTASK_NATIVE", native)
            made.append(make(native))
    return made


def numbered(policy):
    """Makes a batched policy record each environment's number, for `by_environment`."""
    return lambda o, context: (*policy(o, context), {"env": np.arange(len(context.first))})


def by_environment(store):
    held = [(t.extras["env"][0], t) for t in store.trajectories()]
    return [[t for env, t in held if env == i] for i in sorted(dict(held))]


def names_in(folder):
    """Returns those of a folder's files, less the locks."""
    return {file.name for file in folder.iterdir() if file.is_file() and file.suffix != ".lock"}


def flipping_each_byte(path):
    """Yields once for each byte of a file, while one bit of that byte is flipped."""
    data = path.read_bytes()
    assert data
    with open(path, "r+b", buffering=0) as file:
        for at in range(len(data)):
            file.seek(at)
            file.write(bytes([data[at] ^ 1 << at % 8]))
            yield
            file.seek(at)
            file.write(data[at : at + 1])


def at_every_bytecode(action, call, modules="rltask."):
    """Runs an action, and makes a call before each bytecode of some modules, as a handler could."""

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(modules):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            call()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)


_CAPPED = """
import resource, sys, time
import numpy as np
import rltask
exec(sys.argv[1])
pages = open("/proc/self/statm").read().split()[:2]
size, resident = (int(n) * resource.getpagesize() for n in pages)
resource.setrlimit(resource.RLIMIT_AS, (size + 600 * 10**6 - resident,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 4,) * 2)
for statement in sys.argv[2:]:
    try:
        exec(statement)
    except rltask.Error as error:
        print(ascii(str(error)))
    else:
        sys.exit(f"Not refused: {statement}")
"""


def refusals_under_caps(*statements, setup="", **options):
    """Returns the message of the rltask.Error that each statement raises.

    They run in one new process, after `setup`, with 600 MB and 3 to 4 seconds of CPU for them all.
    """
    lines = run_python(_CAPPED, setup, *statements, **options).splitlines()
    messages = list(map(ast.literal_eval, lines))
    assert all(len(message) < 1000 for message in messages), messages
    return messages
