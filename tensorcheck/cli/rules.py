"""`tensorcheck rules`"""

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import show
from tensorcheck.errors import TensorcheckError
from tensorcheck.rules.catalog import CHAPTERS, RULES
from tensorcheck.words import nearest, plainly


@options.command(
    examples=[
        ("rules", "List them all."),
        ("rules zero-hole", "Say what one finds, and what to do about it."),
    ],
)
@click.argument("name", metavar="[RULE]", required=False, shell_complete=options.complete_rule)
@click.option(
    "--format", "report_format", type=click.Choice(("text", "json", "markdown"), case_sensitive=False), default="text"
)
def rules(name: str | None, report_format: str) -> None:
    """List the rules, or explain one."""
    from tensorcheck.reports import rules as rendering

    rule = None if name is None else RULES.get(plainly(name))
    if name is not None and not rule:
        raise TensorcheckError(f"unknown rule {name!r}; {nearest(plainly(name), RULES)}")
    if report_format == "json":
        from tensorcheck.reports import json

        show(json.rule_lines([rule] if rule else RULES.values()))
    elif rule:
        show(rendering.rule_lines(rule))
    else:
        show((rendering.markdown_lines if report_format == "markdown" else rendering.overview_lines)(CHAPTERS))
