"""`pytest --light` skips the tests that need a library which is not installed, such as torch, or a Unix facility."""

import os
import sys
import tempfile
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

import pytest

HEAVY = """
    accelerate boto3 dask diffusers distributed grimp h5py huggingface_hub lightning moto peft playwright
    pytorch_lightning s3fs sentencepiece tensorboard tensorstore tokenizers torch torchmetrics transformers werkzeug
    fcntl resource termios
""".split()  # noqa: SIM905
LEFT_OUT = (  # these need servers, a browser, CUDA's compiler or a Unix shell throughout
    *(f"tests/storage/test_{name}.py" for name in ("hub", "replies", "retries", "urls")),
    *("tests/reports/html", "tests/devices/test_cuda.py", "tests/execution/test_cluster.py", "tests/test_docs.py"),
)


class Absent(ModuleType):
    """Importing it works, and any use of it skips the test, or the whole file if it is used at the top."""

    def __getattr__(self, name):
        if name.startswith("_") or name in ("pytestmark", "pytest_plugins"):
            raise AttributeError(name)
        pytest.skip(f"needs {self.__name__}", allow_module_level=True)


class AbsentFinder(MetaPathFinder, Loader):
    def __init__(self):
        self.names = {name for name in HEAVY if not find_spec(name)}

    def find_spec(self, name, path, target=None):
        asker = sys._getframe()
        while asker.f_globals["__name__"].startswith(("importlib", "_frozen_importlib", __name__)):
            asker = asker.f_back
        is_for_a_test = asker.f_globals["__name__"].startswith("tests.")  # libraries must find it absent
        return ModuleSpec(name, self, is_package=True) if is_for_a_test and name.split(".")[0] in self.names else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def pytest_addoption(parser):
    parser.addoption("--light", action="store_true", help=__doc__)


def pytest_configure(config):
    if config.getoption("light"):
        sys.meta_path.append(AbsentFinder())
        if not _has_links():
            os.symlink = _refuse_a_link
        if sys.platform == "win32":
            vars(sys.modules["_winapi"]).pop("CopyFile2", None)  # Wine 8 aborts in it, and shutil can do without


class NoLinks(pytest.skip.Exception, OSError):
    """It skips a test, and is a failure like any other to code that can do without a link."""


def _refuse_a_link(*_, **__):
    raise NoLinks("needs symbolic links")


def _has_links():
    """Windows wants a privilege for them, and Wine 8 only says that it has made one."""
    with tempfile.TemporaryDirectory() as folder:
        with suppress(OSError):
            os.symlink(folder, os.path.join(folder, "link"))
        return bool(os.listdir(folder))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    _forget_absent_modules()
    if report.skipped:  # another file that imports this one must be skipped too, and not find it half made
        sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
    return report


def pytest_ignore_collect(collection_path, config):
    way = collection_path.relative_to(config.rootpath).as_posix() if config.getoption("light") else ""
    return way in LEFT_OUT or None


def pytest_runtest_setup():
    _forget_absent_modules()


def _forget_absent_modules():
    """The product looks among the loaded modules for a caller's libraries."""
    for name in [name for name, module in sys.modules.copy().items() if type(module) is Absent]:
        del sys.modules[name]
