"""Each format is read back by a parser that is not ours."""

import csv
import io
import json
import os
import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote_to_bytes

import jsonschema
import junitparser
import numpy as np
import pytest
from sarif_pydantic import Sarif

from tensorcheck.paths import slashed
from tests.files import assert_refused, run, save, save_shards, strict_json, weights

DOCS = Path(__file__).parents[2] / "docs"
NAME = '=1+1,"<b>&]]>\n::error::%0A ##[error]{0} [a](b) \x1b\ufffe é'
SHOWN = '=1+1,"<b>&]]>\\n::error::%0A ##\\x5berror]{0} [a](b) \\x1b\\ufffe é'
FOLDER = os.fsdecode(b"b, 100%:\xff") if sys.platform == "linux" else "b, 100%"  # the others refuse that name


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    top = tmp_path_factory.mktemp("store")
    save_shards(top / "a", [{"x": weights(2)}, {"vast": np.full(2, 1.7e308), "count": np.array(3)}])
    save(top / FOLDER / "model.safetensors", {NAME: np.float32([1, np.nan]), "w": np.zeros((2, 2))})
    (top / "a/tf_model.tflite").write_bytes(b"\x1c\0\0\0TFL3")
    (top / "checkpoint-1").mkdir()
    return top


def scan(store, *arguments, **options):
    done = run("scan", ".", "absent", "--ignore", "huge-value", *arguments, cwd=store, **options)
    assert_refused(done, "absent: no such file or directory")
    return done.stdout


def validate(report, definition=None):
    """The published schema lets later releases add fields. Here, one that it does not describe is a fault."""
    schema = json.loads(
        (DOCS / "scan.schema.json").read_text("utf-8"),
        object_hook=lambda part: part | {"additionalProperties": False} if "properties" in part else part,
    )
    jsonschema.validate(report, {"$defs": schema["$defs"], "$ref": f"#/$defs/{definition}"} if definition else schema)


@pytest.mark.parametrize("options", [[], ["--header-only"], ["--device", "npu"]])
def test_json_is_as_its_schema_says(store, options):
    report = strict_json(scan(store, "--format", "json", *options))
    validate(report)
    with pytest.raises(jsonschema.ValidationError):
        validate(report | {"verdict": "fine"})


def test_jsonl_holds_what_json_does(store):
    whole = strict_json(scan(store, "--format", "json"))
    *checkpoints, summary = lines = [strict_json(line) for line in scan(store, "--format", "jsonl").splitlines()]
    for line in lines:
        validate(line, "line")
    assert [line["verdict"] for line in lines] == ["pass", "fail", "fail", "incomplete", "incomplete"]
    for key in ("files", "findings"):
        assert [item for line in checkpoints for item in line[key]] == whole[key]
    assert summary["suppressed"] == whole["suppressed"] == [{"rule": "huge-value", "reason": "--ignore", "count": 1}]


def test_csv(store):
    rows = list(csv.DictReader(io.StringIO(scan(store, "--format", "csv"))))
    assert [(row["verdict"], row["severity"], row["rule"]) for row in rows] == [
        ("pass", "", ""),
        ("fail", "error", "nan"),
        ("fail", "warning", "constant-matrix"),
        ("fail", "error", "missing-weights"),
        ("incomplete", "", ""),
        ("incomplete", "not-checked", ""),
        ("", "not-checked", ""),
        ("", "suppressed", "huge-value"),
    ]
    assert (rows[1]["tensor"], rows[1]["index"]) == (f"'{SHOWN}", "[1]")
    x, *_ = csv.DictReader(io.StringIO(scan(store, "--format", "csv", "--stats")))
    assert (x["name"], float(x["min"])) == ("x", weights(2).min())


def test_junit(store):
    (suite,) = junitparser.JUnitXml.fromstring(scan(store, "--format", "junit").encode())
    assert (suite.tests, suite.failures, suite.errors) == (4, 2, 1)
    good, bad, _, absent = suite
    assert (good.name, good.is_passed, type(absent.result[0])) == (f".{os.sep}a", True, junitparser.Error)
    assert bad.result[0].message == f"nan: {SHOWN}: 1 NaN, at [1] (and 1 more)"


