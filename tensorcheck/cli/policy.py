"""The options that choose a policy, or stand in for parts of it."""

import click

from tensorcheck.cli.options import PATH
from tensorcheck.cli.rules import complete
from tensorcheck.commands import policy_file
from tensorcheck.rules.policy import Policy

strict = click.option("--strict/--no-strict", default=None, help="Fail on warnings too.")
ignore = click.option(
    "--ignore",
    metavar="RULE[:GLOB]",
    multiple=True,
    shell_complete=complete,
    help="Suppress a rule, or only for the tensors that match. Repeatable.",
)
config = click.option(
    "--config",
    metavar="FILE",
    type=PATH,
    help="The policy. Default: tensorcheck.toml or pyproject.toml, in the working directory or above it.",
)
no_config = click.option("--no-config", is_flag=True, help="Look for no policy.")


def chosen(config: str | None, no_config: bool) -> str | Policy | None:
    if config is not None and no_config:
        raise click.UsageError("--config cannot go with --no-config")
    return policy_file.discover() if config is None and not no_config else config
