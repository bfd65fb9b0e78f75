"""A batch that release 1.0 left half finished is resumed by this core."""

import csv
import json
import os
import shutil
from pathlib import Path
from string import Template

import pytest

FROZEN = Path(__file__).parent / "release_1_0/batch"
PAGES = [("a café.png", ""), ("b.png", ""), *(("c.tif", page) for page in "123"), ("d.png", "")]


@pytest.fixture
def resume(command, vision_model, tmp_path):
    """Runs a batch's command again, which must keep every whole row as it was."""
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    paths = {"MODEL": os.path.realpath(vision_model), "FOLDER": os.path.realpath(tmp_path / "in")}

    def run(output, *words):
        settings = tmp_path / f"{output}.resume"
        settings.write_text(Template(settings.read_text()).substitute(paths))
        whole, newline, torn = (FROZEN / output).read_bytes().rpartition(b"\n")
        assert torn

        assert command("batch", *words, "--output", output) == 0

        assert (tmp_path / output).read_bytes().startswith(whole + newline)
        assert json.loads(settings.read_text())["format"] == 1

    return run


def json_rows(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def test_files_as_jsonl(resume, capsys):
    resume("files.jsonl", "in", "--prompt", "what", "--max-tokens", 6)

    rows = json_rows("files.jsonl")
    assert "with 2 of 4 files to go" in capsys.readouterr().err
    assert sorted((row["file"], str(row["page"] or "")) for row in rows) == PAGES
    for row in rows[3:]:
        assert list(row) == list(rows[0])
        assert row["error"] is None and row["completion_tokens"] > 0


def test_files_as_csv_with_a_schema(resume, capsys):
    resume("files.csv", "in", "--prompt", "what", "--schema", "schema.json", "--max-tokens", 60)

    with open("files.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, strict=True))
    assert "with 2 of 4 files to go" in capsys.readouterr().err
    assert sorted((row["file"], row["page"]) for row in rows) == PAGES
    for row in rows[3:]:
        assert row["error"] == ""
        assert json.loads(row["output"]) == {"colour": row["colour"]}


def test_requests_in_openais_format(resume, capsys):
    resume("answers.jsonl", "requests.jsonl")

    rows = json_rows("answers.jsonl")
    assert "with 2 of 4 requests to go" in capsys.readouterr().err
    assert sorted(row["custom_id"] for row in rows) == [f"ask-{index}" for index in range(4)]
    for row in rows[2:]:
        assert list(row) == list(rows[0])
        assert row["response"]["status_code"] == 200
