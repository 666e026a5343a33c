"""`pytest --light` skips the tests that need a library which is not installed, such as torch, or a Unix facility."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

import pytest

HEAVY = """
    accelerate aiohttp boto3 dask distributed fsspec huggingface_hub lightning moto peft playwright pytorch_lightning
    s3fs tenacity tokenizers torch transformers werkzeug
    fcntl pty resource termios
""".split()  # noqa: SIM905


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


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    try:
        return (yield)
    finally:
        _forget_absent_modules()


def pytest_runtest_setup():
    _forget_absent_modules()


def _forget_absent_modules():
    """The product looks among the loaded modules for a caller's libraries."""
    for name in [name for name, module in sys.modules.items() if isinstance(module, Absent)]:
        del sys.modules[name]
