"""Atari and MiniGrid, as their packages make them."""

import sys

import gymnasium
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, RLTask, compat
from rltask.learners import AWR, DQN
from tests.helpers import assert_same, contents, everything


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_pong_is_preprocessed_and_stacked_as_gymnasium_does_it(name):
    task, seeds = RLTask(name, [], num_stacked_frames=4, info_keys=["frame_number"], seed=0), []
    reset = task.env.reset
    task.env.reset = lambda seed: seeds.append(seed) or reset(seed=seed)
    task.collect_steps(lambda stacks, _: ([2], None), 30)
    batch = everything(task.store)
    assert (batch.observations.shape, batch.observations.dtype) == ((30, 84, 84, 4), np.uint8)
    assert np.diff(batch.extras["frame_number"]).tolist() == [4] * 29
    assert task.store.nbytes < 31 * 1.01 * 84 * 84
    theirs = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(name, frameskip=1))
    theirs = gymnasium.wrappers.FrameStackObservation(theirs, 4)
    expected = [theirs.reset(seed=seeds[0])[0], *(theirs.step(2)[0] for _ in range(29))]
    assert_same(batch.observations, np.moveaxis(expected, 1, -1))


def test_an_atari_id_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(rltask.Error, match=r"\.\[atari\]"):
        RLTask("ALE/Pong-v5")


def minigrid_task():
    return RLTask("minigrid:MiniGrid-Fetch-5x5-N2-v0", 6, max_steps=8, n_replay_epochs=None, seed=0)


def test_minigrid_round_trips_with_its_missions(gather, tmp_path):
    task, missions = minigrid_task(), []
    task.collect_steps(lambda o, _: missions.append(task.env.unwrapped.mission) or ([0], None), 32)
    task.save_to_file(tmp_path / "task.pkl")
    loaded = ReplayStore.load(tmp_path / "task.pkl")
    assert_same(contents(loaded), contents(task.store))
    observations = everything(loaded, epochs=[1]).observations
    assert (observations["mission"].tolist(), len(set(missions)) > 1) == (missions, True)
    assert (observations["image"].shape, observations["image"].dtype) == ((32, 7, 7, 3), np.uint8)


@pytest.mark.parametrize(
    ("learner", "options"), [(DQN, {"learning_starts": 0}), (AWR, {"updates_per_epoch": 1})]
)
def test_the_learners_leave_text_out(learner, options):
    _, metrics = learner(minigrid_task(), steps_per_epoch=16, **options).train_epoch(1)
    assert all(np.isfinite(value) and value for value in metrics.values())


@pytest.mark.parametrize(("name", "n_actions"), [("pong", 6), ("boxing", 18), ("ms_pacman", 9)])
def test_traxs_name_for_a_game_works_with_dm_suite(name, n_actions):
    task = compat.RLTask(name, dm_suite=True, max_steps=3, num_stacked_frames=4)
    assert (task.env_name, task.action_space.n) == (name, n_actions)
    shape = next(task.trajectory_batch_stream(2)).observation.shape
    assert shape == (2, 3, *task.observation_space.shape) == (2, 3, 84, 84, 4)


@pytest.mark.parametrize("random_starts", [False, True])
def test_random_starts_are_no_ops(random_starts):
    options = {"max_steps": 1, "info_keys": ["episode_frame_number"], "seed": 0}
    task = RLTask("pong", 5, dm_suite=True, random_starts=random_starts, **options)
    frames = set(everything(task.store).extras["episode_frame_number"].tolist())
    assert len(frames) > 1 if random_starts else frames == {4}


def test_a_misspelt_game_is_named():
    with pytest.raises(rltask.Error, match="Atari game. Did you mean 'boxing'"):
        RLTask("boxng", dm_suite=True)


@pytest.mark.parametrize("name", ["ALE/Backgammon-v5", "ALE/VideoCheckers-v5"])
def test_a_game_with_no_no_op_plays(name):
    assert RLTask(name, max_steps=2).store.n_steps == 2


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("option", ["life_loss_info", "episodic_life"])
def test_a_lost_life_that_resets_nothing_is_refused(mode, option):
    from ale_py.vector_env import AtariVectorEnv

    task = RLTask(AtariVectorEnv("breakout", 1, autoreset_mode=mode, **{option: True}), [], seed=0)
    if option == "episodic_life":
        assert len(task.collect_steps(lambda *_: ([1], None), 80)) > 1
    else:
        with pytest.raises(rltask.Error, match="life_loss_info=True"):
            task.collect_steps(lambda *_: ([1], None), 80)
