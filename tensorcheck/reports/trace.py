"""An NPU's trace as a table, and as Chrome's trace JSON. The event that first set the flag is always shown."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tensorcheck.records import TraceEvent
from tensorcheck.words import counted, printable, table

STREAM, HOST = 1, 2  # the two tracks
FACTS = "number", "inputs", "output", "label", "overflowed", "set_flag"  # of an event, that the viewer shows


def culprit(event: TraceEvent) -> str:
    place = f" in {printable(event.label)}" if event.label else ""
    return f"#{event.number} {event.operation}({', '.join(event.inputs)}){place}"


def table_lines(events: Sequence[TraceEvent], first_set: TraceEvent | None) -> Iterator[str]:
    rows, last = [("#", "operation", "inputs", "output", "label", "")], 0
    for event in _shown(events, first_set):
        if dropped := event.number - last - 1:
            rows.append(("", f"({counted(dropped, 'event')} dropped)", "", "", "", ""))
        inputs, last = ", ".join(event.inputs), event.number
        rows.append((str(last), event.operation, inputs, event.output, printable(event.label), _remark(event)))
    yield from table(rows, text_columns=6)
    yield f"The flag was first set by {culprit(first_set)}." if first_set else "The flag was never set."


def chrome_lines(events: Sequence[TraceEvent], first_set: TraceEvent | None) -> Iterator[str]:
    records: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": "virtual NPU"}}]
    for track, name in ((STREAM, "stream"), (HOST, "host waits")):
        records.append({"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}})
    for event in _shown(events, first_set):
        place = {"ts": round(event.start * 1e6, 3), "tid": HOST if event.host_wait else STREAM}
        facts = {name: getattr(event, name) for name in FACTS}
        duration = round(event.seconds * 1e6, 3)
        records.append({"ph": "X", "name": event.operation, **place, "dur": duration, "args": facts})
        if event.set_flag:
            name = f"flag {'first set' if event is first_set else 'set'} by {event.operation}"
            records.append({"ph": "i", "s": "p", "name": name, **place, "args": facts})
    yield '{"traceEvents": ['
    for number, record in enumerate(records, 1):
        yield json.dumps({"pid": 1, **record}) + "," * (number < len(records))
    yield "]}"


def _shown(events: Sequence[TraceEvent], first_set: TraceEvent | None) -> Sequence[TraceEvent]:
    return [first_set, *events] if first_set and first_set.number < events[0].number else events


def _remark(event: TraceEvent) -> str:
    return "SETS THE FLAG" if event.set_flag else "overflows" if event.overflowed else "host waits" * event.host_wait
