import json
import os

import pytest

from mmcore import StartupError
from mmcore.batch.inputs import open_input
from mmcore.batch.schema import read_schema
from support.chats import encoded, picture
from support.pdfs import pdf

SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    root, png = tmp_path / "in [1]", encoded(picture())
    files = {"a.png": png, "caf\u00e9, 1.png": png, "sub/no extension": png, "sub/deep/b.png": png}
    files |= {"doc.txt": pdf(""), "bad.JPG": b"", "notes.txt": b"BMW", ".a.png": png, ".git/a": png}
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    return root


def names(*inputs):
    return sorted(entry.name for entry in open_input([*map(str, inputs)]))


def listed(folder, content, prompt="what"):
    (folder / "list.CSV").write_bytes(content.encode() if isinstance(content, str) else content)
    entries = open_input([str(folder / "list.CSV")]).entries(prompt)
    return [(e.path and os.path.relpath(e.path, folder), e.variant) for e in entries]


def test_a_folder_is_searched_by_content_without_its_hidden_files(folder):
    os.mkfifo(folder / "pipe")

    assert names(folder) == [
        "a.png",
        "bad.JPG",
        "caf\u00e9, 1.png",
        "doc.txt",
        "sub/deep/b.png",
        "sub/no extension",
    ]


def test_links_are_followed_but_never_in_a_circle(folder, tmp_path):
    inner = folder / "sub"
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "c.png").symlink_to(folder / "a.png")
    links = {
        "up": "..",
        "same": "deep",
        "self": "self",
        "far": tmp_path / "other",
        "far/back": inner,
    }
    for name, target in links.items():
        (inner / name).symlink_to(target)

    assert names(inner) == ["deep/b.png", "far/c.png", "no extension"]


def test_names_that_are_not_utf8_stay_apart(tmp_path):
    for name in (b"\xe9.png", b"\\xe9.png"):
        (tmp_path / os.fsdecode(name)).touch()

    assert names(tmp_path) == ["\\x5cxe9.png", "\\xe9.png"]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["?.png"], ["a.png"]),
        (["**/?.png"], ["a.png", "sub/deep/b.png"]),
        (["sub/**"], ["deep/b.png", "no extension"]),
        (["*/*"], ["sub/no extension"]),
        (["a.png", "notes.txt", "sub/deep"], ["a.png", "sub/deep/b.png"]),
        (["doc.txt"], ["doc.txt"]),
    ],
)
def test_globs_and_single_files(folder, inputs, expected):
    assert names(*(f"{folder.name}/{text}" for text in inputs)) == expected


MANIFEST = 'id,file,prompt\n1,"caf\u00e9, 1.png","Who, d\u00e9j\u00e0?"\n2,sub/deep/b.png,\n'


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST,
        MANIFEST.replace("\n", "\r"),
        MANIFEST.replace("\n", "\r\n\r\n,,\r\n").encode("utf-8-sig"),
        MANIFEST.encode("utf-16"),
        MANIFEST.encode("cp1252"),
        MANIFEST.replace("file,prompt", " File Name , PROMPT"),
        MANIFEST.replace("file", "Bild"),
        MANIFEST.replace("caf\u00e9", "cafe\u0301"),
        MANIFEST.replace("sub/deep/", ".\\sub\\deep\\"),
        MANIFEST.replace("sub/deep/", "C:\\Users\\me\\sub\\deep\\"),
        f'Images\n"Holiday" list, 2024\n\n{MANIFEST}',
        "sep=;\nid;file;prompt\n1;caf\u00e9, 1.png;Who, d\u00e9j\u00e0?\n2;sub/deep/b.png",
        "prompt\tpath\nWho, d\u00e9j\u00e0?\tcaf\u00e9, 1.png\n\tsub/deep/b.png\n",
    ],
)
def test_a_manifest_opens_as_people_save_it(folder, content):
    expected = [("caf\u00e9, 1.png", "Who, d\u00e9j\u00e0?"), ("sub/deep/b.png", "what")]

    assert listed(folder, content) == expected


def test_a_plain_list_of_paths_is_a_manifest(folder):
    found = listed(folder, f"gone.png\n{folder}/a.png\ncaf\u00e9, 1.png\n")

    assert found == [("", ""), ("a.png", ""), ("caf\u00e9, 1.png", "")]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "no column of files"),
        ("id,label\n1,cat\n", "no column of files"),
        ("file,prompt\ngone.png,Who\n", "no file that exists"),
        ("file,prompt\na.png,Who, and why?\n", "Line 2 .* more cells"),
        ('file,prompt\n\na.png,"Who\ndoc.txt,Why\n', "Line 3 .* quotes"),
        ("file,prompt\na.png,\n", "Line 2 .* no prompt"),
        (b"PK\3\4\x14\0\0\0", "Save a spreadsheet as CSV"),
    ],
)
def test_a_manifest_that_cannot_be_read_says_why(folder, content, why):
    with pytest.raises(StartupError, match=why):
        listed(folder, content, prompt=None)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (SCHEMA, "utf-8-sig"),
        ({"name": "a", "strict": True, "schema": SCHEMA}, "utf-16"),
        ({"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}, "utf-8"),
    ],
)
def test_a_schema_file_as_people_save_it(tmp_path, content, encoding):
    (tmp_path / "schema").write_text(json.dumps(content), encoding)

    assert read_schema(tmp_path / "schema") == SCHEMA


@pytest.mark.parametrize(
    ("words", "content", "why"),
    [
        ("gone --prompt x", "", "does not exist"),
        ("*.gif --prompt x", "", "No image or PDF"),
        (".", "", "Give a prompt"),
        (". --prompt x --max-tokens 0", "", "--max-tokens"),
        (". --prompt x --temperature -1", "", "temperature"),
        (". --prompt x --dtype int3", "", "dtype"),
        (". --prompt x --output out.xlsx", "", ".csv"),
        (". --prompt x --output .", "", "not a plain file"),
        (". --prompt x --output file/out", "", "cannot be written"),
        (". --prompt x --output file", "mine\n", "file.resume"),
        (". --prompt x --schema gone", "", "cannot be read"),
        (". --prompt x --schema file", "{,}", "line 1 column 2"),
        (". --prompt x --schema file", '{"title": "string"}', "not a JSON Schema"),
        (". --prompt x --schema file", '{"type": "text"}', "cannot be compiled"),
        ("file", '{"file": "a.png"}', "Line 1 has no custom_id"),
        ("file", '{"custom_id": "a"}\n\n{"custom_id": "a"}', "Line 3 of file repeats"),
        ("file --prompt x", "{}", "--prompt does not apply"),
    ],
)
def test_a_bad_argument_is_found_before_the_model_loads(folder, refusal, words, content, why):
    (folder.parent / "file").write_text(content)

    assert why in refusal("batch", "--output", "out.jsonl", *words.split())
