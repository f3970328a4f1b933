"""Every kind of vector environment stores what single environments would."""

import contextlib
import functools
import itertools

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rltask
from rltask import RLTask
from tests.helpers import Counter, assert_same, by_environment, everything, numbered

MODES = list(AutoresetMode)


class Copying(Counter):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation.copy(), *rest


def counters(mode, kind=Copying):
    return SyncVectorEnv([lambda: kind(2), lambda: kind(3)], autoreset_mode=mode)


def zeros(observations, context):
    return np.zeros(len(context.first), int), None


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (AutoresetMode.NEXT_STEP, [[[0, 1, 2]] * 2, [[0, 1, 2, 3], [0, 1, 2]]]),
        (AutoresetMode.SAME_STEP, [[[0, 1, 2]] * 3, [[0, 1, 2, 3]] * 2]),
        (AutoresetMode.DISABLED, [[[0, 1, 2]] * 3, [[0, 1, 2, 3]] * 2]),
    ],
)
def test_no_reset_poses_as_a_step(gather, mode, expected):
    task = RLTask(counters(mode), [])
    returns = task.collect_steps(numbered(zeros), 11)
    held = by_environment(task.store)
    assert [[t.to_np().observations.ravel().tolist() for t in own] for own in held] == expected
    n_steps = sum(len(episode) - 1 for own in expected for episode in own)
    assert everything(task.store).rewards.tolist() == [1] * n_steps
    assert task.n_interactions() == n_steps
    assert sorted(returns) == sorted(len(t) - 1 for own in held for t in own if t.terminated)


def lean(observations, context=None):
    return (observations[..., 2].reshape(len(observations), -1)[:, -1] > 0).astype(int), None


def seeds_of(env):
    """Records the seeds that an environment is reset with."""
    seeds, reset = [], env.reset
    env.reset = lambda seed=None, **rest: seeds.append(seed) or reset(seed=seed, **rest)
    return seeds


def assert_replays(trajectories, env, seed, max_steps=None):
    """Asserts that a single environment with this seed, given the same actions, does the same."""
    assert len(trajectories) > 1
    for trajectory in trajectories:
        observations, rewards, ended = [env.reset(seed=seed)[0]], [], None
        for action in trajectory.to_np().actions:
            assert not np.any(ended)
            observation, reward, *ended, _ = env.step(action)
            observations.append(observation)
            rewards.append(reward)
        assert_same(trajectory.to_np().observations, np.array(observations))
        assert_same(trajectory.to_np().rewards, np.float32(rewards))
        is_truncated = not ended[0] and (ended[1] or len(rewards) == max_steps)
        assert (trajectory.terminated, trajectory.truncated) == (ended[0], is_truncated)
        seed = None


@pytest.mark.parametrize("max_steps", [None, 36])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_gymnasiums_vectors_store_what_single_environments_do(kind, mode, max_steps):
    make = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=42)
    options = {"context": "spawn"} if kind is AsyncVectorEnv else {}
    env = kind([make] * 2, autoreset_mode=mode, **options)
    task, seeds = RLTask(env, [], max_steps=max_steps, seed=0), seeds_of(env)
    for _ in range(4):
        task.collect_steps(numbered(lean), 150)
    env.close()
    assert {t.truncated for t in task.store.trajectories()} == {False, True}
    for i, own in enumerate(by_environment(task.store)):
        assert_replays(own, make(), seeds[0] + i, max_steps)


def test_environments_that_the_task_makes_are_seeded_for_each_episode():
    made, seeds = [], []

    def make():
        made.append(gymnasium.make("CartPole-v1"))
        seeds.append(seeds_of(made[-1]))
        return made[-1]

    task = RLTask(make, [], n_envs=3, seed=0)
    task.collect_steps(numbered(lean), 400)
    assert task.n_interactions() == 402
    for own, own_seeds in zip(by_environment(task.store), seeds, strict=True):
        for trajectory, seed in zip(own, own_seeds, strict=True):
            single = gymnasium.make("CartPole-v1")
            observations = [single.reset(seed=seed)[0]]
            observations += [single.step(action)[0] for action in trajectory.to_np().actions]
            assert_same(trajectory.to_np().observations, np.array(observations))


