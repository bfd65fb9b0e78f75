"""The public Python names, hooks, flags and routes are those in surface.txt."""

import hashlib
import shutil
import subprocess
import sys

import pytest

from compatibility import surface


@pytest.fixture(scope="module")
def changes():
    return surface.changes(surface.read(surface.SNAPSHOT.read_text()), surface.current())


def test_nothing_public_is_removed_or_changed(changes):
    breaks, _ = changes

    assert not breaks, "\n".join(["These break what is promised. Undo them:", *breaks])


def test_every_addition_is_recorded(changes):
    _, additions = changes
    advice = f"These break nothing, but are promised for good. If you mean them: {surface.UPDATE}"

    assert not additions, "\n".join([advice, *additions])


@pytest.mark.parametrize(
    ("name", "new", "is_break"),
    [
        ("python f", "(a, b=1, c=2, *, d)", False),
        ("python f", "(a, b=1, *, d=0, e=None)", False),
        ("python f", "(a, c=2, b=1, *, d)", True),
        ("python f", "(a, b=2, *, d)", True),
        ("python f", "(a, b, *, d)", True),
        ("python f", "(x, b=1, *, d)", True),
        ("python f", "(a, *, b=1, d)", True),
        ("python f", "(a, b=1, *, d, e)", True),
        ("hook f", "(e, a, b, d)", False),
        ("hook f", "(a, b)", True),
    ],
)
def test_additions_are_told_from_breaks(name, new, is_break):
    breaks, additions = surface.changes({name: "(a, b=1, *, d)"}, {name: new})

    assert (len(breaks), len(additions)) == (is_break, not is_break)


def test_everything_in_release_1_0_is_kept():
    breaks, _ = surface.changes(surface.read(surface.RELEASED.read_text()), surface.current())

    assert not breaks, "\n".join(["These break release 1.0. Undo them:", *breaks])


def test_the_record_of_release_1_0_is_as_it_was_released():
    released = "be7e2fad9225786a31028f43821aa3bc1dfe131cc0471eb87f1555275bfc82cf"

    assert hashlib.sha256(surface.RELEASED.read_bytes()).hexdigest() == released


def test_the_script_refuses_a_break_and_writes_nothing(tmp_path):
    script = shutil.copy(surface.__file__, tmp_path)
    (tmp_path / "release_1_0").symlink_to(surface.RELEASED.parent)
    recorded = surface.SNAPSHOT.read_text() + "python mmcore.Gone(a)\n"
    (tmp_path / "surface.txt").write_text(recorded)

    run = subprocess.run([sys.executable, script], capture_output=True, text=True)

    assert run.returncode == 1
    assert "removed: python mmcore.Gone(a)" in run.stderr
    assert (tmp_path / "surface.txt").read_text() == recorded


def test_deleting_the_snapshot_hides_no_break(tmp_path, monkeypatch):
    monkeypatch.setattr("mmcore.plugin.__all__", ["Claim"])

    with pytest.raises(SystemExit, match=r"removed: python mmcore\.plugin\.Graphs"):
        surface.save(tmp_path / "surface.txt")

    assert not (tmp_path / "surface.txt").exists()


def test_an_addition_is_saved(tmp_path, capsys):
    older = surface.current()
    del older["python mmcore.LLM.chat"]
    (tmp_path / "surface.txt").write_text(surface.written(older))

    surface.save(tmp_path / "surface.txt")

    assert "Saved 1 addition" in capsys.readouterr().out
    assert surface.read((tmp_path / "surface.txt").read_text()) == surface.current()
