import sys
from pathlib import Path

import gin
import pytest

import rltask.learners
from rltask import compat
from rltask.cli import main
from tests.helpers import QUICK, run_python

CONFIG = """# Réglages
import trax.models
from trax.rl import envs
batch_size = 256
body = @trax.models.PureMLP
discount = 0.5
Policy.body = %body
Policy.head_init_range = %nowhere
value/multifactor.constant = 0.001
RLTask.env = "CartPole-v0"
RLTask.gamma = %discount
trax.rl.task.RLTask.max_steps = 20
RLTask:
  time_limit = 40
  random_starts = False
AWR.value_lr_schedule = @value/multifactor
AWR.beta = 7.0
PPO:
  policy_batch_size = %batch_size
EvalTask.n_eval_batches = 1
train.steps = 5
train_rl.light_rl_trainer = @trax.rl.AWR
"""
BOUND = {"env": "CartPole-v0", "gamma": 0.5, "max_steps": 20, "time_limit": 40}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_binds_the_task_and_skips_the_rest_with_one_notice(encoding, newline):
    Path("c.gin").write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    with pytest.warns(UserWarning, match="Trax's own") as notices:
        compat.parse_config_file("c.gin", ["RLTask.random_starts = True"])
    [notice] = [str(notice.message) for notice in notices]
    assert "trax, Policy, multifactor, AWR, PPO, EvalTask, train, train_rl." in notice
    assert gin.get_bindings("RLTask") == BOUND | {"random_starts": True}
    assert gin.get_bindings("AWR") == {}
    assert (compat.RLTask().max_steps, rltask.RLTask().gamma) == (20, 0.5)


def test_our_learners_train_on_it_and_take_their_full_names(capsys):
    Path("base.gin").write_text(CONFIG, "utf-8")
    lines = (
        "include 'base.gin'\nPureMLP.flatten = 0\nrltask.AWR.batch_size = 3\ntrain.learner = @AWR"
    )
    Path("c.gin").write_text(lines)
    assert main(["train", "c.gin", *QUICK]) == 0
    assert capsys.readouterr().err.count("rltask: warning") == 1
    assert "AWR.batch_size = 3" in Path("runs/c/operative_config.gin").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("RLTask.gama = 0.9", "line 23: RLTask has no parameter 'gama'. Did you mean 'gamma'?"),
        ("trax.rl.task.RLTask.gama = 0.9", "line 23: RLTask has no parameter"),
        ("RLTsk.gamma = 0.9", "line 23: Nothing configurable is named 'RLTsk'. Did you mean"),
        ("RLTask.gamma = %discont", "line 23: The macro %discont is not defined"),
        ("RLTask.env = @trax.rl.envs.SequenceDataEnv()", "line 23: Nothing configurable"),
        ("RLTask.timestep_to_np = %body", "line 5: Nothing configurable is named 'trax.models"),
        ("rltask.AWR.value_model = 1", "line 23: rltask.AWR has no parameter"),
        ("train.n_epoch = 1", "line 23: train has no parameter 'n_epoch'. Did you mean"),
        ("RayColector.n_runners = 1", "Did you mean 'RayCollector'?"),
        ("RLTask:\n  timestep_to_np = @trax.f", "line 24: Nothing configurable is named 'trax.f'"),
        ("import no_such_module", "line 23: No module"),
    ],
)
def test_a_mistake_in_what_is_ours_is_still_an_error(capsys, line, message):
    Path("c.gin").write_text(CONFIG + line, "utf-8")
    assert main(["train", "c.gin", *QUICK]) == 1
    assert message in capsys.readouterr().err


def test_an_override_can_replace_what_needs_trax_and_is_never_skipped():
    Path("c.gin").write_text("RLTask.env = @trax.rl.envs.SequenceDataEnv()")
    compat.parse_config_file("c.gin", ["RLTask.env = 'Acrobot-v1'"])
    assert compat.RLTask(max_steps=1).env_name == "Acrobot-v1"
    with pytest.raises(rltask.Error, match="Nothing configurable is named 'train_rl'"):
        compat.parse_config_file("c.gin", ["train_rl.n_epochs = 1"])


def test_what_only_rltask_has_is_never_taken_for_traxs():
    Path("c.gin").write_text("train_rl.n_epochs = 1\nfrom_minari.infos = False")
    with pytest.warns(UserWarning, match="Trax's own: train_rl.$"):
        compat.parse_config_file("c.gin")
    assert gin.get_bindings("from_minari") == {"infos": False}


def test_a_name_that_we_share_with_an_imported_trax_means_traxs(tmp_path):
    Path("trax.py").write_text("import gin\ngin.register('DQN', 'trax.rl')(lambda beta: 0)")
    Path("c.gin").write_text("import trax\nDQN.beta = 2\nrltask.DQN.beta = 3")
    program = f"""
import os, sys; os.chdir({str(tmp_path)!r}); sys.path.insert(0, os.getcwd())
import gin, trax, rltask.learners, rltask.compat
rltask.compat.parse_config_file("c.gin")
print(gin.query_parameter("trax.rl.DQN.beta"), gin.query_parameter("rltask.DQN.beta"))
"""
    assert run_python(program).split() == ["2", "3"]


def test_a_comment_or_a_text_that_mentions_trax_makes_no_config_traxs():
    lines = "# import trax, @trax.rl\nRLTask.env = '''@trax.x\nimport trax'''\nPolicy.body = 1"
    Path("c.gin").write_text(lines)
    with pytest.raises(rltask.Error, match="line 4: Nothing configurable"):
        compat.parse_config_file("c.gin")


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        ("", 0),
        ("train_rl.light_rl_trainer = %agent\nagent = @trax.rl.DQN", 1),
        ("train_rl.light_rl_trainer = @trax.rl.DQN", 1),
        ("train_rl.light_rl_trainer = @trax.rl.DQN\ntrain.learner = @rltask.AWR", 0),
    ],
)
def test_a_config_for_another_agent_than_awr_must_name_a_learner(capsys, lines, status):
    Path("c.gin").write_text(CONFIG + lines, "utf-8")
    assert main(["train", "c.gin", *QUICK[:3]]) == status
    assert ("train.learner=@DQN" in capsys.readouterr().err) == bool(status)


def test_so_must_one_that_is_parsed_in_python():
    Path("c.gin").write_text(CONFIG + "train_rl.light_rl_trainer = @trax.rl.DQN", "utf-8")
    with pytest.warns(UserWarning, match="Trax's own"):
        compat.parse_config_file("c.gin")
    with pytest.raises(rltask.Error, match="Trax's DQN.*train.learner"):
        rltask.learners.train("run")
