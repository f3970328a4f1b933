"""Installs the package as users do, in an environment of its own, and trains outside the clone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import QUICK

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).parents[1]
# What Trax 1.4.1 runs on, with the oldest releases of the rest that setup.cfg admits.
OLDEST = "numpy==1.26.4 jax==0.4.23 jaxlib==0.4.23 scipy==1.12.0 ml-dtypes==0.3.2 optax==0.2.2"
OLDEST += " gymnasium==1.0.0 tqdm==4.60.0 xxhash==3.2.0 zstandard==0.22.0 gym==0.25.2"
BRISK = {"CFLAGS": "-O0", "PIP_COMPILE": "false"}


def run(*command, cwd=None, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in ("RLTASK_NATIVE", "XLA_FLAGS")}
    environment |= BRISK | variables
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def new_environment(folder):
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("environment"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory, programs):
    """The working tree as a git repository, an sdist, and a wheel that is built from that."""
    clone, built = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("built")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *arguments, cwd=clone)
    run(programs / "pip", "install", "build")
    run(programs / "python", "-m", "build", "--outdir", built, clone)
    [wheel], [sdist] = built.glob("*-cp311-abi3-*.whl"), built.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{clone}"}


def install_and_train(programs, folder, *requirements, **variables):
    run(programs / "pip", "uninstall", "--yes", "rltask")
    # pip would keep a wheel built from one source, and take it for the next.
    run(
        programs / "pip", "install", *requirements, PIP_CACHE_DIR=str(folder / "cache"), **variables
    )
    return run(programs / "rltask", "train", "cartpole_awr", *QUICK, cwd=folder)


def assert_is_whole(programs, folder, *requirements):
    output = install_and_train(programs, folder, *requirements)
    assert "on the native gather" in output
    assert "Epoch 1" in output
    assert 'pip install ".[plot]"' in output
    assert "Ever collected" in run(programs / "rltask", "inspect", folder / "runs/cartpole_awr")
    assert list(programs.parent.glob("lib/*/site-packages/rltask/py.typed"))


def test_from_git_it_trains_on_the_native_gather_by_a_configs_name(programs, sources, tmp_path):
    assert_is_whole(programs, tmp_path, sources["git"])


def test_without_a_compiler_it_trains_on_the_fallback(programs, sources, tmp_path):
    output = install_and_train(programs, tmp_path, sources["sdist"], CC="no-such-compiler")
    assert "on the NumPy gather" in output
    assert output.count("C extension is not available") == 1


def test_the_wheel_works_with_the_oldest_versions_and_a_real_four_value_gym(sources, tmp_path):
    programs = new_environment(tmp_path / "environment")
    assert_is_whole(programs, tmp_path, sources["wheel"], *OLDEST.split())
    code = """
import gym, rltask
for limit in (3, 500):
    env = gym.make("CartPole-v1", max_episode_steps=limit)
    [played] = rltask.RLTask(env, seed=0).trajectories[0]
    print("ending", played.terminated, played.truncated)
"""
    output = run(programs / "python", "-c", code, cwd=tmp_path)
    assert "ending False True\nending True False" in output
