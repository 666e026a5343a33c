"""The main loop of a helper process."""

import faulthandler
import io
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from tensorcheck import system
from tensorcheck.errors import ReadError
from tensorcheck.libraries.protocol import AskedStream, note_progress, receive, send

MAX_MEMORY_BYTES = 4 << 30
BUFFER_BYTES = 16 << 10


def serve(library: str) -> None:
    system.confine(MAX_MEMORY_BYTES)
    while True:
        function, size, arguments = receive(sys.stdin.buffer)
        try:
            work = getattr(import_module(f"tensorcheck.libraries.with_{library}"), function)
        except Exception as error:
            send(sys.stdout.buffer, ("unread", f"{library} cannot be imported: {error}"))
            continue
        note_progress()
        reply = _reply(work, io.BufferedReader(AskedStream(size), BUFFER_BYTES), arguments)
        faulthandler.cancel_dump_traceback_later()
        send(sys.stdout.buffer, reply)


def _reply(work: Callable[..., Any], stream: io.BufferedReader, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "result", work(stream, *arguments)
    except ReadError as error:
        return "unread", str(error)
    except MemoryError:
        return "unread", "its library ran out of memory"
    except Exception as error:
        return "refused", str(error.args[0] if error.args else error).partition(" [")[0][:200]
