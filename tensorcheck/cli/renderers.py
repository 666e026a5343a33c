"""Each command's report formats. A format's module is imported only if it is wanted."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tensorcheck.records import Report, ScanReport
from tensorcheck.version import __version__


class _Lazy:
    def __init__(self, module: str) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(f"tensorcheck.{self.module}"), name)


if TYPE_CHECKING:
    from tensorcheck.records.comparisons import CloseUp, DiffReport, KlReport, TimelineReport, TreeReport
    from tensorcheck.records.operators import NormReport, UnscaleReport
    from tensorcheck.records.repairs import RepairReport
    from tensorcheck.records.seals import SealReport
    from tensorcheck.reports import (
        comparisons,
        csv,
        github,
        html,
        json,
        junit,
        operators,
        repairs,
        sarif,
        text,
        timeline,
        tree,
    )
    from tensorcheck.reports.json import comparisons as json_comparisons
    from tensorcheck.rules import catalog
else:
    comparisons, csv, github, html, json, junit, operators, sarif, text, tree = (
        _Lazy(f"reports.{name}")
        for name in ("comparisons", "csv", "github", "html", "json", "junit", "operators", "sarif", "text", "tree")
    )
    timeline = _Lazy("reports.timeline")
    json_comparisons, catalog = _Lazy("reports.json.comparisons"), _Lazy("rules.catalog")
    repairs = _Lazy("reports.repairs")


class View(NamedTuple):
    """How much of a report is wanted."""

    quiet: bool = False
    in_full: bool = False  # `--all` or `--stats`
    is_summary: bool = False  # it is shown while the report itself goes to a file


R = TypeVar("R", bound=Report)
Renderer = Callable[[R, View], Iterable[str]]
Renderers = Mapping[str, Renderer[R]]


def _scan_text(report: ScanReport, view: View) -> Iterable[str]:
    return text.scan_lines(report, stats=view.in_full and not view.is_summary, quiet=view.quiet)


SCAN: Renderers[ScanReport] = {
    "text": _scan_text,
    "json": lambda report, _: json.scan_lines(report),
    "jsonl": lambda report, _: [json.summary_record(report)],
    "csv": lambda report, view: csv.tensor_lines(report) if view.in_full else csv.finding_lines(report),
    "junit": lambda report, _: junit.scan_lines(report),
    "sarif": lambda report, _: sarif.scan_lines(report, catalog.SCAN_RULES.values(), __version__),
    "github": lambda report, view: chain(github.annotation_lines(report), _scan_text(report, view)),
    "html": lambda report, _: html.scan_lines(report),
}
SEAL: "Renderers[SealReport]" = {
    "text": lambda report, view: chain(_scan_text(report, view), text.seal_lines(report, quiet=view.quiet)),
    "json": lambda report, _: json.scan_lines(report, written=report.written, sealed=report.sealed),
}
DIFF: "Renderers[DiffReport]" = {
    "text": lambda report, view: comparisons.diff_lines(report, quiet=view.quiet, every=view.in_full),
    "json": lambda report, _: json_comparisons.diff_lines(report),
    "html": lambda report, _: html.diff_lines(report),
}
KL: "Renderers[KlReport]" = {
    "text": lambda report, view: comparisons.kl_lines(report, quiet=view.quiet, every=view.in_full),
    "json": lambda report, _: json_comparisons.kl_lines(report),
    "html": lambda report, _: html.kl_lines(report),
}
TIMELINE: "Renderers[TimelineReport]" = {
    "text": lambda report, view: timeline.timeline_lines(report, quiet=view.quiet),
    "json": lambda report, _: json_comparisons.timeline_lines(report),
    "html": lambda report, _: html.timeline_lines(report),
}
SHOW: "Renderers[TreeReport | CloseUp]" = {
    "text": lambda report, view: tree.show_lines(report, quiet=view.quiet, every=view.in_full),
    "json": lambda report, _: json_comparisons.show_lines(report),
    "html": lambda report, _: html.show_lines(report),
}
NORM: "Renderers[NormReport]" = {
    "text": lambda report, view: operators.norm_lines(report, quiet=view.quiet, each=not view.is_summary),
    "json": lambda report, _: json.norm_lines(report),
}
REPAIR: "Renderers[RepairReport]" = {
    "text": lambda report, view: repairs.repair_lines(report, quiet=view.quiet),
    "json": lambda report, _: json.repair_lines(report),
}
UNSCALE: "Renderers[UnscaleReport]" = {
    "text": lambda report, view: operators.unscale_lines(report, quiet=view.quiet),
    "json": lambda report, _: json.unscale_lines(report),
}
