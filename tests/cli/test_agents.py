import json
from pathlib import Path

import imageio_ffmpeg
import jax
import numpy as np
import pytest
from scipy import stats

from rltask import learners
from rltask.cli import main

RUN = str(Path(__file__).parents[1] / "data/release_0.1.0/trained/PPO")


def test_evaluate_gives_the_mean_with_its_interval_and_films_the_first_episode(tmp_path, capsys):
    video = tmp_path / "new/-a b.mp4"
    assert main(["evaluate", RUN, "--episodes=4", "--json", f"--video={video}"]) == 0
    found = json.loads(capsys.readouterr().out)
    returns = found["returns"]
    assert (found["learner"], found["env"], found["stopped"]) == ("PPO", "CartPole-v1", 0)
    assert returns == found["lengths"]
    assert found["mean_return"] == sum(returns) / 4
    expected = stats.t.interval(0.95, 3, np.mean(returns), stats.sem(returns))
    assert found["interval"] == pytest.approx(expected)
    assert imageio_ffmpeg.count_frames_and_secs(video)[0] == returns[0] + 1

    assert main(["evaluate", RUN, "--episodes=1", "--max-steps=2"]) == 0
    assert "mean return 2.00.\n" in (out := capsys.readouterr().out)
    assert "1 had not ended" in out


def test_export_replaces_a_file_only_if_asked(tmp_path, capsys):
    (file := tmp_path / "policy.mp4").write_text("mine")
    for command in (["export", RUN, str(file)], ["evaluate", RUN, "--video", str(file)]):
        assert main(command) == 1
        assert "--overwrite" in capsys.readouterr().err
        assert file.read_text() == "mine"
    assert main(["export", RUN, str(file), "--overwrite"]) == 0
    assert "observations float32[batch, 4], and returns int32[batch]" in capsys.readouterr().out
    policy, agent = jax.export.deserialize(bytearray(file.read_bytes())), learners.load(RUN)
    assert {"cpu", "cuda"} <= set(policy.platforms)
    observations = np.random.default_rng(0).normal(0, 0.2, (50, 4)).astype(np.float32)
    expected = jax.jit(agent.apply)(agent.params, observations)
    assert policy.call(observations).tolist() == expected.tolist()
    assert 0 < sum(expected) < 50


@pytest.mark.parametrize("option", ["--episodes=0", "--max-steps=0", "--video=a.txt"])
def test_a_bad_option_is_named(option, capsys):
    assert main(["evaluate", RUN, option]) == 1
    assert option.split("=")[0] in capsys.readouterr().err
