"""Adds up each module's magnitudes over its calls."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorcheck.execution.tracing.log import Log, Reading, Site, Way, is_a_mask, peak_of
from tensorcheck.formulas.statistics import Summary, finish_moments
from tensorcheck.records.tracing import ModuleStatistics


@dataclass
class _Size:
    peak: float | None = None
    norm: float | None = None

    def add(self, summary: Summary) -> None:
        if summary.moments.finite:
            self.peak = max(self.peak or 0.0, peak_of(summary))
            self.norm = math.hypot(self.norm or 0.0, finish_moments(summary.moments)[-1])


@dataclass
class _Module:
    kind: str
    calls: int = 0
    sizes: dict[Way, _Size] = field(default_factory=lambda: defaultdict(_Size))


class ModuleTotals:
    """Holds the modules in the order in which they first ran."""

    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}

    def add(self, log: Log) -> None:
        seen: set[Reading] = set()
        for way, maker, taker, readings in log.crossings:
            if way is Way.INPUT:
                made = [reading for reading in readings if reading not in seen]
                if maker.caller:
                    self._add(maker.site, way, log.measured(made))
                self._of(taker.site).calls += 1
            elif way is Way.OUTPUT:
                self._add(maker.site, way, log.measured(readings))
            elif way is Way.WHOLE_GRADIENT:
                self._add(taker.site, way, log.measured(readings))
            seen.update(readings)

    def statistics(self) -> tuple[ModuleStatistics, ...]:
        return tuple(
            ModuleStatistics(
                name=name,
                kind=module.kind,
                calls=module.calls,
                peak=module.sizes[Way.OUTPUT].peak,
                norm=module.sizes[Way.OUTPUT].norm,
                inner_peak=module.sizes[Way.INPUT].peak,
                gradient_peak=module.sizes[Way.WHOLE_GRADIENT].peak,
                gradient_norm=module.sizes[Way.WHOLE_GRADIENT].norm,
            )
            for name, module in self._modules.items()
        )

    def _of(self, site: Site) -> _Module:
        if site.name not in self._modules:
            self._modules[site.name] = _Module(site.kind)
        return self._modules[site.name]

    def _add(self, site: Site, way: Way, measured: Iterable[tuple[Reading, Summary]]) -> None:
        for reading, summary in measured:
            if way is Way.WHOLE_GRADIENT or not is_a_mask(reading, summary):
                self._of(site).sizes[way].add(summary)
