import re
import sys
from pathlib import Path

import gin
import pytest

import rltask
import rltask.learners
from rltask import gin_files
from rltask.cli import main
from rltask.gin_files import registry
from tests.helpers import QUICK

GOOD = "# Réglages\nRLTask.env = 'CartPole-v1'\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("RLTask.gama = 0.9", "Did you mean 'gamma'?"),
        ("RLTsk.gamma = 0.9", "Did you mean 'RLTask'?"),
        ("AWR.gamma = 0.9", "Did you mean 'RLTask.gamma'?"),
        ("AWR.zzz = 1", "Choose from: hidden_sizes"),
        ("train.learner = @AWRR", "Did you mean 'AWR'?"),
        ("train.learner = AWR", "as in @AWR"),
        ("train.learner = 'AWR'", "such as @AWR"),
        ("train.learner = @AWR()", "parentheses"),
        ("RLTask.gamma = 1.5", "gamma=1.5, but it must lie in [0, 1]"),
        ("RLTask.gamma = 0,9", "a point for its decimals"),
        ("RLTask.max_steps = 1,500", "no comma or space"),
        ("RLTask.max_steps = 1 000", "no comma or space"),
        ("AWR.hidden_sizes = [1,000]", "1,000 as two"),
        ("train.target_return = -%low\nlow = 200", "drop the minus sign"),
        ("RLTask/gamma = 0.9", "Did you mean 'RLTask.gamma'?"),
        ("RLTsk:\n  gamma = 0.9", "Did you mean 'RLTask'?"),
        ("learners.DQN.beta = 1", "Check its module's name"),
        ("AWR.hidden_sizes = {[1]: 2}", "unhashable"),
        ("include 'missing/base.gin'", "There is no config"),
        ("RLTask.env = 'CartPole-V1'", "Did you mean 'CartPole-v1'?"),
        ("RLTask.env = CartPole-v1", "text in quotes"),
        ("RLTask.env = 'CartPole-v1", "text in quotes"),
        ("RLTask.dm_suite = true", "capitalised"),
        ("AWR.hidden_sizes = [64, 64", "A binding looks like"),
        ("AWR.batch_size = 0", "batch_size=0"),
        ("AWR.batch_size = 10000000000000", "GiB of memory"),
        ("RLTask.initial_trajectories = [20]", "must be a count"),
        ("AWR.learning_rate = '1e-3'", "finite number"),
        ("RLTask.gamma = %discont\ndiscount = 0.9", "Did you mean 'discount'?"),
        ("gamma = 0.9", "Did you mean 'RLTask.gamma'?"),
        ("import no_such_module", "no_such_module"),
        ("include 'cartpol_awr.gin'", "Did you mean 'cartpole_awr'?"),
        ("include 'bad.gin'", "includes itself"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(capsys, line, message):
    Path("bad.gin").write_text(GOOD + line, "utf-8")
    assert main(["train", "bad.gin", *QUICK[:3]]) == 1
    errors = capsys.readouterr().err
    assert "bad.gin, line 3: " in errors
    assert message in errors
    assert "In call to" not in errors
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cartpole_awr", "--gin", "RLTask.sed=1"], "--gin: RLTask has no parameter 'sed'"),
        (["cartpole_awr", "--gin", "seed=1"], "Did you mean 'RLTask.seed'?"),
        (["cartpole_awr", "--gin", "RLTask.gamma=2"], "--gin: gamma=2"),
        (["cartpole_awr", "--gin", "RLTask.env=Acrobot-v1"], '--gin "RLTask.env='),
        (["cartpole_awr", "--output-dir", "empty.gin"], "that is a file"),
        (["cartpole_aw"], "Did you mean 'cartpole_awr'?"),
        (["empty.gin"], "names no environment"),
    ],
)
def test_a_mistake_in_the_arguments_is_explained(capsys, arguments, message):
    Path("empty.gin").touch()
    assert main(["train", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    text = (GOOD + "RLTask:\n  gamma = 0.5\n  seed = 1").replace("\n", newline)
    Path("c.gin").write_bytes(text.encode(encoding))
    gin_files.Bindings().read(Path("c.gin"), [])
    assert gin.get_bindings("RLTask") == {"env": "CartPole-v1", "gamma": 0.5, "seed": 1}


def test_includes_macros_imports_and_overrides_work_together():
    Path("sub").mkdir()
    Path("my_envs.py").write_text(
        "import gin, gymnasium\n@gin.configurable\ndef my_env(name): return gymnasium.make(name)"
    )
    Path("sub/base.gin").write_text("include 'cartpole_awr.gin'\nRLTask.gamma = %g\ng = 0.1")
    Path("sub/c.gin").write_text(
        "import my_envs\ninclude 'base.gin'\nRLTask.env = @my_env\nmy_env.name = 'Pendulum-v1'"
    )
    gin_files.Bindings().read(Path("sub/c.gin"), ["g=0.5", "RLTask.initial_trajectories=1"])
    task = rltask.RLTask()
    assert (task.env_name, task.gamma, task.store.n_steps) == ("Pendulum-v1", 0.5, 200)


@pytest.mark.parametrize(
    "name", [n for n in gin_files.shipped() if not re.search("_ray$|^minatar", n)]
)
@pytest.mark.usefixtures("no_curve")
def test_a_shipped_config_trains_and_so_does_its_operative_config(capsys, monkeypatch, name):
    if name.endswith("offline"):
        monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")
        rltask.datasets.to_minari(rltask.RLTask("CartPole-v1", 2), "cartpole/awr-v0")
    assert main(["train", name, *QUICK]) == 0
    gin.clear_config()
    assert main(["train", f"runs/{name}/operative_config.gin", "--output-dir", "again"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("Epoch 1: mean return")
    assert first.split(" and ")[0] == second.split(" and ")[0]


def test_a_scope_that_nothing_can_enter_is_refused(capsys):
    lines = "a/AWR.batch_size = 1\nb/AWR.batch_size = 2\ntrain.learner = @a/AWR\n"
    Path("c.gin").write_text(GOOD + lines, "utf-8")
    assert main(["train", "c.gin", *QUICK]) == 1
    assert "error: c.gin, line 4: No reference enters the scope b/" in capsys.readouterr().err


def test_one_that_the_users_code_may_enter_is_pointed_out():
    Path("c.gin").write_text("b/AWR.batch_size = 2\nb/DQN.beta = 2")
    with pytest.warns(UserWarning, match="line 1: No reference enters the scope b/"):
        gin_files.parse_config_file("c.gin")
    gin.clear_config()
    (command := gin_files.Bindings()).read("c.gin", ["import json"])
    assert len(command.notices) == 1


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("RLTask.gamma\xa0= 0.5", "U+00A0 NO-BREAK SPACE"),
        ("RLTask.gamma = 0.5\u202f # Note", "U+202F NARROW NO-BREAK SPACE"),
        ("\xa0", "U+00A0 NO-BREAK SPACE"),
        ("RLTask.env = \u201cAcrobot-v1\u201d", "U+201C LEFT DOUBLE QUOTATION MARK"),
        ("RLTask.env = 'Acrobot\u2011v1'", "U+2011 NON-BREAKING HYPHEN"),
        ("RLTask.env = 'Acrobot-v1\u200b'", "U+200B ZERO WIDTH SPACE"),
        ("RLTask.gam\u200bma = 0.5", "U+200B ZERO WIDTH SPACE"),
        ("RLTask.g\u0430mma = 0.5", "U+0430 CYRILLIC SMALL LETTER A"),
        ("\ufeffRLTask.gamma = 0.5", "U+FEFF ZERO WIDTH NO-BREAK SPACE"),
        ("train.target_return = \u2212200", "U+2212 MINUS SIGN"),
        ("RLTask.gamma \uff1d 0.5", "U+FF1D FULLWIDTH EQUALS SIGN"),
        ("\x1a", "U+001A"),
    ],
)
def test_a_character_that_looks_right_is_named(capsys, line, named):
    Path("c.gin").write_text(GOOD + line, "utf-8")
    assert main(["train", "c.gin", *QUICK[:3]]) == 1
    errors = capsys.readouterr().err
    assert "c.gin, line 3: " in errors
    assert named in errors


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_value_in_another_encoding_is_refused(encoding):
    Path("c.gin").write_bytes("RLTask.initial_trajectories = 'données.pkl'".encode(encoding))
    with pytest.raises(rltask.Error, match="line 1: .*save the file as UTF-8"):
        gin_files.parse_config_file("c.gin")


def test_a_macro_may_come_from_an_earlier_config_or_serve_one():
    gin.parse_config("g = 0.5\nRLTask.seed = %seed")
    Path("c.gin").write_text("RLTask.gamma = %g\nseed = 3")
    gin_files.parse_config_file("c.gin")
    assert gin.get_bindings("RLTask") == {"gamma": 0.5, "seed": 3}


def test_an_error_shows_no_password_however_long_its_line():
    Path("c.gin").write_text(f"RLTask.gama = 's3://me:{'secret' * 40}@bucket/a'")
    with pytest.raises(rltask.Error, match="bucket") as caught:
        gin_files.parse_config_file("c.gin")
    assert "secret" not in str(caught.value)


def test_the_hints_know_every_configurable_of_ours_and_no_private_name_of_gins():
    source = "".join(p.read_text() for p in Path(rltask.__file__).parent.rglob("*.py"))
    names = re.findall(r"^@gin\.configurable.*\n(?:@.*\n)*\w+ (\w+)", source, re.MULTILINE)
    assert {entry.name for entry in registry.ours()} == {*names, "Hindsight", "RLTask"}
    assert not re.search(r"\b(gin|config_parser)(\.\w+)*\._", source)
