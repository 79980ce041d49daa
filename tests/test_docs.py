"""The manual agrees with the code."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from airflow_dags.settings import load_pipeline
from jobs.ingestion.casting.values import MAX_FIELD_BYTES
from jobs.ingestion.formats.detection import HEAD_BYTES, MAX_TITLE_LINES
from schemas.features import MAX_LIST_LENGTH
from schemas.impressions import MAX_CONTEXT_LENGTH, MAX_PAGE_SIZE
from schemas.loading import parse_yaml
from schemas.spec import Spec
from tests.commands import CommandResult, run_clickmill
from tests.manual import DOCS_DIRECTORY, read_code_blocks

PAGES = [
    DOCS_DIRECTORY.parent / "README.md",
    DOCS_DIRECTORY.parent / "CONTRIBUTING.md",
    *sorted(DOCS_DIRECTORY.glob("*.md")),
]
SCHEMA = Spec.model_json_schema()


def run_without_java(*arguments):
    """Run `clickmill` in a process that can find no program, and return its output."""
    environment = {name: value for name, value in os.environ.items() if name != "JAVA_HOME"} | {"PATH": ""}
    process = subprocess.run(
        [sys.executable, "-m", "jobs.cli", *arguments], env=environment, capture_output=True, text=True
    )
    return CommandResult(process.returncode, process.stdout, process.stderr)


def test_the_tutorial_runs_as_written_without_java(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = {}
    for line in "".join(read_code_blocks("tutorial.md", "sh")).splitlines():
        command, _, target = line.partition(" > ")
        program, *arguments = shlex.split(command)
        assert program == "clickmill"
        outputs[arguments[0]] = run_without_java(*arguments).text
        if target:
            Path(target).write_text(outputs[arguments[0]])
    assert "10,000 of 10,000 rows kept" in outputs["ingest"]
    assert Path(re.search(r"\S+\.html", outputs["run"])[0]).is_file()
    scores, input_rows = pd.read_csv("scores.csv"), pd.read_csv("logs/testSearchStream.tsv", sep="\t")
    assert len(scores) == len(input_rows)
    assert scores["score"].between(0, 1).all()
    on_spark = run_without_java("features", "avito", "--data=logs", "--store=other", "--engine=spark")
    assert "Java" in on_spark.error_message


def iter_schema_sections(node, path=""):
    """Yield (heading, properties) for each object schema below `node`."""
    node = SCHEMA["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    if "properties" in node:
        yield path, node["properties"]
    for key, child in node.get("properties", {}).items():
        if key != "encode":  # It takes the keys of `encoding`.
            yield from iter_schema_sections(child, f"{path}.{key}".lstrip("."))
    if isinstance(value_schema := node.get("additionalProperties"), dict):
        yield from iter_schema_sections(value_schema, f"{path}.NAME")
    for child in filter(None, [*node.get("anyOf", ()), *node.get("oneOf", ()), node.get("items")]):
        yield from iter_schema_sections(child, path)


def read_documented_keys(heading):
    """Map each key in a section's tables to its default-value cell."""
    title = re.escape(f"`{heading}`" if heading else "Top level")
    section = re.search(
        rf"^#+ {title}\n(.*?)(?=^#|\Z)", (DOCS_DIRECTORY / "spec.md").read_text(), re.DOTALL | re.MULTILINE
    )
    assert section, f"docs/spec.md needs a section `{heading}`"
    return dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", section[1], re.MULTILINE))


@pytest.mark.parametrize("heading", dict(iter_schema_sections(SCHEMA)))
def test_the_reference_has_every_key_with_its_default(heading):
    keys = [pair for path, properties in iter_schema_sections(SCHEMA) if path == heading for pair in properties.items()]
    cells = read_documented_keys(heading)
    assert cells.keys() == dict(keys).keys()
    for key, key_schema in keys:
        default = key_schema.get("default")
        if heading and default not in (None, [], {}):
            assert f"`{str(default).lower() if isinstance(default, bool) else default}`" in cells[key], key


def test_spec_reference_example_is_valid():
    assert Spec.from_dict(parse_yaml(read_code_blocks("spec.md", "yaml")[0], "spec.md"), "spec.md").context_lengths


def test_documented_limits_match_the_constants():
    text = (DOCS_DIRECTORY / "input.md").read_text()
    for row in (
        f"| One text value | {MAX_FIELD_BYTES >> 10} KiB |",
        f"| Title and header | {MAX_TITLE_LINES} lines, {HEAD_BYTES >> 20} MiB |",
        f"up to {MAX_LIST_LENGTH:,} |",
        f"| Items on a page | {MAX_PAGE_SIZE:,} |",
        f"| Length of a context | {MAX_CONTEXT_LENGTH:,} |",
    ):
        assert row in text


def test_ranking_spec_example_has_no_page_context():
    spec = Spec.from_dict(parse_yaml(read_code_blocks("operations.md", "yaml")[1], "operations.md"), "operations.md")
    assert list(spec.context_lengths) == ["clicked", "unclicked"]


def test_airflow_pipeline_example_is_valid(tmp_path):
    (tmp_path / "ads.yaml").write_text(read_code_blocks("airflow.md", "yaml")[0])
    assert load_pipeline(tmp_path / "ads.yaml").train.hosts == "gpu1:4,gpu2:4"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_command_options_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    for name, arguments_text in re.findall(r"clickmill ([a-z-]+)([^`\n#]*)", text):
        usage = run_clickmill(name, "--help").text
        assert all(option in usage for option in re.findall(r" (--[a-z-]+)", arguments_text)), (name, arguments_text)
