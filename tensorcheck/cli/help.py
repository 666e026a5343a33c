"""The layout of a command's `--help`."""

from collections.abc import Sequence
from typing import Any

import click

NPU_OPTIONS = "npu_mode", "trace"


class Command(click.Command):
    """`examples` are pairs of what follows `tensorcheck` and what it does."""

    def __init__(self, *arguments: Any, examples: Sequence[tuple[str, str]], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.examples = examples

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for arguments, purpose in self.examples:
                formatter.write(f"  # {purpose}\n  tensorcheck {arguments}\n")
        options = [option for option in self.get_params(context) if isinstance(option, click.Option)]
        for title, is_of_the_npu in ("Options", False), ("Options of the virtual NPU (--device npu)", True):
            chosen = (option for option in options if (option.name in NPU_OPTIONS) == is_of_the_npu)
            if records := list(filter(None, (option.get_help_record(context) for option in chosen))):
                with formatter.section(title):
                    formatter.write_dl(records)
