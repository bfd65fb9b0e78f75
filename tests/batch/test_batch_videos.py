"""Videos in `mmcore batch`."""

import csv
import json
import os
import shutil
import threading
from pathlib import Path
from string import Template

import pytest

from mmcore.batch import answerer, files_job
from mmcore.batch.inputs import open_input
from support.chats import encoded, picture, user
from support.clips import clip, large_clip
from support.videos import QWEN, animation, frames, video_part

FROZEN = Path(__file__).parents[1] / "compatibility/release_1_0/batch"
ASK = ("--prompt", "what", "--max-tokens", 4)
ANIMATION = animation(frames(6))  # three seconds


@pytest.fixture
def folder(tmp_path):
    """The model takes two frames a second."""
    short = clip(seconds=4)
    files = {
        "a.png": encoded(picture()),
        "moving.webp": ANIMATION,
        "short.mp4": short,
        "no extension": short,
        "misnamed.jpg": short,
        "long.mkv": clip(suffix="mkv", size="64x64", rate=2, seconds=120),
        "cut.MOV": short[: len(short) // 2],
        "main.ts": b"export {};",
    }
    (tmp_path / "in").mkdir()
    for name, data in files.items():
        (tmp_path / "in" / name).write_bytes(data)
    return tmp_path / "in"


def rows_in(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def by_file(name, field=None):
    return {row["file"]: row[field] if field else row for row in rows_in(name)}


def test_a_folders_videos_get_the_answers_that_their_requests_get(video_command, folder):
    names = ["short.mp4", "long.mkv", "cut.MOV"]
    with open("requests.jsonl", "w") as file:
        for name in names:
            messages = [user(video_part((folder / name).read_bytes()), "what")]
            body = {"messages": messages, "max_tokens": 4, "temperature": 0}
            line = {"custom_id": name, "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)

    assert video_command("batch", "in", *ASK, "--skip-special-tokens", "-o", "out.jsonl") == 0
    assert video_command("batch", "requests.jsonl", "-o", "answers.jsonl") == 0

    rows, answers = by_file("out.jsonl"), {r["custom_id"]: r for r in rows_in("answers.jsonl")}
    assert {name: row["frames_wanted"] for name, row in rows.items()} == {
        **dict.fromkeys(["a.png", "moving.webp", "cut.MOV"]),
        **dict.fromkeys(["short.mp4", "no extension", "misnamed.jpg"], 8),
        "long.mkv": 240,
    }
    assert rows["short.mp4"]["frames"] == 8 and 1 < rows["long.mkv"]["frames"] < 240
    assert [name for name, row in rows.items() if row["error"]] == ["cut.MOV"]
    assert rows["cut.MOV"]["error"].startswith("The file is damaged")
    assert "is damaged" in answers["cut.MOV"]["error"]["message"]
    for name in names[:2]:
        body = answers[name]["response"]["body"]
        assert rows[name]["output"] == body["choices"][0]["message"]["content"]
        assert rows[name]["prompt_tokens"] == body["usage"]["prompt_tokens"]
        assert rows[name]["frames"] == body["videos"][0]["frames"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("in/short.mp4 --fps 1", {"short.mp4": "4"}),
        ("in/s*.mp4 --num-frames 6", {"short.mp4": "6"}),
        ("in/moving.webp in/a.png --animations-as-videos", {"moving.webp": "6", "a.png": ""}),
    ],
)
def test_flags_choose_the_frames(video_command, folder, words, expected):
    assert video_command("batch", *words.split(), *ASK, "-o", "out.csv") == 0

    assert by_file("out.csv", "frames") == expected


def test_other_frames_cannot_resume_a_batch(video_command, folder, capsys):
    words = ("batch", "in/long.mkv", *ASK, "-o", "out.jsonl")
    assert video_command(*words, "--num-frames", 240) == 0
    assert "Lower --num-frames" in rows_in("out.jsonl")[0]["error"]

    assert video_command(*words) == 1
    assert "another num_frames (240)" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--no-videos", "--limit-mm-per-prompt video=0", None])
def test_stray_videos_are_skipped_where_none_is_taken(request, folder, capsys, flags):
    run = request.getfixturevalue("video_command" if flags else "command")
    (folder / "misnamed.jpg").unlink()

    assert run("batch", "in", *ASK, *(flags or "").split(), "-o", "out.csv") == 0

    assert by_file("out.csv", "error") == {"a.png": "", "moving.webp": ""}
    assert "frames" not in rows_in("out.csv")[0]
    assert "Skipping 4 video(s)" in capsys.readouterr().err


def test_bad_arguments_are_found_before_the_model_loads(folder, refusal, vision_model):
    Path("list.csv").write_text("video\nin/short.mp4\n")
    Path("requests.jsonl").write_text("{}")
    for words, why in [
        ("in/short.mp4 --prompt x", "takes no video"),
        ("list.csv --prompt x", "takes no video"),
        ("in --prompt x --animations-as-videos", "takes no video"),
        ("list.csv --prompt x --no-videos", "for a folder"),
        ("in --prompt x --fps nan", "--fps"),
        ("in --prompt x --num-frames 0", "--num-frames"),
        ("requests.jsonl --fps 1", "--fps does not apply"),
    ]:
        assert why in refusal("batch", "--model", vision_model, "-o", "out.jsonl", *words.split())


@pytest.mark.parametrize(
    ("output", "flags"),
    [("files.jsonl", []), ("files.csv", ["--schema", "schema.json", "--max-tokens", 60])],
)
def test_a_batch_of_release_1_0_goes_on_without_videos(video_command, tmp_path, output, flags):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    Path("in/clip.mp4").write_bytes(clip())
    settings, paths = Path(f"{output}.resume"), {"MODEL": QWEN, "FOLDER": tmp_path / "in"}
    paths = {name: os.path.realpath(path) for name, path in paths.items()}
    settings.write_text(stored := Template(settings.read_text()).substitute(paths))
    whole = Path(output).read_bytes().rpartition(b"\n")[0]
    words = ("batch", "in", *ASK, *flags, "-o", output)

    assert video_command(*words) == 0

    rows = rows_in(output)
    assert len(rows) == 6 and all(list(row) == list(rows[0]) for row in rows)
    assert Path(output).read_bytes().startswith(whole) and settings.read_text() == stored

    assert video_command(*words, "--videos") == 0

    assert rows_in(output)[:6] == rows and not by_file(output, "error")["clip.mp4"]


def test_videos_that_come_or_go_do_not_change_the_columns(video_command, folder):
    Path("new").mkdir()
    shutil.copy(folder / "a.png", "new")
    assert video_command("batch", "new", *ASK, "-o", "before.csv") == 0
    shutil.copy(folder / "short.mp4", "new")
    assert video_command("batch", "new", *ASK, "-o", "before.csv") == 0
    assert video_command("batch", "new", *ASK, "-o", "after.csv") == 0
    os.replace(folder / "a.png", "new/b.png")
    os.remove("new/short.mp4")
    assert video_command("batch", "new", *ASK, "-o", "after.csv") == 0

    assert by_file("before.csv", "error") == {"a.png": "", "short.mp4": ""}
    assert by_file("after.csv", "frames") == {"a.png": "", "short.mp4": "8", "b.png": ""}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("id;Video Path\n1;short.mp4\n2;moving.webp\n3;a.png", "short.mp4* moving.webp* a.png"),
        ("file\nshort.mp4\nmoving.webp\nno extension", "short.mp4* moving.webp no extension*"),
        ("gone.mp4\nshort.mp4", "gone.mp4 short.mp4*"),
        ("image,video\na.png,\n,moving.webp\na.png,short.mp4", "a.png moving.webp* a.png"),
        ("image,clip\n,short.mp4", "short.mp4*"),
        ("thumbnail,video\na.png,short.mp4", "short.mp4*"),
    ],
)
def test_a_manifests_videos(folder, content, expected):
    (folder / "list.csv").write_text(content)

    entries = open_input([str(folder / "list.csv")]).entries("what")

    assert " ".join(entry.name + "*" * entry.is_video for entry in entries) == expected


