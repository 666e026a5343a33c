"""JSON Lines. A scan writes each checkpoint's line as it goes, so only the summary is left for its end."""

from tensorcheck.records import ScanReport
from tensorcheck.reports import View
from tensorcheck.reports.json import summary_record


def scan_lines(report: ScanReport, view: View) -> list[str]:
    return [summary_record(report)]
