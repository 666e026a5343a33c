"""What an NPU has done."""

import os
from dataclasses import dataclass

from tensorcheck.records import TraceEvent
from tensorcheck.reports import trace as rendering
from tensorcheck.storage.outputs import write_file


@dataclass(frozen=True, repr=False)
class Trace:
    """The latest `events`, after `dropped` earlier ones. `host_waits` and `first_set` cover the dropped ones too."""

    events: tuple[TraceEvent, ...]
    dropped: int
    host_waits: int
    first_set: TraceEvent | None  # the operation that first set the flag

    def __repr__(self) -> str:
        return "\n".join(rendering.table_lines(self.events, self.first_set))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As Chrome's trace JSON, which Perfetto opens."""
        with write_file(os.fspath(path)) as file:
            file.writelines(f"{line}\n".encode() for line in rendering.chrome_lines(self.events, self.first_set))
