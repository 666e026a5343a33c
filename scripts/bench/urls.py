"""Scans of what nginx serves on loopback, beside curl. It needs Debian's nginx-light, and its module `echo`."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import HERE, Run, Table, checkpoint, race, run, scan

sys.path.append(str(HERE.parent.parent))

from tests.servers import answers, free_port, wait_until

OBJECTS = 2000
SERVER = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off; worker_processes 2; pid FOLDER/nginx.pid; error_log stderr;
events { worker_connections 2000; }
http {
  sendfile on; log_not_found off; access_log FOLDER/requests.log combined buffer=1m flush=100ms;
  server {
    listen 127.0.0.1:PORT backlog=2000; root FOLDER;
    location /limited/ { alias FOLDER/; limit_rate 50m; }
    location ~ ^/distant/(.*)$ { echo_sleep 0.03; echo_exec /$1; }
  }
}
"""


@contextmanager
def nginx(folder: Path) -> Iterator[str]:
    folder.chmod(0o755)
    port, config = free_port(), folder / "nginx.conf"
    config.write_text(SERVER.replace("FOLDER", str(folder)).replace("PORT", str(port)))
    with subprocess.Popen(["nginx", "-c", config]) as server:
        try:
            wait_until(lambda: answers(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def curls(url: str, size: int, count: int) -> Run:
    """Each fetches one part of the file."""
    step, started = -(-size // count), time.perf_counter()
    commands = (["curl", "-fsS", "-r", f"{at}-{at + step - 1}", url] for at in range(0, size, step))
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, commands))
    return Run(time.perf_counter() - started, 0)


def one_file(table: Table, folder: Path, url: str) -> None:
    path = checkpoint(str(folder), "BF16")
    for way, place, count, target in (
        ("at 50 MB/s for each connection", "limited/", 64, 1.3),
        ("with no limit", "", 4, 1.8),
    ):
        own = f"{url}/{place}{path.name}"
        ours, peer = race(partial(scan, own), partial(curls, own, path.stat().st_size, count), rounds=3)
        measured = f"{ours.seconds:.2f} s; {count} curls {peer.seconds:.2f} s"
        table.add(f"4 GB {way}", measured, ours.seconds / peer.seconds, "x", target)
        table.add("Its peak memory", "", ours.peak_mb, "MB", 300)


def small_objects(table: Table, folder: Path, url: str) -> None:
    first = checkpoint(str(folder), "small")
    for number in range(OBJECTS):
        os.link(first, folder / f"{number}.safetensors")
    urls = [f"{url}/distant/{number}.safetensors" for number in range(OBJECTS)]
    download = [
        "curl",
        "-f",
        "--no-progress-meter",
        "--parallel",
        "--parallel-immediate",
        "--parallel-max",
        "64",
        *urls,
    ]
    ours, peer = race(partial(scan, *urls), partial(run, download), rounds=3)
    measured = f"{ours.seconds:.2f} s and {ours.peak_mb:.0f} MB; curl with 64 connections {peer.seconds:.2f} s"
    table.add(
        f"{OBJECTS:,} small objects, with 30 ms for each request", measured, ours.seconds / peer.seconds, "x", 1.3
    )


def with_a_cast(table: Table, folder: Path, url: str) -> None:
    name, requests = checkpoint(str(folder), "experts").name, []
    for options in (), ("--cast", "fp16"):
        scan(f"{url}/{name}", *options)
        time.sleep(0.3)  # for the log
        requests.append((folder / "requests.log").read_text().count(name) - sum(requests))
    plain, cast = requests
    table.add("`--cast` of 10,000 tensors", f"{cast:,} requests; without it {plain:,}", cast / plain, "x", 1)


def main(folder: Path) -> None:
    if not shutil.which("nginx"):
        sys.exit("this part needs nginx")
    table = Table("URLs")
    with nginx(folder) as url:
        for part in one_file, small_objects, with_a_cast:
            part(table, folder, url)
    table.exit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