def test_the_native_cartpole_follows_the_single_ones_physics():
    task = RLTask(gymnasium.make_vec("CartPole-v1", 4), 2, n_replay_epochs=None, seed=0)
    task.collect_steps(lean, 600)
    single = gymnasium.make("CartPole-v1").unwrapped
    assert sum(t.terminated for t in task.store.trajectories()) > 8
    for trajectory in task.store.trajectories():
        single.reset()
        assert abs(trajectory[0].observation).max() <= 0.05
        for step, following in itertools.pairwise(trajectory):
            single.state = step.observation.astype(np.float64)
            observation, reward, terminated, *_ = single.step(int(step.action))
            assert (observation, reward) == (
                pytest.approx(following.observation, abs=1e-5),
                step.reward,
            )
        assert terminated == trajectory.terminated


def test_ales_vector_stores_in_both_its_modes_what_a_single_game_does():
    held = []
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        options = {
            "stack_num": 1,
            "max_num_frames_per_episode": 120,
            "noop_max": 0,
            "use_fire_reset": False,
        }
        env = ale_py.AtariVectorEnv(
            "pong", num_envs=2, autoreset_mode=mode, num_threads=1, **options
        )
        task = RLTask(env, [], seed=0)
        task.collect_steps(numbered(zeros), 140)
        held.append(
            [[(t.to_np(), t.truncated) for t in own[:2]] for own in by_environment(task.store)]
        )
    assert_same(*held)
    single = ale_py.AtariVectorEnv("pong", num_envs=1, num_threads=1, **options)
    frames = [single.reset(seed=0)[0][0], *(single.step(np.zeros(1, int))[0][0] for _ in range(30))]
    [(first, truncated), _] = held[0][0]
    assert_same((first.observations, truncated), (np.array(frames), True))


@pytest.mark.parametrize("mode", MODES)
def test_each_epoch_holds_its_own_steps_and_the_policy_sees_the_learners_stacks(mode):
    task, calls = RLTask(counters(mode), [], num_stacked_frames=3, n_replay_epochs=None), []

    def policy(stacks, context):
        assert context.first.tolist() == (stacks[:, 0, -1] == 0).tolist()
        assert context.previous_rewards.tolist() == (~context.first).tolist()
        assert context.previous_actions.tolist() == (~context.first).tolist()
        calls.append(len(calls) // 2)
        return [1, 1], None, {"shown": stacks, "epoch": [calls[-1]] * 2}

    returns = [total for epoch in range(5) for total in task.collect_steps(policy, 4, epoch)]
    assert set(returns) == {2, 3}
    for epoch in range(5):
        batch = everything(task.store, epochs=[epoch])
        assert set(batch.extras["epoch"]) == {epoch}
        assert_same(batch.observations, batch.extras["shown"])


class Informative(Copying):
    def reset(self, **options):
        return super().reset(**options)[0], {"t": -1}

    def step(self, action):
        return *super().step(action)[:4], {
            "t": int(self.state[0]),
            "name": f"at {self.state[0]:.0f}",
        }


@pytest.mark.parametrize("mode", MODES)
def test_the_info_of_a_last_step_is_not_that_of_the_reset(mode):
    env = SyncVectorEnv(
        [lambda: Informative(2), lambda: Informative(3), lambda: Informative(2)],
        autoreset_mode=mode,
    )
    task = RLTask(env, 2, info_keys=["t", "name"], n_replay_epochs=None)
    task.collect_steps(zeros, 45)
    batch = everything(task.store)
    assert batch.extras["t"].tolist() == batch.next_observations.ravel().tolist()
    assert batch.extras["name"].tolist() == [f"at {t}" for t in batch.extras["t"]]
    with pytest.raises(rltask.Error, match="At step 0 .* no 'lives'"):
        RLTask(env, [], info_keys=["lives"]).collect_steps(zeros, 1)


@pytest.mark.parametrize("mode", MODES)
def test_nested_observations_with_text(mode):
    make = functools.partial(gymnasium.make, "minigrid:MiniGrid-Fetch-5x5-N2-v0", max_steps=3)
    env = SyncVectorEnv([make] * 2, autoreset_mode=mode)
    task, seeds = RLTask(env, [], seed=0), seeds_of(env)
    task.collect_steps(numbered(zeros), 24)
    for i, own in enumerate(by_environment(task.store)):
        single = make()
        missions = [single.reset(seed=seed)[0]["mission"] for seed in (seeds[0] + i, None, None)]
        assert [t.to_np().observations["mission"].tolist() for t in own[:3]] == [
            [m] * 4 for m in missions
        ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RLTask(Counter(), n_envs=2), "env is one environment"),
        (
            lambda: RLTask(functools.cache(Counter).__call__, n_envs=2),
            "a new environment each time",
        ),
        (lambda: RLTask(counters(MODES[0]), n_envs=3), "has 2"),
        (lambda: RLTask(counters(AutoresetMode.SAME_STEP, Counter)), "reuses one array"),
        (lambda: RLTask("CartPole-v1", n_envs=0), "n_envs=0"),
        (lambda: RLTask(gymnasium.make_vec("CartPole-v1", 2), max_steps=5), "cannot reset one"),
    ],
)
def test_what_cannot_be_stepped_is_refused(make, message):
    with pytest.raises(rltask.Error, match=message):
        make().collect_steps(zeros, 9)


