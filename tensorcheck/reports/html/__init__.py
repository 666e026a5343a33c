"""The HTML of `scan`, `diff`, `kl`, `probe`, `timeline` and `show`."""

from tensorcheck.reports.html.comparisons import diff_lines, kl_lines
from tensorcheck.reports.html.probing import probe_lines
from tensorcheck.reports.html.scan import scan_lines
from tensorcheck.reports.html.show import show_lines
from tensorcheck.reports.html.timeline import timeline_lines

__all__ = ["diff_lines", "kl_lines", "probe_lines", "scan_lines", "show_lines", "timeline_lines"]
