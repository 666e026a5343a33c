"""Names the module in which a NaN is born, while the model runs."""

import os
from functools import cached_property, partial
from typing import Any, Self

from tensorcheck.api import ranks
from tensorcheck.api.arguments import Path
from tensorcheck.api.results import FinitenessResult
from tensorcheck.checkpoints.protected import against_a_report
from tensorcheck.collector import rare_collections
from tensorcheck.devices import Choice
from tensorcheck.devices.runtime.threads import thread_count
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution.tracing.log import Log
from tensorcheck.execution.tracing.modules import ModuleTotals
from tensorcheck.execution.tracing.origin import first_faults
from tensorcheck.records.tracing import ModuleStatistics, Origin, TraceReport
from tensorcheck.reports import View
from tensorcheck.rules.running import findings_of
from tensorcheck.storage.outputs import write_file

OUT_OF_SIGHT = (
    "Call the model itself, as `model(x)`. In place of a compiled function or a CUDA graph around it, compile the "
    "model or its blocks. Run other graphs outside the `with` block."
)


class TraceResult(FinitenessResult):
    """What a tracer saw between two checks. The host waits for a GPU when the first of these attributes is read."""

    def __init__(self, model: str, has_statistics: bool, scales_loss: bool) -> None:
        self._model, self._scales_loss = model, scales_loss
        self._totals = ModuleTotals() if has_statistics else None
        self._logs: list[Log] = []  # which have yet to be read
        self._origin: Origin | None = None
        self._skipped: Origin | None = None
        self._calls = 0

    @property
    def finite(self) -> bool:
        """Whether no NaN or Inf was born. Masks may hold -Inf, and so may a step that a loss scaler skips."""
        return self.origin is None

    @property
    def origin(self) -> Origin | None:
        """Where the first was born."""
        return self._read()._origin

    @property
    def skipped(self) -> Origin | None:
        """Where a scaled gradient first overflowed. That is no fault, since the scaler skips its step."""
        return self._read()._skipped

    @cached_property
    def modules(self) -> tuple[ModuleStatistics, ...]:
        """Every module that ran, in the order in which they began, if the tracer was asked for `statistics`."""
        self._read()
        return self._totals.statistics() if self._totals else ()

    def __repr__(self) -> str:
        return str(self._report)

    def _repr_html_(self) -> str:
        return self._report._repr_html_()

    def to_json(self) -> str:
        return self._report.to_json()

    def to_html(self) -> str:
        from tensorcheck.reports.html.tracing import trace_lines

        return "\n".join(trace_lines(self._report, View()))

    def save(self, path: Path) -> None:
        """Writes JSON, or a page with a map of the model, as the suffix says."""
        renderings = {".json": self.to_json, ".html": self.to_html, ".htm": self.to_html}
        render = renderings.get(os.path.splitext(path)[1].lower())
        if not render:
            raise ValueError(f"the name must end in .json or .html: {os.fspath(path)!r}")
        if reason := against_a_report(os.fspath(path)):
            raise TensorcheckError(f"will not write a report to {os.fspath(path)}, which {reason}")
        with write_file(os.fspath(path)) as file:
            file.write(f"{render()}\n".encode())

    def _add(self, log: Log) -> None:
        """Reads the logs before this one, which keeps memory bounded. Their devices have long finished them."""
        self._read()._logs.append(log)

    @rare_collections()
    def _read(self) -> Self:
        while self._logs:
            log = self._logs[0]
            for origin in first_faults(log, ranks.are_several()):
                if origin.phase == "backward" and self._is_scaled(log):
                    self._skipped = self._skipped or origin
                else:
                    self._origin = self._origin or origin
            if self._totals:
                self._totals.add(log)
            self._calls += log.calls
            del self._logs[0]
        return self

    def _is_scaled(self, log: Log) -> bool:
        """A scale that has fallen below 1 makes nothing overflow, and no further fall will help."""
        return self._scales_loss or bool(log.scaler and log.scaler.get_scale() >= 1)

    @cached_property
    def _report(self) -> TraceReport:
        origin, skipped, modules = self.origin, self.skipped, self.modules
        return TraceReport(
            findings=tuple(findings_of(origin, None if origin else skipped, modules)),
            not_checked=(),
            model=self._model,
            calls=self._calls,
            origin=origin,
            skipped=skipped,
            modules=modules,
        )


class Tracer:
    """Watches all that crosses between a torch model's modules, forward and backward, inside a `with` block.

    `statistics` adds each module's magnitudes to the results. `blocks_only` does not look inside the repeated blocks,
    such as a transformer's layers, which costs the host far less. `scales_loss` says that something other than torch's
    GradScaler, which it notices by itself, scales the loss and skips the steps that overflow.
    """

    def __init__(
        self,
        model: Any,
        *,
        statistics: bool = False,
        blocks_only: bool = False,
        scales_loss: bool = False,
        device: Choice = "auto",
        threads: int | None = None,
    ) -> None:
        if not hasattr(model, "named_modules"):
            raise TypeError(f"a Tracer takes a torch module, not {type(model).__name__}")
        from tensorcheck.execution.tracing.readings import Readings
        from tensorcheck.execution.tracing.recorder import Recorder

        self._new_result = partial(
            TraceResult, type(getattr(model, "_orig_mod", model)).__name__, statistics, scales_loss
        )
        self._result = self._new_result()
        readings = Readings(device, thread_count(threads))
        self._recorder = Recorder(model, readings, statistics, blocks_only, lambda log: self._result._add(log))

    def __enter__(self) -> Self:
        if self._recorder.is_open:
            raise TensorcheckError("this Tracer is open already")
        self._recorder.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._recorder.close()

    def check(self) -> TraceResult:
        """Gives the result of all that ran since the last check, without waiting for a GPU.

        It raises TensorcheckError if some of that may have run the model out of its sight.
        """
        unseen = self._recorder.sight.take_unseen()
        result = self._take()
        if unseen:
            raise TensorcheckError(f"the Tracer cannot see into {unseen}. {OUT_OF_SIGHT}")
        return result

    def _take(self) -> TraceResult:
        """Gives the result of what it has seen. That can name a fault's origin, but is no proof that there was none."""
        if not self._recorder.sight.has_ever_seen_a_call:
            raise TensorcheckError(
                f"no module of the model was called inside the Tracer's `with` block. {OUT_OF_SIGHT}"
            )
        result, self._result = self._result, self._new_result()
        result._logs.append(self._recorder.take_log())
        return result
