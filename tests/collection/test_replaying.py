"""A task that resumes its episodes collects what an unbroken one does, or says why it cannot."""

import collections
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode

from rltask import ReplayStore, RLTask
from rltask.collection import replaying
from tests.helpers import Counter, assert_same, at_every_bytecode, contents, zero_policy

Seen = collections.namedtuple("Seen", ["x", "say"])


class Wordy(gymnasium.Env):
    """Has nested actions and observations, with text, and draws a random number at every step."""

    def __init__(self):
        self.action_space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.random()
        return Seen(self.x, "go"), {}

    def step(self, action):
        self.x += self.np_random.random() + action["b"][0] * action["a"]
        return Seen(self.x, f"é{action['a']}"), 1.0, self.x > 6, False, {}


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=14)


def normalized():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(cartpole()))


def vector(mode="NEXT_STEP", make=cartpole, kind=gymnasium.vector.SyncVectorEnv):
    return lambda: kind([make] * 3, autoreset_mode=AutoresetMode[mode])


def around():
    inner = wrappers.vector.NormalizeObservation(
        wrappers.vector.RecordEpisodeStatistics(vector()())
    )
    return wrappers.vector.NormalizeReward(wrappers.vector.FlattenObservation(inner))


def collect(task, n, log):
    """Takes random actions, and notes all that the policy and the caller are told."""

    def policy(observations, context):
        log.append(repr((observations, context)))
        actions = [task.action_space.sample() for _ in context.first]
        if isinstance(actions[0], dict):
            return {key: np.array([a[key] for a in actions]) for key in actions[0]}, None
        return np.array(actions), None

    epoch = task.n_interactions() // (8 * task.n_envs)
    log.append(task.collect_steps(policy, n * task.n_envs, epoch))


def cut(task, n, log):
    def policy(trajectory):
        log.append(repr(trajectory.last_observation))
        return task.action_space.sample(), None

    log += task.collect_trajectories(policy, 1, task.n_trajectories()), task._player.return_so_far


CASES = {
    "one": (collect, cartpole, {"max_replay_steps": 3}),
    "stacks": (collect, "Pendulum-v1", {"n_envs": 2, "num_stacked_frames": 3, "max_steps": 9}),
    "cuts": (collect, cartpole, {"max_steps": 4, "time_limit": 11, "n_replay_epochs": 9}),
    "rounded": (collect, cartpole, {"dtypes": {"observations": "float16"}}),
    "nested": (collect, Wordy, {"n_envs": 2, "num_stacked_frames": 2}),
    "normalized": (collect, normalized, {"n_envs": 2, "num_stacked_frames": 2}),
    "next step": (collect, vector(), {}),
    "stopped": (collect, vector(make=normalized), {"max_steps": 12, "num_stacked_frames": 2}),
    "same step": (collect, vector("SAME_STEP"), {"max_steps": 12}),
    "disabled": (collect, vector("DISABLED"), {}),
    "around": (collect, around, {}),
    "trajectories": (cut, normalized, {"max_steps": 3, "time_limit": 8, "num_stacked_frames": 3}),
    "nested trajectories": (cut, Wordy, {"max_steps": 2, "time_limit": 9}),
    "async": (collect, vector(kind=gymnasium.vector.AsyncVectorEnv), {}),
}


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("case", CASES)
def test_a_task_that_is_loaded_again_and_again_goes_on_as_an_unbroken_one(case, tmp_path, caplog):
    play, env, options = CASES[case]
    make = functools.partial(RLTask, env, [], **options)
    unbroken, broken, other, ours, theirs = make(seed=1), make(seed=1), make(), [], []
    for n in (1, 8, 3, 1, 1, 1, 14, 5)[:: 2 if case == "async" else 1]:
        play(unbroken, n, theirs)
        play(broken, n, ours)
        broken.save_to_file(tmp_path / "task.pkl")
        other.init_from_file(tmp_path / "task.pkl", resume_episodes=True)
        broken, other = other, broken
    play(unbroken, 2, theirs)
    play(broken, 2, ours)
    assert (caplog.text, ours) == ("", theirs)
    batches = [next(t.store.transitions(9, n_step=2)) for t in (broken, unbroken)]
    assert_same(*batches)
    assert repr(contents(broken.store)) == repr(contents(unbroken.store))
    for task in (unbroken, broken, other):
        task.close()


class Cued(Counter):
    """Only its first observation is random, and it cannot be seeded."""

    def reset(self, **_):
        return super().reset()[0] + np.random.default_rng().random(1, np.float32), {}


class Brittle(Counter):
    def step(self, action):
        raise OSError("unplugged")


