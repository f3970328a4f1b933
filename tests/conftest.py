import atexit
import os
import shutil
import tempfile

import gin
import pytest
from hypothesis import HealthCheck, settings

# The tests compile many small programs, and run each only briefly.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # Workers and other processes inherit it.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled = tempfile.mkdtemp(prefix="rltask-jax-")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    atexit.register(shutil.rmtree, compiled, ignore_errors=True)

os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

collect_ignore = [
    "real_trax",
    "real_s3",
    "real_ray",
    "real_orbax",
]  # Their own targets in the Makefile name them.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_gin():
    yield
    gin.clear_config()


@pytest.fixture(params=["native", "fallback"])
def gather(request, monkeypatch):
    """Runs a test once on each gather."""
    if request.param == "native":
        pytest.importorskip("rltask.kernel._native")
    monkeypatch.setenv("RLTASK_NATIVE", "1" if request.param == "native" else "0")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter and reporter.stats.get("skipped")
    if skipped and os.environ.get("CI"):
        print(f"\n{len(skipped)} tests were skipped, which CI does not allow.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
