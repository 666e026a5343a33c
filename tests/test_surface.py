"""The public names. Programs rely on each, so one joins them only by being written down in the docs."""

import inspect
import re
from dataclasses import is_dataclass
from pathlib import Path
from typing import get_type_hints

import pytest

import tensorcheck
from tensorcheck import npu, ops
from tensorcheck.callbacks.options import CallbackOptions
from tensorcheck.records import JobReport, Report

DOCS = Path(__file__).parents[1] / "docs"


def words_in(page):
    return set(re.findall(r"\w+", (DOCS / page).read_text("utf-8")))


def members_of(kind):
    return {member for member in dir(kind) if member[0] != "_"}


@pytest.mark.parametrize(("module", "page"), [(tensorcheck, "python.md"), (ops, "operators.md"), (npu, "npu.md")])
def test_each_export_is_documented(module, page):
    assert {name for name in module.__all__ if name[0] != "_"} <= words_in(page)


def test_each_member_of_a_record_is_documented():
    rows = dict(re.findall(r"^\| `([A-Z]\w+)` \| (.*)", (DOCS / "python.md").read_text(), re.MULTILINE))
    records = {name: kind for name in tensorcheck.__all__ if is_dataclass(kind := getattr(tensorcheck, name))}
    assert rows.keys() == records.keys()
    assert members_of(JobReport) | members_of(tensorcheck.GuardResult) <= words_in("python.md")
    for name, kind in records.items():
        members = members_of(kind) - (members_of(JobReport) if issubclass(kind, Report) else set())
        assert members == set(re.findall(r"`(\w+)`", rows[name])), name


@pytest.mark.parametrize("module", [tensorcheck, ops, npu])
def test_annotations_can_be_read_at_run_time(module):
    exports = [export for name in module.__all__ if callable(export := getattr(module, name))]
    methods = [method for export in exports for _, method in inspect.getmembers(export, inspect.isfunction)]
    for function in filter(inspect.isfunction, exports + methods):
        assert get_type_hints(function).keys() == function.__annotations__.keys()


def test_the_callbacks_keep_their_options():
    options = set(inspect.signature(CallbackOptions).parameters)
    assert options >= {"gradients", "patience", "include", "exclude", "skip_files", "config", "strict", "ignore"}
    assert options <= words_in("training.md")