NATIVE = functools.partial(gymnasium.make_vec, "CartPole-v1", 2, "vector_entry_point")


@pytest.mark.parametrize(
    ("first", "then", "options", "why"),
    [
        (Cued, Cued, {}, "environment 0 went another way at step 0"),
        (Counter, lambda: Counter(2), {}, "another way at step 2"),
        (Counter, Brittle, {}, "raised OSError('unplugged')"),
        (Counter(), Counter, {}, "env is an object"),
        (Counter, Counter(), {}, "env is an object"),
        (NATIVE, NATIVE, {}, "cannot start one of them again"),
        (Counter, Counter, {"n_envs": 2}, "another vector, of 1"),
        (Counter, Counter, {"num_stacked_frames": 2}, "frame stack"),
        (Counter, Counter, {"time_limit": 1}, "time limit"),
    ],
)
def test_what_cannot_be_played_again_is_truncated(first, then, options, why, tmp_path, caplog):
    collect(task := RLTask(first, []), 2, [])
    task.save_to_file(path := tmp_path / "task.pkl")
    (task := RLTask(then, [], **options)).init_from_file(path, resume_episodes=True)
    [said] = caplog.messages
    assert "are truncated" in said
    assert why in said
    assert_same(contents(task.store), contents(ReplayStore.load(path)))
    assert task.store.trajectories()[0].truncated
    if then is not Brittle:
        collect(task, 1, [])
        assert task.store.trajectories()[-1].first_step == 0


def test_nothing_is_said_if_no_episode_was_open(tmp_path, caplog):
    for env in (Counter, Counter()):
        collect(task := RLTask(env, []), 3, [])
        task.save_to_file(tmp_path / "task.pkl", overwrite=True)
        RLTask(Counter, [], n_envs=2).init_from_file(tmp_path / "task.pkl", resume_episodes=True)
    assert not caplog.text


def test_without_the_option_nothing_is_played_and_a_copy_of_the_save_still_resumes(tmp_path):
    collect(task := RLTask(Counter, []), 2, [])
    task.save_to_file(tmp_path / "task.pkl")
    (task := RLTask(Counter, [])).init_from_file(tmp_path / "task.pkl")
    assert (task.env.actions, task.store.trajectories()[0].truncated) == ([], True)
    ReplayStore.load(tmp_path / "task.pkl").save(tmp_path / "copy.pkl", compression="zstd")
    task.init_from_file(tmp_path / "copy.pkl", resume_episodes=True)
    collect(task, 1, [])
    task.save_to_file(tmp_path / "copy.pkl", compression="zstd")
    [whole] = ReplayStore.load(tmp_path / "copy.pkl").trajectories()
    assert (len(whole), whole.terminated) == (4, True)


def test_episodes_whose_store_has_gone_on_without_them_stay_truncated(tmp_path, caplog):
    collect(task := RLTask(Counter, []), 2, [])
    task.save_to_file(path := tmp_path / "task.pkl")
    (store := ReplayStore.load(path)).add(task.play(zero_policy))
    store.save(path)
    task.init_from_file(path, resume_episodes=True)
    assert "are truncated" in caplog.text
    assert_same(contents(task.store), contents(store))


def test_only_the_open_episodes_actions_are_kept_up_to_a_bound(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(replaying, "MOST_BYTES", 200 * 136)
    for length, is_lost in ((150, False), (999, True)):
        make = functools.partial(RLTask, lambda n=length: Counter(n), [])
        collect(task := make(), 640, [])
        task.save_to_file(tmp_path / f"{length}.pkl")
        (task := make()).init_from_file(tmp_path / f"{length}.pkl", resume_episodes=True)
        assert (len(task.env.actions), "actions take more" in caplog.text) == (
            0 if is_lost else 40,
            is_lost,
        )


def test_a_save_at_any_moment_of_a_step_resumes_rightly_or_truncates(tmp_path, caplog):
    collect(task := RLTask(Counter, [], n_replay_epochs=None), 3, [])
    core, saved = task._core, set()

    def save():
        if (state := repr((core.task, core.size()))) not in saved:
            task.save_to_file(tmp_path / f"{len(saved)}.pkl")
            saved.add(state)

    at_every_bytecode(lambda: collect(task, 1, []), save, "rltask.collection.stepper")
    for at in range(len(saved)):
        task.init_from_file(tmp_path / f"{at}.pkl", resume_episodes=True)
        collect(task, 2, [])
        for held in task.store.trajectories():
            assert held.to_np().observations.ravel().tolist() == list(range(len(held)))
    assert 0 < len(caplog.messages) < len(saved) - 2
