"""Timing, and the table of results."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, NoReturn

HERE = Path(__file__).parent
SCRIPT = Path(sys.executable).with_name("tensorcheck")
TENSORCHECK = [str(SCRIPT)] if SCRIPT.exists() else [sys.executable, "-m", "tensorcheck"]


class Run(NamedTuple):
    seconds: float
    peak_mb: float
    cpu_seconds: float = 0


def run(command: Sequence[str | Path], status: int = 0, **environment: str) -> Run:
    """One whole process. Its peak memory is no less than the caller's, so callers import nothing large."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)
    _, wait_status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode != status:
        sys.exit(f"{command} exited with {process.returncode}, not {status}")
    return Run(seconds, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime)


def race(*entrants: Callable[[], Run], rounds: int = 7, shuffled: bool = False) -> list[Run]:
    """Each one's median time and highest peak, taking turns so that noise hits all alike, after a round to warm up."""
    results: list[list[Run]] = [[] for _ in entrants]
    turns, chance = list(zip(entrants, results, strict=True)), random.Random(0)
    for _ in range(rounds + 1):
        for entrant, runs in chance.sample(turns, len(turns)) if shuffled else turns:
            runs.append(entrant())
    return [_summary(runs) for _, *runs in results]


def _summary(runs: Sequence[Run]) -> Run:
    seconds, peaks, cpu_seconds = zip(*runs, strict=True)
    return Run(statistics.median(seconds), max(peaks), statistics.median(cpu_seconds))


def timed(work: Callable[[], object], wait: Callable[[], object] = lambda: None) -> Callable[[], Run]:
    """An entrant that runs in this process. `wait` returns when a GPU has finished."""

    def entrant() -> Run:
        wait()
        started = time.perf_counter()
        result = work()
        wait()
        seconds = time.perf_counter() - started
        del result  # outside the timing
        return Run(seconds, 0)

    return entrant


def repeat(work: Callable[[], object], calls: int) -> None:
    """On a GPU, the calls queue one behind another, unless one waits for its result."""
    for _ in range(calls):
        work()


def checkpoint(folder: str, kind: str, seed: int = 0) -> Path:
    path = Path(folder, f"{kind}-{seed}.safetensors")
    run([sys.executable, HERE / "checkpoints.py", kind, path, str(seed)])
    return path


def dd(*paths: Path) -> Run:
    """Reads the files one after another."""
    runs = [run(["dd", f"if={path}", "of=/dev/null", "bs=1M", "status=none"]) for path in paths]
    return Run(sum(one.seconds for one in runs), 0)


def dd_in_parts(path: Path, parts: int, *options: str) -> Run:
    """Reads one file with several processes at once."""
    blocks, started = -(-path.stat().st_size // (parts << 20)), time.perf_counter()
    command = ["dd", f"if={path}", "of=/dev/null", "bs=1M", f"count={blocks}", "status=none", *options]
    with ThreadPoolExecutor(parts) as pool:
        list(pool.map(lambda part: run([*command, f"skip={part * blocks}"]), range(parts)))
    return Run(time.perf_counter() - started, 0)


def scan(*arguments: str | Path, status: int = 0, **environment: str) -> Run:
    return run([*TENSORCHECK, "scan", "-q", *arguments], status, **environment)


class Table:
    """Prints Markdown rows as they are measured."""

    def __init__(self, title: str) -> None:
        self.missed = 0
        print(f"\n{title}\n\n| Work | Measured | Result | Target |\n|---|---|---|---|", flush=True)

    def add(
        self, work: str, measured: str, value: float, unit: str, most: float | None = None, least: float | None = None
    ) -> None:
        met = (most is None or value <= most) and (least is None or value >= least)
        target = f"at most {most:g}" if most else f"at least {least:g}" if least else "none"
        self.missed += not met
        print(f"| {work} | {measured} | {value:.3g} {unit} | {target}{'' if met else ': MISSED'} |", flush=True)

    def exit(self) -> NoReturn:
        sys.exit(bool(self.missed))
