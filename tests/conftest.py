import atexit
import gc
import importlib.metadata
import os
import shutil
import sys
import tempfile

import gin
import pytest
from hypothesis import HealthCheck, settings

# One folder takes all that the tests and their processes leave. To keep a test's: --basetemp.
tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="")  # Ray needs a short path.
atexit.register(shutil.rmtree, tempfile.tempdir, ignore_errors=True)

# The tests compile many small programs, and run each only briefly.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
IS_BRIEF = os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "1"
if IS_BRIEF and importlib.metadata.version("jaxlib").startswith("0.10."):
    # This halves the time to compile. A release that does not know the flag would abort.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # Workers and other processes inherit it.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin in each new process.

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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports make many objects, and little garbage.
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Spares the garbage collector all that has been imported and compiled so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would tell. The processes that the tests start still sync."""
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":  # Elsewhere fsync refuses descriptors that fstat takes.
            patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(autouse=True)
def clean_gin():
    yield
    gin.clear_config()


@pytest.fixture
def no_curve(monkeypatch):
    """Leaves out a run's learning curve, which takes longer to draw than a tiny run to train."""
    monkeypatch.setattr("rltask.learners.report.plot", lambda *_: None)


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
