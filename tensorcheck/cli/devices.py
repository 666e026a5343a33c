"""`tensorcheck devices`"""

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import show
from tensorcheck.reports import json, text


@options.command(examples=[("devices", "Is there a GPU that it can use?")])
@click.option("--format", "report_format", type=click.Choice(("text", "json"), case_sensitive=False), default="text")
def devices(report_format: str) -> None:
    """List what --device can use on this machine."""
    from tensorcheck.devices.inventory import list_devices

    show((json if report_format == "json" else text).device_lines(list_devices()))
