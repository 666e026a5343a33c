"""Rules: functions from what was measured to findings, each beside its explanation. `catalog` collects them."""
