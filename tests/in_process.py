"""Gives a command that runs in this process what a process of its own would have."""

import logging
import os
import signal
import sys
import tempfile
import threading
import warnings
from contextlib import ExitStack, chdir, contextmanager
from unittest import mock

import pytest

from tensorcheck import cli

TIMEOUT_SECONDS = 120
HIDDEN_BY_PYTHON = DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning


def run_command(arguments, stdin, cwd, env):
    """Returns the exit status, and the bytes of standard output and of standard error."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        given.write(stdin)
        given.seek(0)
        with ExitStack() as stack:
            if cwd is not None:
                stack.enter_context(chdir(cwd))
            if env is not None:
                stack.enter_context(mock.patch.dict(os.environ, env, clear=True))
            for descriptor, file in enumerate((given, output, errors)):
                stack.enter_context(_redirected(descriptor, file))
            stack.enter_context(_plain_streams())
            stack.enter_context(_trouble_on_standard_error())
            stack.enter_context(_time_limit())
            status = cli.run(arguments)
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read()


@contextmanager
def _redirected(descriptor, file):
    """The command uses the descriptors themselves, so replacing the streams in `sys` is not enough."""
    original = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


@contextmanager
def _plain_streams():
    """Output that the command does not flush is lost, as it is at `os._exit`."""
    with (
        open(1, "w", encoding="utf-8", newline="\n", closefd=False) as output,
        mock.patch.object(sys, "stdout", output),
        mock.patch.object(sys, "stderr", sys.__stderr__),  # which stays open, since a library may keep it for its log
    ):
        try:
            yield
        finally:
            with open(os.devnull, "wb") as nowhere, _redirected(1, nowhere):
                output.flush()


@contextmanager
def _trouble_on_standard_error():
    """Warnings, logs and the tracebacks of threads, which pytest would collect, go where a user would see them."""

    def show_warning(message, category, filename, lineno, file=None, line=None):
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))

    with (
        warnings.catch_warnings(),
        mock.patch.object(logging.root, "handlers", []),
        mock.patch.object(threading, "excepthook", threading.__excepthook__),
        mock.patch.object(sys, "unraisablehook", sys.__unraisablehook__),
    ):
        warnings.showwarning = show_warning
        for category in HIDDEN_BY_PYTHON:
            warnings.simplefilter("ignore", category)
        yield


@contextmanager
def _time_limit():
    def give_up(*_):
        pytest.fail(f"the command did not finish in {TIMEOUT_SECONDS} s")

    if not hasattr(signal, "SIGALRM"):
        yield
        return
    handler = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
