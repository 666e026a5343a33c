import re
import shlex

import pytest

from tensorcheck.cli import COMMANDS, cli
from tests.files import run


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_that_it_accepts(name):
    examples = re.findall(r"^  tensorcheck (.*)", run(name, "--help").stdout, re.MULTILINE)
    assert examples
    for own_name, *arguments in map(shlex.split, examples):
        assert cli.commands[own_name].make_context(own_name, arguments).info_name == name


def test_the_options_of_the_npu_stand_apart():
    usual, of_the_npu = run("scan", "--help").stdout.split("Options of the imitated AI chip")
    assert ("--strict" in usual, "--trace" in usual, "--trace" in of_the_npu) == (True, False, True)


def test_no_summary_is_cut_short():
    assert "..." not in run("--help").stdout.partition("Commands:")[2]
