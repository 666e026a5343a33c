"""The options that choose a policy, or stand in for parts of it."""

from typing import Any

import click

from tensorcheck.cli.job import Job
from tensorcheck.cli.options import PATH, ignore, together
from tensorcheck.commands import policy_file
from tensorcheck.rules.policy import Policy

strict = click.option("--strict/--no-strict", default=None, help="Fail on warnings too.")
config = click.option(
    "--config",
    metavar="FILE",
    type=PATH,
    help="The policy. Default: tensorcheck.toml or pyproject.toml, in the working directory or above it.",
)
no_config = click.option("--no-config", is_flag=True, help="Look for no policy.")
options = together(strict, ignore, config, no_config)


def of(job: Job[Any], cast: str | None = None, like: str | None = None, base: str | None = None) -> Policy:
    """Reads the policy that is named or found, and applies the options that win over it."""
    if job.config is not None and job.no_config:
        raise click.UsageError("--config cannot go with --no-config")
    source = policy_file.discover() if job.config is None and not job.no_config else job.config
    return policy_file.load(source, job.strict, job.ignore, cast, like, base)
