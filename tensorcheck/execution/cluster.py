"""A Dask distributed cluster as a pool. Dask places the jobs, and runs again those of a worker that dies."""

import logging
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import islice, takewhile
from pkgutil import resolve_name
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from tensorcheck.devices.runtime.threads import Job, Result
from tensorcheck.errors import TensorcheckError, missing_extra
from tensorcheck.paths import absolute
from tensorcheck.version import __version__

CONNECT_SECONDS, SILENT_SECONDS = 5, 60
DESERTED_SECONDS = 600  # a cluster that scales up from zero may first have to start a machine
MIN_JOB_BYTES, MAX_JOB_BYTES = 64 << 20, 256 << 20  # Dask spends some milliseconds on each job
JOBS_PER_THREAD = 32  # an adaptive cluster grows only while each thread has more than 5 s of work waiting
PROBED_PATHS = 100

log = logging.getLogger("tensorcheck.cluster")
DASK_LOGS = [logging.getLogger(f"distributed.{name}") for name in ("client", "batched")]


class _PickledCall:
    """Unpickling it makes the call. So a job is plain bytes to the scheduler, which needs no tensorcheck."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.parts = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.parts


def run_on_worker(version: str, call: bytes) -> bytes:
    """Makes a pickled call. Every release keeps this signature, so that a worker that joins late can refuse."""
    try:
        if version != __version__:
            raise TensorcheckError(_other_version("a worker", __version__, version))
        return pickle.dumps(pickle.loads(call))
    except TensorcheckError as error:
        return pickle.dumps(error)


def _other_version(worker: str, its: object, ours: str) -> str:
    has = f"tensorcheck {its}" if isinstance(its, str) else "no tensorcheck"
    return f"{worker} has {has}, and this job needs {ours}; install the same version everywhere"


def _connect(address: str) -> Any:
    """Connects on a thread, since Dask waits for ever for a port that accepts a connection and then says nothing."""
    from distributed import Client

    outcomes: SimpleQueue[Any] = SimpleQueue()

    def attempt() -> None:
        try:
            outcomes.put(Client(address, timeout=CONNECT_SECONDS, set_as_default=False, name="tensorcheck"))
        except Exception as error:
            outcomes.put(error)

    Thread(target=attempt, daemon=True).start()
    try:
        if isinstance(outcome := outcomes.get(timeout=2 * CONNECT_SECONDS), Exception):
            raise outcome
    except Exception as error:
        problem = "it does not answer" if isinstance(error, OSError | Empty) else error
        raise TensorcheckError(f"cannot reach a Dask scheduler at {address}: {problem}") from None
    return outcome


class Cluster:
    def __init__(self, address: str, paths: Sequence[str]) -> None:
        """Each worker must see those of the paths that can be seen from here."""
        if not find_spec("distributed"):
            raise missing_extra("--scheduler", "cluster")
        self.address, self.threads, self.counted, self.is_probed = address, 0, 0.0, False
        self.paths = [absolute(path) for path in paths[:PROBED_PATHS] if os.path.exists(path)]
        self.client = _connect(address)
        for dask_log in DASK_LOGS:
            dask_log.addFilter(self._has_no_traceback)
        try:
            with self._explained():
                self._count_threads()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Disconnects, upon which Dask drops the jobs that are left."""
        with suppress(OSError):
            self.client.close(timeout=CONNECT_SECONDS)
        for dask_log in DASK_LOGS:
            dask_log.removeFilter(self._has_no_traceback)

    def _has_no_traceback(self, record: logging.LogRecord) -> bool:
        """Dask logs tracebacks when it loses its scheduler, which our own error explains."""
        return not record.exc_info

    def job_bytes(self, wanted: int, left: int) -> int:
        """Jobs shrink towards the end, so that the workers finish together."""
        return min(max(left // max(self.threads, 1), MIN_JOB_BYTES), MAX_JOB_BYTES)

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Generator[Result, None, None]:
        """Submits jobs even if there is no worker, since an adaptive cluster starts workers only for waiting jobs."""
        pending: deque[Any] = deque()
        for job in jobs:
            with self._explained():
                pending.append(self._submit(work, job))
            if len(pending) > JOBS_PER_THREAD * max(self.threads, 1) or pending[0].done():
                yield from self._results(pending)
        while pending:
            yield from self._results(pending)

    def _submit(self, work: Callable[[Job], Result], job: Job) -> Any:
        call = _PickledCall(run_on_worker, __version__, pickle.dumps(_PickledCall(work, job)))
        return self.client.submit(pickle.loads, pickle.dumps(call), key=f"tensorcheck-{os.urandom(16).hex()}")

    def _results(self, pending: deque[Any]) -> Iterator[Any]:
        """Fetches the first job's result with those behind it that are ready, since each fetch takes milliseconds."""
        last_staffed = time.monotonic()
        with self._explained():
            while True:
                if not self.threads or time.monotonic() - self.counted > 1:
                    self._count_threads()
                if self.threads:
                    last_staffed = time.monotonic()
                else:
                    self._bear_with_no_workers(time.monotonic() - last_staffed)
                with suppress(TimeoutError):
                    if failure := pending[0].exception(1):
                        raise failure
                    ready = takewhile(lambda future: future.status == "finished", islice(pending, 1, None))
                    results = self._gather([pending[0], *ready])
                    break
        for result in map(pickle.loads, results):
            pending.popleft()
            if isinstance(result, TensorcheckError):
                raise result
            yield result

    def _gather(self, futures: list[Any]) -> list[bytes]:
        """Has Dask skip those that were lost meanwhile. If it raised, it would log a traceback for the others later."""
        results: list[bytes] = self.client.sync(self.client.gather, futures, "skip", callback_timeout=SILENT_SECONDS)
        if len(results) < len(futures):
            raise CancelledError
        return results

    def _count_threads(self) -> None:
        """Counts the workers' threads. The first workers are probed, and a later one that is unfit says so itself."""
        self.threads = sum(self.client.nthreads(callback_timeout=SILENT_SECONDS).values())
        self.counted = time.monotonic()
        if self.threads and not self.is_probed:
            self._probe()
            self.is_probed = True

    def _bear_with_no_workers(self, seconds: float) -> None:
        """Says that there are no workers, and raises once that has lasted too long. Dask would wait for ever."""
        if seconds > DESERTED_SECONDS:
            raise TensorcheckError(f"the scheduler at {self.address} has had no workers for {DESERTED_SECONDS} s")
        if seconds > 1:
            log.info("the scheduler at %s has no workers; waiting up to %d s for one", self.address, DESERTED_SECONDS)

    def _probe(self) -> None:
        for worker, version in self._ask_each(_PickledCall(resolve_name, "tensorcheck:__version__")).items():
            if version != __version__ and not isinstance(version, OSError):  # which is a worker that has just died
                raise TensorcheckError(_other_version(f"the worker {worker}", version, __version__))
        for worker, unseen in self._ask_each(_PickledCall(first_unseen, self.paths)).items():
            if isinstance(unseen, str):
                raise TensorcheckError(f"the worker {worker} cannot see {unseen}; all need it at the same path")

    def _ask_each(self, call: _PickledCall) -> dict[str, object]:
        return dict(
            self.client.run(pickle.loads, pickle.dumps(call), on_error="return", callback_timeout=SILENT_SECONDS)
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from distributed import KilledWorker

        try:
            yield
        except KilledWorker:
            raise TensorcheckError("several workers died on the same piece of work; see their logs") from None
        except ImportError as error:
            raise TensorcheckError(f"a worker cannot run tensorcheck {__version__}: {error}") from None
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise TensorcheckError(f"the cluster at {self.address} has stopped answering") from None


def first_unseen(paths: Iterable[str]) -> str | None:
    return next((path for path in paths if not os.path.exists(path)), None)
