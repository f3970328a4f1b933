"""Whatever gin's own parser takes, ours takes, and binds alike."""

import io
import logging
import os
import pickle
import types
import warnings
from pathlib import Path

import gin
import numpy as np
import pytest

import rltask.learners
from rltask import gin_files
from rltask.cli import main
from rltask.distributed import config
from tests.helpers import run_python

DYNAMIC = "from __gin__ import dynamic_registration\n"
FILES = {
    "like_gin/__init__.py": "",
    "like_gin/base.gin": "RLTask.gamma = 0.1\ng = 0.2",
    "like_gin/inner/__init__.py": "",
    "like_gin/inner/base.gin": "include 'like_gin/base.gin'\nRLTask.seed = 2",
    "like_gin/parts.py": """
import gin, gymnasium
@gin.configurable
def part(x=0, **more): return x
def pendulum(gravity=10.0): return gymnasium.make("Pendulum-v1", g=gravity)
class Plain:
    def __init__(self, x=0): pass
    def method(self, y=0): pass
gin.constant("like_gin.SEVEN", 7)
""",
    "searched/far.gin": "RLTask.gamma = 0.3\ninclude 'farther.gin'",
    "searched/farther.gin": "RLTask.seed = 4",
    "searched/acrobot_dqn.gin": "RLTask.seed = 5",
    "searched/wrong.gin": "\ufeff\nRLTask.gama = 0.5",
}
READ = {"memory:a.gin": "g = 0.6\nRLTask.seed = %seed", "memory:wrong.gin": "\nRLTask.gama = 1"}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    gin.config.register_file_reader(lambda name: io.StringIO(READ[name]), READ.__contains__)
    gin.add_config_file_search_path("like-gin")  # Gin cannot forget one, so it is relative.
    gin.add_config_file_search_path("like_gin")
    return folder


@pytest.fixture(autouse=True)
def in_empty_folder(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(library)
    os.symlink(library / "searched", "like-gin")


@pytest.mark.parametrize(
    "text",
    [
        "include 'far.gin'",
        "include 'acrobot_dqn.gin'",
        "include 'like_gin/base.gin'\nRLTask.gamma = %g",
        "include 'like_gin.inner/base.gin'",
        "include 'inner/base.gin'",
        "include 'memory:a.gin'\nRLTask.gamma = %g\nseed = 1",
        "include 'far.gin'\nRLTask.gamma = 0.9\ninclude 'far.gin'",
        "RLTask.gamma = 0.1\nRLTask.gamma = 0.2",
        "RLTask.gamma = %nowhere\nRLTask.gamma = 0.2",
        "from like_gin import parts\npart.x = %SEVEN\nparts.part.other = @parts.part",
        "import like_gin.parts as p\na/b/part:  # Note\n\n  x = 1\n  y = 2\nDQN.beta = @a/b/part()",
        "import like_gin.parts\npart.x = @inner/part()\ninner/part.x = 1",
        "import like_gin.parts\nDQN.beta = @s/gin.singleton()\ns/singleton.constructor = @part",
        "a/b = 1\nc/macro.value = 2\nAWR.hidden_sizes = [%a/b, %c, @c/gin.macro()]",
        "DQN.beta = \\\n {'a': (1,), 2: [-1e-9, 1j, 0x10, 1_000, b'x', None], (): ('é' #\n'b')}",
        "  RLTask.gamma = 0.5\n\x0c\n  RLTask.env = '''a\xa0\n#b -%c''' # \u201c",
        DYNAMIC + "import rltask\nrltask.RLTask.gamma = 0.5",
        DYNAMIC
        + "from like_gin import parts as p\np.Plain.x = @p.pendulum\np.pendulum.gravity = 2",
        DYNAMIC + "import like_gin.parts\nlike_gin.parts.Plain.method.y = 1\ninclude 'far.gin'",
    ],
)
def test_it_binds_what_gin_binds(text):
    Path("c.gin").write_text(text, "utf-8")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*No reference enters")
        gin_files.parse_config_file("c.gin")
    ours = gin.config_str()
    gin.clear_config()
    gin.parse_config_file("c.gin")
    assert ours == gin.config_str()
    assert " = " in ours


def test_the_config_itself_may_be_anywhere_that_gin_looks():
    for name in ("farther.gin", "like_gin/base.gin"):
        gin_files.parse_config_file(name)
    assert gin.get_bindings("RLTask") == {"seed": 4, "gamma": 0.1}
    gin_files.parse_config_file("memory:a.gin", ["seed = 1"])
    assert gin.get_bindings("RLTask")["seed"] == 1


def test_a_file_may_include_another_of_its_own_name():
    Path("sub").mkdir()
    Path("sub/c.gin").write_text("include 'c.gin'")
    Path("c.gin").write_text("RLTask.seed = 1")
    gin_files.parse_config_file("sub/c.gin")
    assert gin.get_bindings("RLTask") == {"seed": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("include 'wrong.gin'", "wrong.gin, line 2: .*Did you mean 'gamma'"),
        ("include 'memory:wrong.gin'", "(?s)c.gin, line 1: .*'gama'.*line 2"),
        ("include 'folder/none.gin'", "line 1: There is no config"),
        ("import like_gin.parts\nDQN.beta = [\n@prat,\n]", "line 3: .*Did you mean 'part'"),
        (DYNAMIC + "from like_gin import parts\nparts.pendulm.x = 1", "line 3: .*mean 'pendulum'"),
        (DYNAMIC + "RLTask.gamma = 0.5", "line 2: .*that the module is imported"),
        ("import json\n" + DYNAMIC, "line 2: Dynamic registration should be enabled before"),
    ],
)
def test_a_mistake_is_placed_there_too_and_nothing_is_logged(caplog, text, message):
    Path("folder").mkdir()
    Path("c.gin").write_text(text)
    with caplog.at_level(logging.INFO), pytest.raises(rltask.Error, match=message):
        gin_files.parse_config_file("c.gin")
    assert not caplog.records


RUN = f"""{DYNAMIC}
import rltask
from rltask import learners
from like_gin import parts
rltask.RLTask.env = @parts.pendulum
parts.pendulum.gravity = 2.0
learners.PPO.rollouts_per_epoch = 1
learners.PPO.rollout_length = 4
learners.train.n_epochs = 1
"""


def test_a_run_with_dynamic_registration_trains_its_learner_and_keeps_its_record(capsys):
    Path("c.gin").write_text(RUN)
    assert main(["train", "c.gin"]) == 0
    assert "kl" in Path("runs/c/metrics.csv").read_text()
    gin.clear_config()
    again = ["train", "runs/c/operative_config.gin", "--output-dir=runs/c"]
    assert main([*again, "--gin=train.n_epochs=2"]) == 0
    assert main([*again, "--gin=train.n_epochs=3", "--gin=pendulum.gravity=3.0"]) == 1
    assert "gravity=3.0, but the run" in capsys.readouterr().err


def test_its_bindings_reach_another_process(library, monkeypatch):
    monkeypatch.setattr(config.cluster, "ray", lambda: types.SimpleNamespace(cloudpickle=pickle))
    Path("c.gin").write_text(RUN + "parts.part.x = 1")
    gin_files.parse_config_file("c.gin")
    gin.bind_parameter("part.y", np.float32(3))
    program = f"""
import gin, pickle, sys
sys.path.append({str(library)!r})
pickle.loads({pickle.dumps(config.Config.here())!r}).apply()
print(gin.get_bindings("pendulum")["gravity"], gin.get_bindings("part")["y"])
"""
    assert run_python(program).split() == ["2.0", "3.0"]