def test_a_manifest_resumes_with_the_column_that_release_1_0_chose(video_command, folder):
    Path("in/list.csv").write_text("frame,video\na.png,short.mp4\nmoving.webp,long.mkv\n")
    Path("out.jsonl").write_text('{"file": "a.png", "page": null, "pages": null, "error": null}\n')
    paths = {"MODEL": os.path.realpath(QWEN), "FOLDER": os.path.realpath(folder)}
    stored = Template((FROZEN / "files.jsonl.resume").read_text()).substitute(paths)
    Path("out.jsonl.resume").write_text(stored)

    assert video_command("batch", "in/list.csv", *ASK, "-o", "out.jsonl") == 0

    assert by_file("out.jsonl", "error") == {"a.png": None, "moving.webp": None}


def test_a_kept_column_may_be_named_frames(video_command, folder):
    Path("in/list.csv").write_text("video,frames\nshort.mp4,100\n")

    assert video_command("batch", "in/list.csv", *ASK, "--keep-columns", "-o", "out.csv") == 0

    assert [(row["frames"], row["input.frames"]) for row in rows_in("out.csv")] == [("8", "100")]


def test_large_videos_are_held_one_at_a_time(video_command, monkeypatch):
    held, counts, read = threading.Semaphore(), [], files_job._read

    class Counted(bytes):
        def __del__(self):
            held.release()

    def counting(entry):
        counts.append(held.acquire(blocking=False))
        return Counted(read(entry))

    Path("in").mkdir()
    for index in range(5):
        Path(f"in/{index}.mp4").write_bytes(clip())
    monkeypatch.setattr(answerer, "_PREPARING_BYTES", len(clip()))
    monkeypatch.setattr(files_job, "_read", counting)

    assert video_command("batch", "in", *ASK, "-o", "out.jsonl") == 0

    assert counts == [True] * 5 and not any(by_file("out.jsonl", "error").values())


def test_a_video_may_be_larger_than_a_file_that_is_read_whole(video_command, monkeypatch):
    Path("in").mkdir()
    Path("in/large.mp4").write_bytes(large_clip())
    monkeypatch.setattr(files_job, "_LARGEST_FILE", 1000)

    assert video_command("batch", "in", *ASK, "-o", "out.jsonl") == 0

    assert [(row["error"], row["frames"]) for row in rows_in("out.jsonl")] == [(None, 4)]
