import gin
import gymnasium
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, RLTask, Trajectory
from rltask.learners import DQN, networks, scripted
from rltask.learners.experience import Experience
from tests.helpers import Counter

BITS = "rltask.envs.bits:BitFlipping-v0"


def experience_of(task, *, n_step=1, prioritized=False, hindsight=False, demonstrations=None):
    made = Experience(task, (3, 64), n_step, prioritized, 1, 1, hindsight, demonstrations)
    made.begin(1)
    return made


def shown(observations=((10,), (11,), (12,)), actions=(1, 0)):
    steps = np.array(observations, float), np.array(actions)
    return [Trajectory.from_arrays(*steps, [4, 4], truncated=True)]


@pytest.mark.parametrize("form", ["list", "store", "path"])
def test_demonstrations_fill_every_other_row_with_the_tasks_gamma_and_stack(form, tmp_path):
    (store := ReplayStore(gamma=0.1)).add(shown())
    store.save(path := tmp_path / "shown.pkl")
    given = {"list": shown(), "store": store, "path": path}[form]
    task = RLTask(Counter, 1, gamma=0.5, num_stacked_frames=2)
    batch = experience_of(task, n_step=2, demonstrations=given).draw(0)
    assert batch.observations.shape == (3, 64, 1, 2)
    assert (batch.observations[:, ::2] < 10).all()
    rows = np.stack([batch.observations[..., 0, 1], batch.rewards, batch.discounts], axis=-1)
    assert set(map(tuple, rows[:, 1::2].reshape(-1, 3))) == {(10, 6, 0.25), (11, 4, 0.5)}


@pytest.mark.parametrize(
    ("before", "now", "says"),
    [
        (shown(), shown(), False),
        (shown(), shown(actions=(0, 0)), True),
        (shown(), None, True),
        (None, shown(), True),
    ],
)
def test_a_resume_says_once_that_demonstrations_have_changed(before, now, says, tmp_path, capsys):
    experience_of(task := RLTask(Counter, 1), demonstrations=before)
    task.save_to_file(tmp_path / "task.pkl")
    experience = experience_of(task := RLTask(Counter, 1), demonstrations=now)
    task.init_from_file(tmp_path / "task.pkl")
    experience.begin(2)
    experience.begin(3)
    assert capsys.readouterr().err.count("The demonstrations have changed. From epoch") == says


def test_only_played_steps_get_priorities_and_both_halves_weigh_the_same():
    experience = experience_of(RLTask(Counter, 1, seed=0), prioritized=True, demonstrations=shown())
    batch = experience.draw(0)
    errors = np.select([batch.observations[..., 0] == n for n in (0, 1, 2)], [-1, 3, 1], 1e9)
    experience.prioritize(batch.keys, errors)
    batch = experience.draw(0)
    played, weights = batch.observations[:, ::2, 0], batch.weights[:, ::2]
    np.testing.assert_allclose(weights, np.where(played == 1, 1 / 3, 1), rtol=1e-4)
    np.testing.assert_allclose(batch.weights[:, 1::2], weights.mean(), rtol=1e-4)


def test_hindsight_asks_the_environment_for_each_rows_reward_and_ending():
    batch = experience_of(RLTask(BITS, 9, gamma=0.5, seed=0), hindsight=True).draw(0)
    after = batch.next_observations
    is_reached = (after["achieved_goal"] == after["desired_goal"]).all(axis=-1)
    assert 0.05 < is_reached.mean() < 0.5
    np.testing.assert_array_equal(batch.rewards, is_reached)
    np.testing.assert_array_equal(batch.discounts, np.where(is_reached, 0, 0.5))


def test_bindings_of_hindsight_come_before_the_environments_functions():
    gin.bind_parameter("Hindsight.share", 1)
    gin.bind_parameter("Hindsight.reward", lambda achieved, *_: np.full(len(achieved), 7))
    assert (experience_of(RLTask(BITS, 1, seed=0), hindsight=True).draw(0).rewards == 7).all()


def test_hindsight_refuses_to_mix_a_wrappers_rewards_with_the_environments():
    env = gymnasium.wrappers.TransformReward(gymnasium.make(BITS), lambda reward: reward - 1)
    with pytest.raises(rltask.Error, match=r"wrapper TransformReward\. Bind Hindsight\.reward"):
        experience_of(RLTask(env, []), hindsight=True)


def test_zeros_do_not_stand_in_for_a_part_that_the_demonstrations_lack():
    seen = {"achieved_goal": np.zeros((2, 15), np.int8)}
    given = [Trajectory.from_arrays(seen, [0], [0.0], truncated=True)]
    with pytest.raises(rltask.Error, match="lack observations/desired_goal"):
        experience_of(RLTask(BITS, []), demonstrations=given)


def test_observations_that_are_bytes_are_refused_and_not_left_out_as_text_is():
    with pytest.raises(rltask.Error, match="Decode them"):
        networks.numeric({"camera": np.array([b"frame"], object)})


def test_the_scripted_cars_reach_the_flag():
    assert [(t.terminated, t.total_return > 85) for t in scripted.rocking_car(2)] == [(1, 1)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hindsight": True}, "Counter lacks compute_reward.*Bind Hindsight.reward"),
        ({"hindsight": 0.8}, "Hindsight.share"),
        ({"hindsight": True, "gru_size": 4}, "recurrent DQN takes neither"),
        ({"demonstrations": shown(), "gru_size": 4}, "recurrent DQN takes neither"),
        ({"demonstrations": shown(), "batch_size": 1}, "batch_size=1.*2 or more"),
        ({"demonstrations": []}, "have no steps"),
        ({"demonstrations": 5}, "must be a ReplayStore"),
        ({"demonstrations": "no/such.pkl"}, "no/such.pkl"),
        (
            {"demonstrations": shown(actions=(1, 2))},
            "demonstrations for Counter, actions has the value 2",
        ),
        ({"demonstrations": shown([[1], [np.nan], [1]])}, "observations has the value nan"),
        ({"demonstrations": shown(np.ones((3, 2)))}, r"demonstrations .* has the shape \(2,\)"),
        ({"demonstrations": __file__}, "demonstrations are no sound save.*from_steps"),
    ],
)
def test_what_does_not_fit_is_refused_at_once(options, message):
    with pytest.raises(rltask.Error, match=message):
        DQN(RLTask(Counter, []), **options)
