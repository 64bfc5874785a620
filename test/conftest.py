import os

import hypothesis
import pytest

from helpers import checks

_QUIET = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", derandomize=True, max_examples=100, **_QUIET)
hypothesis.settings.register_profile("long", max_examples=5000, print_blob=True, **_QUIET)
hypothesis.settings.load_profile("quick")
# ONNX Runtime would report each session to Microsoft, from threads that a forked child waits for at exit.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--target", default="gfx942", help="the chip that the numerical tests compile for")
    parser.addoption("--device", default="sim:check", help="where the numerical tests run")


def pytest_configure(config):
    checks.TARGET, checks.DEVICE = config.getoption("--target"), config.getoption("--device")


@pytest.fixture(scope="session", autouse=True)
def _cache_of_its_own(tmp_path_factory, worker_id):
    """Tests neither read the user's cache nor fill it. Parallel workers share one."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRIDEWISE_CACHE_DIR", str((base if worker_id == "master" else base.parent) / "cache"))
        yield
