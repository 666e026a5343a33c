import gc
import hashlib
import os
import signal
import sys
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tensorcheck import system
from tensorcheck.devices.runtime import cache

pytest_plugins = ["tests.light", "tests.stores"]
pytest.register_assert_rewrite("tests.files", "tests.saves", "tests.repairs", "tests.oracle", "tests.ops.oracle")
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # a child whose disk is made to fill up would leave half a .pyc file
os.environ["OMP_NUM_THREADS"] = "1"  # or the threads of one worker's torch spin while they wait for another's core
gc.set_threshold(200_000)  # as the command does; with Numba and torch loaded, each search for cycles is slow


IS_AT_HAND = {
    "linux": sys.platform == "linux",
    "unix": sys.platform != "win32",
    "windows": sys.platform == "win32",
    "long_double": np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant,
}


def pytest_collection_modifyitems(items):
    for item in items:
        for name in (marker.name for marker in list(item.iter_markers()) if not IS_AT_HAND.get(marker.name, True)):
            item.add_marker(pytest.mark.skip(f"needs {name}"))


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory, pytestconfig):
    """A folder that all workers of this run share."""
    root = tmp_path_factory.getbasetemp()
    return root.parent if hasattr(pytestconfig, "workerinput") else root


@pytest.fixture(autouse=True, scope="session")
def _kernel_cache(pytestconfig):
    """One cache for all workers, subprocesses and runs, and not the user's own. An edit to a kernel is a miss."""
    os.environ.setdefault("TENSORCHECK_CACHE_DIR", str(pytestconfig.rootpath / ".kernel_cache"))


@pytest.fixture(autouse=True, scope="session")
def _each_kernel_is_compiled_once(run_folder):
    """A worker that needs a kernel which another is compiling waits, and then finds it in the cache."""
    locks, fetch = run_folder / "locks", cache.fetch
    locks.mkdir(exist_ok=True)

    def fetch_in_turn(identity, build):
        with (locks / hashlib.sha256(identity.encode()).hexdigest()).open("w") as lock:
            while not _locked(lock):
                time.sleep(0.05)
            return fetch(identity, build)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "fetch", fetch_in_turn)
        yield


def _locked(file):
    try:
        system.lock(file, wait=False)
    except OSError:
        return False
    return True


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"
