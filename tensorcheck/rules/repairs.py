"""What `repair` finds that a scan of its copy cannot."""

from tensorcheck.records import Rule

TITLE = "What `repair` finds"

UNPROVEN_REPAIR = Rule(
    "unproven-repair",
    "error",
    "A sign that the damage reaches further than what was repaired. The values that were replaced were stray bytes, "
    "and so are their neighbours; or SOURCE is a copy of the same save, and differs where no fault was found. A note "
    "says that values were taken from another save.",
    "Repair it `--from` a copy of the same save. If two copies differ, a seal or a SHA-256 of the original shows "
    "which is right.",
)