def test_a_wrapper_may_give_a_reset_a_reward():
    env = gymnasium.wrappers.vector.TransformReward(counters(MODES[0]), lambda reward: reward + 1)
    task = RLTask(env, [])
    assert sorted(task.collect_steps(zeros, 12)) == [4, 4, 6]
    assert everything(task.store).rewards.tolist() == [2] * 9


def test_an_info_that_cannot_be_read_rightly_is_refused():
    same_step = {"autoreset_mode": AutoresetMode.SAME_STEP}
    pong = ale_py.AtariVectorEnv("pong", num_envs=1, max_num_frames_per_episode=60, **same_step)
    listed = gymnasium.wrappers.vector.DictInfoToList(counters(AutoresetMode.SAME_STEP))
    for env, message in ((pong, "no 'final_info'"), (listed, "DictInfoToList")):
        with pytest.raises(rltask.Error, match=message):
            RLTask(env, [], info_keys=["lives"]).collect_steps(zeros, 60)


class Circling(Counter):
    """Ends where it began, and returns copies."""

    def reset(self, **_):
        return super().reset()[0].copy(), {}

    def step(self, action):
        observation, *rest = super().step(action)
        return observation % self.length, *rest


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("length", [1, 3])
def test_a_final_observation_that_a_worker_has_overwritten_is_refused(length):
    def collected(kind):
        vector = AsyncVectorEnv([lambda: kind(length)], autoreset_mode=AutoresetMode.SAME_STEP)
        with contextlib.closing(RLTask(vector, [])) as task:
            task.collect_steps(lambda *_: ([0], None), length)
        return task.store.trajectories()[0].to_np().observations.ravel().tolist()

    assert collected(Circling) == [*range(length), 0]
    with pytest.raises(rltask.Error, match="reuses one array"):
        collected(Counter)


def test_a_wrapper_that_cannot_reset_one_environment_is_refused_before_any_step():
    inner = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
    wrappers = gymnasium.wrappers.vector
    task = RLTask(wrappers.NormalizeReward(wrappers.NormalizeObservation(inner)), [], max_steps=30)
    with pytest.raises(rltask.Error, match="max_steps=30.*a wrapper"):
        task.collect_steps(lambda *_: ([0, 0], None), 2)