def test_junit_fails_a_job_that_has_no_checkpoint(tmp_path):
    (suite,) = junitparser.JUnitXml.fromstring(run("scan", tmp_path, "--format", "junit").stdout.encode())
    assert suite.errors == 1


def test_sarif(store):
    (job,) = Sarif.model_validate_json(scan(store, "--format", "sarif", "--strict")).runs
    assert [(r.rule_id, r.level) for r in job.results] == [
        (rule, "error") for rule in ("nan", "constant-matrix", "missing-weights")
    ]
    assert {result.rule_id for result in job.results} <= {rule.id for rule in job.tool.driver.rules}
    assert job.invocations[0].execution_successful is False
    (place,) = job.results[0].locations
    assert unquote_to_bytes(place.physical_location.artifact_location.uri) == os.fsencode(f"{FOLDER}/model.safetensors")
    assert place.logical_locations[0].fully_qualified_name == NAME
    assert "{{0}} [a] (b)" in job.results[0].message.text


def test_github(store, tmp_path):
    (summary := tmp_path / "summary").write_text("earlier\n")
    environment = os.environ | {"GITHUB_STEP_SUMMARY": str(summary)}
    log = scan(store, "--format", "github", "--stats", "-o", tmp_path / "report.sarif", env=environment)
    commands = [line for line in log.splitlines() if re.search(r"^\s*::|##\[", line)]
    assert [line.split()[0] for line in commands] == ["::error", "::error", "::error", "::warning"]
    folder = "b%2C 100%25%3A\\udcff" if sys.platform == "linux" else "b%2C 100%25"
    properties = f"file={folder}/model.safetensors,title=tensorcheck nan"
    assert commands[1].startswith(f"::error {properties}::{SHOWN.replace('%', '%25')}: 1 NaN")
    assert strict_json((tmp_path / "report.sarif").read_text("utf-8"))["version"] == "2.1.0"
    tags, texts, page = set(), [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.add(tag), texts.append
    page.feed(text := summary.read_text("utf-8"))
    assert text.startswith("earlier\n### tensorcheck: INCOMPLETE")
    assert (tags, SHOWN in "".join(texts)) == ({"table", "tr", "th", "td", "code", "pre"}, True)
    assert "\n\n" not in text[text.index("<table>") :].rstrip()


def test_a_name_cannot_command_a_runner_from_the_table(path):
    assert "::" not in run("scan", save(path, {" ::stop-commands": weights(2)}), "--stats").stdout


@pytest.mark.parametrize(
    ("name", "start"),
    [("r.jsonl", '{"schema"'), ("r.CSV", "checkpoint,"), ("r.xml", "<?xml"), ("r.sarif.json", '{\n "$schema"')],
)
def test_a_files_name_chooses_its_format_and_the_terminal_gets_the_summary(store, tmp_path, name, start):
    lines = slashed(scan(store, "-o", tmp_path / name)).splitlines()
    assert (tmp_path / name).read_text("utf-8").startswith(start)
    assert re.fullmatch(r"PASS  \./a +3 tensors  5 values  F32 F64 I64  \d+ B in 2 shards", lines[0])
    assert lines[-3:] == [
        "INCOMPLETE: 1 passed, 2 failed, and not everything could be checked",
        "suppressed: 1 huge-value (--ignore)",
        "not checked: ./a/tf_model.tflite: it is a TFLite file, which is not read",
    ]


def test_the_docs_and_the_command_explain_the_rules_in_the_same_words():
    page = (DOCS / "rules.md").read_text("utf-8")
    assert run("rules", "--format", "markdown").stdout == page, "run `make docs`"
    _, explanation = run("rules", "Zero_Hole").stdout.split("\n", 1)
    assert " ".join(explanation.split()) in " ".join(page.split())
    names = [rule["name"] for rule in strict_json(run("rules", "--format", "json").stdout)["rules"]]
    assert names == re.findall(r"^  (\S+)", run("rules").stdout, re.MULTILINE)
    assert_refused(run("rules", "zerohole"), "did you mean 'zero-hole'?")


def test_the_overview_has_the_whole_first_sentence_of_each_rule():
    assert [line for line in run("rules").stdout.splitlines() if line.endswith("...")] == []
