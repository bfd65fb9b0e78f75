import csv
import errno
import json
from contextlib import closing

import pytest

from mmcore import StartupError
from mmcore.batch.output import Output
from mmcore.batch.schema import fields_of
from mmcore.batch.tables import Csv, JsonLines

COLUMNS = ["file", "output", "error"]
SETTINGS = {"prompt": "what"}
ROWS = [
    {"file": "=a.png", "output": 'two\nlines, "quoted"\r\n', "error": None},
    {"file": "'=a.png", "output": '\u00e9\u2028"\n"x","y",""\r\n', "error": None},
    {"file": "b\n.png", "output": None, "error": "bad"},
]
each_table = pytest.mark.parametrize("table", [JsonLines(), Csv(COLUMNS)], ids=["jsonl", "csv"])


def finish(path, table, settings=SETTINGS):
    done = []
    with closing(Output(path, table, settings)) as output:
        output.resume(lambda row: done.append(row["file"]))
        for row in ROWS:
            if row["file"] not in done:
                output.append(row)
    return done


def cells(table, row):
    text = (table.header + table.encode(row)).decode("utf-8-sig")
    return dict(zip(*csv.reader(text.splitlines(keepends=True)), strict=True))


@each_table
def test_a_run_cut_at_any_byte_ends_with_the_same_file(tmp_path, table, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)
    path = tmp_path / "out"
    finish(path, table)
    whole = path.read_bytes()
    ends = [whole.index(table.encode(row)) + len(table.encode(row)) for row in ROWS]

    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])

        assert len(finish(path, table)) == sum(end <= size for end in ends)
        assert path.read_bytes() == whole


@each_table
@pytest.mark.parametrize(
    ("name", "change", "why"),
    [
        ("out.resume", lambda data: b"", "missing or damaged"),
        ("out.resume", lambda data: data.replace(b'"format": 1', b'"format": 2'), "version"),
        ("out.resume", lambda data: data.replace(b"what", b"who"), 'another prompt ("who")'),
        ("out", lambda data: b"my notes", "out"),
        ("out", lambda data: data.replace(b"\n", b"\nmy notes\n", 1), "not as mmcore wrote it"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_left_alone(tmp_path, table, name, change, why):
    finish(tmp_path / "out", table)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    with pytest.raises(StartupError) as refusal:
        finish(tmp_path / "out", table)

    assert why in str(refusal.value)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_settings_may_change_until_there_is_a_row(tmp_path):
    with closing(Output(tmp_path / "out", JsonLines(), {"model": "a typo"})) as output:
        output.resume(print)

    finish(tmp_path / "out", JsonLines())

    assert len(finish(tmp_path / "out", JsonLines())) == len(ROWS)


def test_two_runs_cannot_share_an_output(tmp_path):
    first = Output(tmp_path / "out", JsonLines(), SETTINGS)
    with closing(first), pytest.raises(StartupError, match="Another run"):
        finish(tmp_path / "out", JsonLines())


@each_table
def test_a_full_disk_leaves_whole_rows(tmp_path, table):
    path = tmp_path / "out"
    with closing(Output(path, table, SETTINGS)) as output:
        output.resume(print)
        output.append(ROWS[0])
        before, write = path.read_bytes(), output._file.write

        def write_until_full(data):
            if path.stat().st_size > len(before):
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(data[:5])

        output._file.write = write_until_full
        with pytest.raises(StartupError, match="No space left"):
            output.append(ROWS[1])

    assert path.read_bytes() == before
    assert finish(path, table) == [ROWS[0]["file"]]


def test_a_json_row_is_one_line_to_any_reader():
    row = {"output": "a\u2028b\x85c\ud800\u00e9"}

    [line] = JsonLines().encode(row).decode().splitlines()

    assert json.loads(line) == row


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t1", " =1", "\uff1d1"])
def test_text_that_looks_like_a_formula_stays_text(text):
    row = {"file": text, "output": {text: text}, "error": text}

    found = cells(Csv(COLUMNS, [text]), row)

    assert [found[name] for name in ("file", f"'{text}", "error")] == [f"'{text}"] * 3


def test_each_field_has_a_column_and_numbers_stay_numbers():
    output = {"file": "x", "output.file": "y", "sum": -1.5, "ok": True, "tags": ["\u00e9"]}
    table = Csv(COLUMNS, [*output, "absent"])
    row = {"file": "a.png", "output": output, "error": None}

    found = cells(table, row)

    assert json.loads(found.pop("output")) == output
    assert found == {
        "file": "a.png",
        "output.output.file": "x",
        "output.file": "y",
        "sum": "-1.5",
        "ok": "true",
        "tags": '["\u00e9"]',
        "absent": "",
        "error": "",
    }
    assert b",-1.5," in table.encode(row)
    assert table.header.startswith(b"\xef\xbb\xbf")


def test_fields_are_found_through_references_and_alternatives():
    either = {"anyOf": [{"properties": {"a": {}, "b": {}}}, {"properties": {"b": {}, "c": {}}}]}

    assert fields_of({"$ref": "#/$defs/x~1y", "$defs": {"x/y": either}}) == ["a", "b", "c"]
